"""Attention for one row at a time, without tensor cores. In decoding and in sparse layers, rows share no keys.

A work-group has some query heads of one KV head. It goes over the row's positions a tile at a time, with an online
softmax: it scores the keys, turns the scores into weights, and adds up the values. For that last step it forms lane
groups, each with a thread for every four elements of a head, which take turns at the tile's keys. In decode, several
work-groups split a row's positions, and the last one merges them.
"""

from collections.abc import Iterator

from kernels_gpu.language import (
    SUB_GROUP_SIZE,
    Floats,
    Ints,
    Record,
    Words,
    barrier,
    device,
    exp,
    fma,
    group_id,
    load4,
    local_array,
    registers,
    store4,
    thread_id,
    uniform,
    unroll,
)
from kernels_gpu.sources.lib.arithmetic import LOWEST, ceil_div
from kernels_gpu.sources.lib.distance_bias import DistanceBias, add_biases, biased, unbiased
from kernels_gpu.sources.lib.kv_cache import (
    CACHE_BITS,
    MAX_KEY_SIZE,
    Cache,
    Heads,
    cache_row,
    cached_vector,
    load_cached,
    prefetch_vector,
    score_keys,
)
from kernels_gpu.sources.lib.operand import Operand
from kernels_gpu.sources.lib.reductions import lane_id, sub_group_id, sub_group_max, sub_group_sum
from kernels_gpu.sources.lib.rows import Strided
from kernels_gpu.sources.lib.softmax import (
    PARTIALS_PER_LOAD,
    RESCALE,
    RUNNING_MAX,
    RUNNING_SUM,
    STATS_FLOATS,
    PartialList,
    Result,
    merge_partials,
    store_result,
)
from kernels_gpu.sources.lib.sync import is_last_group
from kernels_gpu.sources.lib.tiles import HEADS_PER_QUAD, AttentionTile
from kernels_gpu.sources.lib.visibility import Mask, position_of, visible_positions
from kernels_gpu.sources.registry import Specialization, specialized_kernel
from kernels_gpu.tuning import TUNINGS, uses_tensor_cores


class Splits(Record):
    """How the positions of a row may be shared among work-groups."""

    limit: int
    partials: Floats  # [rows, query heads, limit, the statistics and then the weighted values]
    arrivals: Ints


def _for_each_phase_and_format(target: str) -> Iterator[Specialization]:
    for phase, tuning in TUNINGS[target].items():
        for key_bits, value_bits in CACHE_BITS:
            if uses_tensor_cores(target, key_bits):
                continue
            constants = {"key_bits": key_bits, "value_bits": value_bits, "tile": tuning.attention}
            variant = Specialization(f"{phase}_{key_bits}_{value_bits}", tuning.attention.threads, constants)
            yield unbiased(variant)
            if phase == "decode":
                yield biased(variant)


