"""Attention among an image's patches without tensor cores, in float32, with an online softmax over tiles of keys.

Each sub-group has OWN_QUERIES of the work-group's queries. Its threads share out first a tile's keys, and then the
elements of the values. The keys and the values take turns in one array of local memory.
"""

from collections.abc import Iterator

from kernels_gpu.language import (
    SUB_GROUP_SIZE,
    Floats,
    Ints,
    Words,
    barrier,
    cast,
    device,
    exp,
    fma,
    from_bits,
    from_half,
    group_id,
    load2,
    load4,
    local_array,
    registers,
    store4,
    thread_id,
    to_bits,
    uniform,
    unroll,
)
from kernels_gpu.sources.lib.arithmetic import LOWEST, ceil_div
from kernels_gpu.sources.lib.patches import Patches, cached_head, load_rotated, place_of
from kernels_gpu.sources.lib.reductions import lane_id, sub_group_id, sub_group_max, sub_group_sum
from kernels_gpu.sources.lib.rows import row_field
from kernels_gpu.sources.registry import Specialization, specialized_kernel
from kernels_gpu.tuning import uses_tensor_cores
from kernels_gpu.window import NUM_ROWS, POSITION

THREADS = 256
OWN_QUERIES = 4
OWN_KEYS = 2  # of a thread
OWN_ELEMENTS = 5  # of a thread, which allows heads of up to 80
TILE_QUERIES = OWN_QUERIES * THREADS // SUB_GROUP_SIZE
TILE_KEYS = OWN_KEYS * SUB_GROUP_SIZE
STAGING_LANES = THREADS // TILE_KEYS  # threads that stage one key or value, eight elements at a time
PITCH = OWN_ELEMENTS * SUB_GROUP_SIZE + 4  # floats from one staged head to the next. The padding avoids bank conflicts


def _for_each_format(target: str) -> Iterator[Specialization]:
    for bits in (16, 32):
        if not uses_tensor_cores(target, bits):
            yield Specialization(str(bits), THREADS, {"bits": bits})


@specialized_kernel(_for_each_format)
def patch_attention_tiled(q: Floats, scale: float, window: Ints, patches: Patches, out: Floats, *, bits: int) -> None:
    """Grid: tiles of rows, by heads. So the work-groups that run together read the same keys."""
    first_own = uniform(sub_group_id()) * OWN_QUERIES
    queries = local_array(Floats, TILE_QUERIES * PITCH) + first_own * PITCH
    weights = local_array(Floats, TILE_QUERIES * TILE_KEYS) + first_own * TILE_KEYS
    staged = local_array(Floats, TILE_KEYS * PITCH)
    num_rows = window[NUM_ROWS]
    num_tiles = ceil_div(num_rows, TILE_QUERIES)
    head = group_id() // num_tiles
    first_row = group_id() % num_tiles * TILE_QUERIES + first_own
    if head >= patches.num_heads:
        return

    for query in range(OWN_QUERIES):
        row = min(first_row + query, num_rows - 1)
        source = q + (row * patches.num_heads + head) * patches.head_size
        place = place_of(patches, row_field(window, 0, POSITION) + row)
        for element in range(lane_id(), patches.head_size, SUB_GROUP_SIZE):
            queries[query * PITCH + element] = scale * load_rotated(source, element, patches, place)

    sums = registers(Floats, OWN_QUERIES * OWN_ELEMENTS)
    running_sums = registers(Floats, OWN_QUERIES)  # this thread's part of each
    running_maxima = registers(Floats, OWN_QUERIES)
    for own in unroll(OWN_QUERIES):
        running_maxima[own] = LOWEST
    for first in range(0, patches.count, TILE_KEYS):
        stage(staged, patches, head, first, bits=bits)
        scores = registers(Floats, OWN_QUERIES * OWN_KEYS)
        add_scores(scores, queries, staged, patches.head_size)
        for own in unroll(OWN_QUERIES):
            update_softmax(
                weights + own * TILE_KEYS, scores + own * OWN_KEYS, patches.count - first,
                sums + own * OWN_ELEMENTS, running_maxima + own, running_sums + own,
            )  # fmt: skip
        stage(staged, patches, patches.num_heads + head, first, bits=bits)
        add_values(sums, weights, staged)

    for own in unroll(OWN_QUERIES):
        factor = 1.0 / sub_group_sum(running_sums[own])
        target = out + ((first_row + own) * patches.num_heads + head) * patches.head_size
        for i in unroll(OWN_ELEMENTS):
            if first_row + own < num_rows and i * SUB_GROUP_SIZE + lane_id() < patches.head_size:
                target[i * SUB_GROUP_SIZE + lane_id()] = factor * sums[own * OWN_ELEMENTS + i]


