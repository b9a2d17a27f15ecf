"""Gated DeltaNet in prefill, for the rows of a run after its first few.

`delta_net` has one work-group for a head, which is too few for a large card. But the rows of a head's state matrix do
not depend on each other. So here several work-groups share a head and do nothing but the recurrence, and the steps
before and after it are launches of their own.

`delta_net` takes a run's first LEADING_ROWS beforehand. Drafts never reach further, and neither does the convolution's
history.
"""

from collections.abc import Iterator

from kernels_gpu.language import (
    SUB_GROUP_SIZE,
    Floats,
    Ints,
    Record,
    Words,
    barrier,
    cast,
    device,
    finish_copies,
    fma,
    group_id,
    load2,
    local_array,
    registers,
    shuffle,
    shuffle_xor,
    start_copy4,
    thread_id,
    to_int64,
    uniform,
    unroll,
)
from kernels_gpu.sources.lib.arithmetic import ceil_div, sigmoid, silu
from kernels_gpu.sources.lib.delta_head import (
    CHANNEL_FLOATS,
    CONV_HISTORY,
    KEYS_PER_LANE,
    MAX_HEAD_SIZE,
    NUM_COMMITTED,
    NUM_PARTS,
    THREADS_PER_TOKEN,
    K,
    Layer,
    Q,
    V,
    copy_state,
    decay_of,
    lane_key,
    load_lane_keys,
    output_gates,
    saved_state,
    saved_tail,
    source_head,
    store_lane_keys,
    store_output,
    unit_factor,
)
from kernels_gpu.sources.lib.operand import Operand
from kernels_gpu.sources.lib.reductions import lane_id, quad_reduce_scatter, sub_group_id
from kernels_gpu.sources.lib.rows import ROW_THREADS, Strided, row_field
from kernels_gpu.sources.lib.tiles import DeltaScanTile
from kernels_gpu.sources.registry import Specialization, kernel, specialized_kernel
from kernels_gpu.tuning import DELTA_SCAN_TILES
from kernels_gpu.window import CONV_TAPS, MAX_DRAFTS, NUM_ROWS, NUM_RUNS, POSITION, ROWS_AFTER, ROWS_BEFORE, RUN_START

LEADING_ROWS = MAX_DRAFTS + 1
PREPARED_ROWS = MAX_HEAD_SIZE // SUB_GROUP_SIZE  # for a work-group of `delta_prepare`: one for each sub-group
FINISHED_HEADS = ROW_THREADS // THREADS_PER_TOKEN  # for a work-group of `delta_finish`

# A head's gates. They are padded to the four floats of one copy.
DECAY = 0
BETA = 1
GATE_FLOATS = 4


class Prepared(Record):
    """The inputs of the recurrence, which it overwrites with its outputs in the place of v."""

    vectors: Floats  # [rows, the heads of q, then of k, then of v, MAX_HEAD_SIZE]
    gates: Floats  # [rows, heads, GATE_FLOATS]


class Share(Record):
    """The part of the work that one work-group of `delta_scan` has."""

    head: int
    first_value: int  # the first of its rows of the state matrix
    end_row: int  # of the window