@specialized_kernel(_for_each_phase_and_format)
def attention(
    queries: Floats, keys: Cache, values: Cache, window: Ints, page_table: Ints, heads: Heads, mask: Mask,
    gates: Strided, gate_head_stride: int, sinks: Floats, splits: Splits, first_row: int, out: Operand,
    bias: DistanceBias, *, key_bits: int, value_bits: int, tile: AttentionTile, has_bias: bool,
) -> None:  # fmt: skip
    """Writes softmax(q · k) · v as an operand, times sigmoid(gates) unless those are None.

    A row's splits follow from its own length, so its bits do not depend on the batch.
    Grid: splits, by tiles of a KV head's query heads, by KV heads, by rows from `first_row` on.
    """
    tile_queries = local_array(Floats, tile.heads * MAX_KEY_SIZE)
    scores = local_array(Floats, tile.heads * tile.pitch)
    cache_rows = local_array(Words, tile.keys)
    stats = local_array(Floats, tile.heads * STATS_FLOATS)
    sums = registers(Floats, 4 * tile.heads)

    task = group_id() // splits.limit
    split = group_id() % splits.limit
    heads_per_kv = heads.num_query // heads.num_kv
    head_tiles = ceil_div(heads_per_kv, tile.heads)
    row = first_row + task // head_tiles // heads.num_kv
    kv_head = task // head_tiles % heads.num_kv
    earlier_heads = task % head_tiles * tile.heads  # of the same KV head
    first_head = kv_head * heads_per_kv + earlier_heads
    num_heads = min(tile.heads, heads_per_kv - earlier_heads)
    first_query = row * heads.num_query + first_head

    visible = visible_positions(window, row, mask)
    split_length = ceil_div(visible.length, splits.limit * tile.keys) * tile.keys
    if split * split_length >= visible.length:
        return
    start_heads(tile_queries, stats, queries + first_query * heads.size, num_heads * heads.size, tile=tile)

    for first in range(split * split_length, min(visible.length, (split + 1) * split_length), tile.keys):
        if thread_id() < tile.keys:
            position = position_of(first + thread_id(), visible, mask, row)
            cache_rows[thread_id()] = cache_row(window, page_table, row, position, kv_head)
            if splits.limit > 1:
                prefetch_vector(keys, cache_rows[thread_id()], heads.size, key_bits)
                prefetch_vector(values, cache_rows[thread_id()], heads.size, value_bits)
        num_keys = min(tile.keys, visible.length - first)
        barrier()
        score_tile(scores, tile_queries, num_heads, keys, cache_rows, num_keys, heads.size, tile=tile, bits=key_bits)
        barrier()
        if has_bias:
            bias_tile(scores, bias, first_query, num_heads, heads.num_query, visible.length - 1 - first, tile=tile)
        softmax_tile(scores, stats, tile=tile)
        barrier()
        add_values(sums, scores, stats, num_heads, values, cache_rows, num_keys, heads, tile=tile, bits=value_bits)
        barrier()

    num_splits = ceil_div(visible.length, split_length)
    size = heads.value_size
    partials = splits.partials + first_query * splits.limit * (STATS_FLOATS + size)
    first_gate = row * gates.stride + first_head * gate_head_stride
    result = Result(out, first_query * size, gates.data, first_gate, gate_head_stride, sinks, first_head)
    finish_split(
        result, partials + split * (STATS_FLOATS + size), splits.limit, num_splits, sums, stats, num_heads, size,
        tile=tile, bits=value_bits,
    )  # fmt: skip
    if num_splits > 1 and is_last_group(splits.arrivals + task, num_splits):
        merge_splits(result, partials, splits.limit, num_splits, num_heads, size, tile=tile, bits=value_bits)


@device
def start_heads(tile_queries: Floats, stats: Floats, queries: Floats, size: int, *, tile: AttentionTile) -> None:
    """Copies the queries to local memory, and resets their statistics."""
    for index in range(4 * thread_id(), size, 4 * tile.threads):
        elements = registers(Floats, 4)
        load4(elements, queries + index)
        store4(tile_queries + index, elements)
    if thread_id() < tile.heads:
        stats[thread_id() * STATS_FLOATS + RUNNING_MAX] = LOWEST
        stats[thread_id() * STATS_FLOATS + RUNNING_SUM] = 0.0


@device
def score_tile(
    scores: Floats, queries: Floats, num_heads: int, keys: Cache, cache_rows: Words, num_keys: int, head_size: int,
    *, tile: AttentionTile, bits: int,
) -> None:  # fmt: skip
    """Fills `scores[head * tile.pitch + key]`, with LOWEST for the keys past `num_keys`."""
    quad = thread_id() // 4
    quad_rows = registers(Ints, tile.keys_per_quad)
    dots = registers(Floats, tile.head_sets * tile.keys_per_quad)
    for i in unroll(tile.keys_per_quad):
        quad_rows[i] = cache_rows[quad + i * tile.quads]
    score_keys(
        dots, queries, num_heads, keys, quad_rows, head_size,
        num_keys=tile.keys_per_quad, head_sets=tile.head_sets, bits=bits,
    )  # fmt: skip
    for head_set in unroll(tile.head_sets):
        for i in unroll(tile.keys_per_quad):
            head = thread_id() % 4 + head_set * HEADS_PER_QUAD
            key = quad + i * tile.quads
            scores[head * tile.pitch + key] = dots[head_set * tile.keys_per_quad + i] if key < num_keys else LOWEST