@device
def stage(staged: Floats, patches: Patches, head: int, first: int, *, bits: int) -> None:
    """Replaces the staged tile, once all threads are done with it. The last patch repeats to fill it."""
    barrier()
    place = thread_id() // STAGING_LANES
    source = cached_head(patches, min(first + place, patches.count - 1), head, bits=bits)
    for element in range(8 * (thread_id() % STAGING_LANES), patches.head_size, 8 * STAGING_LANES):
        words = registers(Words, 4)
        if bits == 16:
            load4(words, source + element // 2)
        for half in unroll(2):
            elements = registers(Floats, 4)
            if bits == 16:
                for i in unroll(4):
                    elements[i] = from_half(words[2 * half + i // 2] >> i % 2 * 16)
            else:
                load4(elements, cast(Floats, source) + (element + 4 * half))
            store4(staged + (place * PITCH + element + 4 * half), elements)
    barrier()


@device
def add_scores(scores: Floats, queries: Floats, keys: Floats, head_size: int) -> None:
    for element in range(0, head_size, 4):
        key_elements = registers(Floats, 4 * OWN_KEYS)
        for key in unroll(OWN_KEYS):
            load4(key_elements + 4 * key, keys + ((key * SUB_GROUP_SIZE + lane_id()) * PITCH + element))
        for own in unroll(OWN_QUERIES):
            query_elements = registers(Floats, 4)
            load4(query_elements, queries + (own * PITCH + element))
            for i in unroll(4 * OWN_KEYS):
                score = scores + (own * OWN_KEYS + i // 4)
                score[0] = fma(query_elements[i % 4], key_elements[i], score[0])


@device
def update_softmax(
    weights: Floats, scores: Floats, num_keys: int, sums: Floats, running_max: Floats, running_sum: Floats
) -> None:
    """Writes one query's weights to local memory, and rescales its sums. Only the first `num_keys` keys count."""
    new_max = running_max[0]
    for key in unroll(OWN_KEYS):
        new_max = max(scores[key], new_max)
    new_max = from_bits(uniform(to_bits(sub_group_max(new_max))))
    rescale = exp(running_max[0] - new_max)
    running_max[0] = new_max
    running_sum[0] *= rescale
    for key in unroll(OWN_KEYS):
        weight = exp(scores[key] - new_max) if key * SUB_GROUP_SIZE + lane_id() < num_keys else 0.0
        weights[key * SUB_GROUP_SIZE + lane_id()] = weight
        running_sum[0] += weight
    for i in unroll(OWN_ELEMENTS):
        sums[i] *= rescale


@device
def add_values(sums: Floats, weights: Floats, values: Floats) -> None:
    """Adds the weighted values, two keys at a time. The sums past the head's size are never stored."""
    for first_key in range(0, TILE_KEYS, 2):
        key_weights = registers(Floats, 2 * OWN_QUERIES)
        for own in unroll(OWN_QUERIES):
            load2(key_weights + 2 * own, weights + (own * TILE_KEYS + first_key))
        for key in unroll(2):
            for i in unroll(OWN_ELEMENTS):
                value = values[(first_key + key) * PITCH + i * SUB_GROUP_SIZE + lane_id()]
                for own in unroll(OWN_QUERIES):
                    total = sums + (own * OWN_ELEMENTS + i)
                    total[0] = fma(key_weights[2 * own + key], value, total[0])