@kernel(MAX_HEAD_SIZE)
def delta_prepare(qkv: Strided, beta: Strided, alpha: Strided, window: Ints, layer: Layer, out: Prepared) -> None:
    """Convolves q, k and v, normalizes q and k, and computes the gates. The results of leading rows mean nothing.

    Grid: a row's vectors, by tiles of PREPARED_ROWS.
    """
    convolved = local_array(Floats, PREPARED_ROWS * MAX_HEAD_SIZE)
    vector = group_id() % num_vectors(layer)
    first_row = group_id() // num_vectors(layer) * PREPARED_ROWS
    last_row = window[NUM_ROWS] - 1
    if first_row > last_row:
        return
    channel = vector * layer.head_size + min(thread_id(), layer.head_size - 1)
    inputs = registers(Floats, CONV_HISTORY + PREPARED_ROWS)
    for i in unroll(CONV_HISTORY + PREPARED_ROWS):
        source_row = min(max(first_row + i - CONV_HISTORY, 0), last_row)
        inputs[i] = qkv.data[to_int64(source_row) * qkv.stride + channel]
    for i in unroll(PREPARED_ROWS):
        total = 0.0
        for tap in unroll(CONV_TAPS):
            total = fma(layer.conv_taps[CONV_TAPS * channel + tap], inputs[i + tap], total)
        convolved[i * MAX_HEAD_SIZE + thread_id()] = silu(total) if thread_id() < layer.head_size else 0.0
    barrier()

    row = first_row + sub_group_id()
    part = min(vector // layer.num_key_heads, V)
    elements = registers(Floats, KEYS_PER_LANE)
    load_lane_keys(elements, convolved + sub_group_id() * MAX_HEAD_SIZE)
    factor = unit_factor(elements, part, layer)
    if row <= last_row:
        store_lane_keys(prepared_vector(out, layer, row, vector), elements, 1.0 if part == V else factor)
        if part == V and lane_id() == 0:
            head = vector - V * layer.num_key_heads
            gates = out.gates + (row * layer.num_heads + head) * GATE_FLOATS
            gates[DECAY] = decay_of(alpha, layer, row, head)
            gates[BETA] = sigmoid(beta.data[row * beta.stride + head])


def _for_the_target(target: str) -> Iterator[Specialization]:
    tile = DELTA_SCAN_TILES[target]
    yield Specialization("", tile.threads, {"tile": tile})


@specialized_kernel(_for_the_target)
def delta_scan(
    prepared: Prepared, qkv: Strided, window: Ints, layer: Layer, states: Floats, *, tile: DeltaScanTile
) -> None:
    """Runs the delta rule's recurrence over the rows of each run that follow its leading ones.

    Each token sets S = decay * S + beta * (v - decay * S · k) kᵀ, and its output is S · q.
    A token's S · k is computed together with the output of the token before, so that both share their shuffles. The
    tokens pass through local memory, where one stage arrives while the other is used.
    Grid: tiles of the state's rows, by heads, by runs.
    """
    stages = local_array(Floats, 2 * tile.tokens * tile.token_floats)
    tiles_per_head = ceil_div(layer.head_size, tile.state_rows)
    run = group_id() // tiles_per_head // layer.num_heads
    if run >= window[NUM_RUNS]:
        return
    run_start = row_field(window, run, RUN_START)
    start_row = run_start + LEADING_ROWS
    share = Share(
        head=group_id() // tiles_per_head % layer.num_heads,
        first_value=group_id() % tiles_per_head * tile.state_rows,
        end_row=run_start + row_field(window, run_start, ROWS_AFTER) + 1,
    )
    if start_row >= share.end_row:
        return
    fill_stage(stages, prepared, layer, share, start_row, tile=tile)

    first_own = uniform(sub_group_id()) * tile.sub_group_rows
    lane_row = first_own + thread_id() % tile.sub_group_rows
    saved = saved_state(states, layer, window, run_start, share.head)
    state = registers(Floats, tile.sub_group_rows * KEYS_PER_LANE)
    copy_state(state, saved, layer.head_size, share.first_value + first_own, rows=tile.sub_group_rows, is_saving=False)
    key = registers(Floats, KEYS_PER_LANE)
    query = registers(Floats, KEYS_PER_LANE)
    has_outputs = lane_id() // tile.sub_group_rows == 1
    # A token's output is written one step late. The first step's goes to a leading row, whose vector nobody reads.
    outputs = prepared_vector(prepared, layer, start_row - 1, value_vector(layer, share.head))
    output_index = to_int64(share.first_value + lane_row)

    for first_row in range(start_row, share.end_row, tile.tokens):
        turn = (first_row - start_row) // tile.tokens % 2
        finish_copies()
        barrier()
        following = stages + (1 - turn) * tile.tokens * tile.token_floats
        fill_stage(following, prepared, layer, share, first_row + tile.tokens, tile=tile)
        for token in range(min(tile.tokens, share.end_row - first_row)):
            staged = stages + (turn * tile.tokens + token) * tile.token_floats
            gates = registers(Floats, 2)
            load2(gates, staged + (V * MAX_HEAD_SIZE + tile.state_rows))
            value = staged[V * MAX_HEAD_SIZE + lane_row]
            load_lane_keys(key, staged + K * MAX_HEAD_SIZE)
            product = read_state(state, key, query, rows=tile.sub_group_rows)
            load_lane_keys(query, staged + Q * MAX_HEAD_SIZE)
            if has_outputs:
                outputs[output_index] = product
            output_index += num_vectors(layer) * MAX_HEAD_SIZE
            lane_delta = gates[BETA] * fma(-gates[DECAY], product, value)
            for row in unroll(tile.sub_group_rows):
                delta = shuffle(lane_delta, row)
                for i in unroll(KEYS_PER_LANE):
                    state[row * KEYS_PER_LANE + i] = fma(delta, key[i], gates[DECAY] * state[row * KEYS_PER_LANE + i])

    product = read_state(state, key, query, rows=tile.sub_group_rows)
    if has_outputs:
        outputs[output_index] = product
    copy_state(state, saved, layer.head_size, share.first_value + first_own, rows=tile.sub_group_rows, is_saving=True)
    if share.first_value == 0:
        save_history(saved, qkv, window, layer, share, threads=tile.threads)


@kernel(ROW_THREADS)
def delta_finish(prepared: Prepared, gate: Strided, window: Ints, layer: Layer, out: Operand) -> None:
    """Applies the norm and the output gate. Grid: THREADS_PER_TOKEN threads for each head, by rows."""
    index = group_id() * FINISHED_HEADS + thread_id() // THREADS_PER_TOKEN
    if group_id() * FINISHED_HEADS >= window[NUM_ROWS] * layer.num_heads:
        return
    row = min(index // layer.num_heads, window[NUM_ROWS] - 1)
    head = index % layer.num_heads
    is_valid = row == index // layer.num_heads and row_field(window, row, ROWS_BEFORE) >= LEADING_ROWS
    output = prepared_vector(prepared, layer, row, value_vector(layer, head))
    store_output(out, output, output_gates(gate, layer, row, head), layer, row, head, is_valid)


@device
def num_vectors(layer: Layer) -> int:
    return V * layer.num_key_heads + layer.num_heads


@device
def value_vector(layer: Layer, head: int) -> int:
    return V * layer.num_key_heads + head


@device
def prepared_vector(prepared: Prepared, layer: Layer, row: int, vector: int) -> Floats:
    return prepared.vectors + to_int64(row * num_vectors(layer) + vector) * MAX_HEAD_SIZE


@device
def fill_stage(
    stage: Floats, prepared: Prepared, layer: Layer, share: Share, first_row: int, *, tile: DeltaScanTile
) -> None:
    """Starts to copy some tokens. Each has its q, its k, the work-group's part of its v, and its gates."""
    key_head = source_head(layer, K, share.head)
    for token in range(sub_group_id(), min(tile.tokens, share.end_row - first_row), tile.threads // SUB_GROUP_SIZE):
        row = first_row + token
        staged = stage + token * tile.token_floats
        for part in unroll(V):
            vector = prepared_vector(prepared, layer, row, part * layer.num_key_heads + key_head)
            for half in unroll(2):
                copy_floats(staged + (part * MAX_HEAD_SIZE + lane_key(half)), vector + lane_key(half))
        if 4 * lane_id() < tile.state_rows:
            values = prepared_vector(prepared, layer, row, value_vector(layer, share.head)) + share.first_value
            copy_floats(staged + (V * MAX_HEAD_SIZE + 4 * lane_id()), values + 4 * lane_id())
        if lane_id() == 0:
            gates = prepared.gates + (row * layer.num_heads + share.head) * GATE_FLOATS
            copy_floats(staged + (V * MAX_HEAD_SIZE + tile.state_rows), gates)


@device
def copy_floats(target: Floats, source: Floats) -> None:
    start_copy4(cast(Words, target), cast(Words, source))


@device
def read_state(state: Floats, key: Floats, query: Floats, *, rows: int) -> float:
    """The first `rows` lanes get the state rows' products with the key, and the next `rows` those with the query."""
    dots = registers(Floats, 2 * rows)
    for row in unroll(rows):
        for i in unroll(KEYS_PER_LANE):
            dots[row] = fma(state[row * KEYS_PER_LANE + i], key[i], dots[row])
            dots[rows + row] = fma(state[row * KEYS_PER_LANE + i], query[i], dots[rows + row])
    if rows == 4:
        has_query = thread_id() & 4
        for row in unroll(4):
            other = shuffle_xor(dots[row] if has_query else dots[4 + row], 4)
            dots[row] = (dots[4 + row] if has_query else dots[row]) + other
    total = quad_reduce_scatter(dots)
    if rows == 2:
        total += shuffle_xor(total, 4)
    return total + shuffle_xor(total, 8)


@device
def save_history(saved: Floats, qkv: Strided, window: Ints, layer: Layer, share: Share, *, threads: int) -> None:
    """Saves the last inputs of the head's convolution, and the number of positions that its state now includes."""
    size = layer.head_size
    for index in range(thread_id(), NUM_PARTS * size, threads):
        part = index // size
        channel = (part * layer.num_key_heads + source_head(layer, part, share.head)) * size + index % size
        history = saved + (size * size + index * CHANNEL_FLOATS)
        for tap in unroll(CONV_HISTORY):
            history[tap] = qkv.data[to_int64(share.end_row - CONV_HISTORY + tap) * qkv.stride + channel]
    if thread_id() == 0:
        cast(Ints, saved_tail(saved, layer))[NUM_COMMITTED] = row_field(window, share.end_row - 1, POSITION) + 1