@device
def bias_tile(
    scores: Floats, bias: DistanceBias, first_query: int, num_heads: int, heads_per_row: int, distance: int,
    *, tile: AttentionTile,
) -> None:  # fmt: skip
    """Each thread adds to the scores that it takes in `softmax_tile`. A bias is too small to change LOWEST."""
    for head in range(uniform(sub_group_id()), num_heads, tile.threads // SUB_GROUP_SIZE):
        add_biases(
            scores + (head * tile.pitch + lane_id()), bias, first_query + head, heads_per_row, distance - lane_id(),
            count=tile.keys // SUB_GROUP_SIZE, run=1, key_step=SUB_GROUP_SIZE, score_step=SUB_GROUP_SIZE,
        )  # fmt: skip


@device
def softmax_tile(scores: Floats, stats: Floats, *, tile: AttentionTile) -> None:
    """Replaces each score with exp(score - the running max), and updates the statistics. A sub-group takes a head."""
    sub_group = uniform(sub_group_id())
    for first_head in range(0, tile.heads, tile.threads // SUB_GROUP_SIZE):
        head = min(first_head + sub_group, tile.heads - 1)
        has_head = head == first_head + sub_group
        updates_stats = has_head and lane_id() == 0
        lane_scores = scores + head * tile.pitch + lane_id()
        head_stats = stats + STATS_FLOATS * head
        loaded = registers(Floats, tile.keys // SUB_GROUP_SIZE)
        old_max = head_stats[RUNNING_MAX] if updates_stats else LOWEST
        new_max = old_max
        for i in unroll(tile.keys // SUB_GROUP_SIZE):
            loaded[i] = lane_scores[i * SUB_GROUP_SIZE] if has_head else LOWEST
            new_max = max(new_max, loaded[i])
        new_max = sub_group_max(new_max)
        tile_sum = 0.0
        for i in unroll(tile.keys // SUB_GROUP_SIZE):
            weight = exp(loaded[i] - new_max)
            tile_sum += weight
            if has_head:
                lane_scores[i * SUB_GROUP_SIZE] = weight
        tile_sum = sub_group_sum(tile_sum)
        if updates_stats:
            head_stats[RUNNING_MAX] = new_max
            head_stats[RESCALE] = exp(old_max - new_max)
            head_stats[RUNNING_SUM] = fma(head_stats[RUNNING_SUM], head_stats[RESCALE], tile_sum)


@device
def add_values(
    sums: Floats, weights: Floats, stats: Floats, num_heads: int, values: Cache, cache_rows: Words, num_keys: int,
    heads: Heads, *, tile: AttentionTile, bits: int,
) -> None:  # fmt: skip
    """Rescales this thread's sums, [heads, 4 elements], and adds its lane group's values, four positions at a time."""
    lane_group = 4 * thread_id() // heads.value_size
    num_lane_groups = 4 * tile.threads // heads.value_size
    element = 4 * thread_id() % heads.value_size
    for i in unroll(4 * tile.heads):
        sums[i] *= stats[i // 4 * STATS_FLOATS + RESCALE]
    if lane_group >= num_lane_groups:  # a head size that is no power of two leaves some threads over
        return
    for first_key in range(4 * lane_group, num_keys, 4 * num_lane_groups):
        rows = registers(Words, 4)
        loaded = registers(Floats, 16)  # [4 positions, 4 elements]
        key_weights = registers(Floats, 4)
        load4(rows, cache_rows + first_key)
        for key in unroll(4):
            vector = cached_vector(values, rows[key], heads.size, bits)
            load_cached(loaded + 4 * key, vector, element, count=4, bits=bits)
        for head_set in unroll(tile.head_sets):
            if head_set == 0 or num_heads > HEADS_PER_QUAD * head_set:
                for head in unroll(HEADS_PER_QUAD):
                    head_sums = sums + 4 * (HEADS_PER_QUAD * head_set + head)
                    load4(key_weights, weights + first_key + (HEADS_PER_QUAD * head_set + head) * tile.pitch)
                    for i in unroll(16):
                        head_sums[i % 4] = fma(key_weights[i // 4], loaded[i], head_sums[i % 4])


@device
def finish_split(
    result: Result, partials: Floats, max_splits: int, num_splits: int, sums: Floats, stats: Floats,
    num_heads: int, value_size: int, *, tile: AttentionTile, bits: int,
) -> None:  # fmt: skip
    """Adds up the sums of all lane groups. The only split of a row stores the result, and any other its partials."""
    lane_group_sums = local_array(Floats, 4 * HEADS_PER_QUAD * tile.threads)
    for head_set in unroll(tile.head_sets):
        share_sums(lane_group_sums, sums + 4 * HEADS_PER_QUAD * head_set, value_size, threads=tile.threads)
        size = min(HEADS_PER_QUAD, num_heads - HEADS_PER_QUAD * head_set) * value_size
        for first in range(0, size, 4 * tile.threads):
            index = min(first + 4 * thread_id(), size - 4)
            is_valid = index == first + 4 * thread_id()
            head = HEADS_PER_QUAD * head_set + index // value_size
            element = index % value_size
            partial = registers(Floats, STATS_FLOATS + 4)
            term = registers(Floats, 4)
            load4(partial, stats + head * STATS_FLOATS)
            for lane_group in range(4 * tile.threads // value_size):
                load4(term, lane_group_sums + lane_group * HEADS_PER_QUAD * value_size + index)
                for i in unroll(4):
                    partial[STATS_FLOATS + i] += term[i]
            if num_splits == 1:
                store_result(result, partial, head, element, value_size, is_valid, bits)
            elif is_valid:
                head_partial = partials + head * max_splits * (STATS_FLOATS + value_size)
                store4(head_partial + STATS_FLOATS + element, partial + STATS_FLOATS)
                if element == 0:
                    store4(head_partial, partial)


@device
def share_sums(lane_group_sums: Floats, sums: Floats, value_size: int, *, threads: int) -> None:
    """Writes the sums of one set of heads to local memory, as [lane groups, HEADS_PER_QUAD, value size]."""
    lane_group = 4 * thread_id() // value_size
    element = 4 * thread_id() % value_size
    barrier()
    if lane_group < 4 * threads // value_size:
        for head in unroll(HEADS_PER_QUAD):
            store4(lane_group_sums + (lane_group * HEADS_PER_QUAD + head) * value_size + element, sums + 4 * head)
    barrier()


@device
def merge_splits(
    result: Result, partials: Floats, max_splits: int, num_splits: int, num_heads: int, value_size: int,
    *, tile: AttentionTile, bits: int,
) -> None:  # fmt: skip
    pitch = STATS_FLOATS + value_size
    for first in range(0, num_heads * value_size, 4 * tile.threads):
        index = min(first + 4 * thread_id(), num_heads * value_size - 4)
        head = index // value_size
        element = index % value_size
        merged = registers(Floats, STATS_FLOATS + 4)
        stats = partials + head * max_splits * pitch
        of_head = PartialList(num_splits, stats, pitch, stats + STATS_FLOATS + element, pitch)
        merge_partials(merged, of_head, per_load=PARTIALS_PER_LOAD)
        store_result(result, merged, head, element, value_size, index == first + 4 * thread_id(), bits)
