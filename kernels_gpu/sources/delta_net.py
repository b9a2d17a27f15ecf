"""Gated DeltaNet. A work-group has one head's state matrix in its registers through all the rows of one sequence.

Only the recurrence must go token by token. The convolution, the gates and the norms take a tile of tokens at a time.

Drafts leave the saved matrix as it is. Those that the next window's position shows to be accepted are replayed before
that window's rows.
"""

from collections.abc import Iterator

from kernels_gpu.language import (
    SUB_GROUP_SIZE,
    Floats,
    Ints,
    Record,
    barrier,
    cast,
    device,
    fma,
    group_id,
    load4,
    local_array,
    prefetch,
    registers,
    shuffle,
    shuffle_xor,
    thread_id,
    to_int64,
    uniform,
    unroll,
)
from kernels_gpu.sources.lib.arithmetic import sigmoid, silu
from kernels_gpu.sources.lib.delta_head import (
    CHANNEL_FLOATS,
    CONV_HISTORY,
    DRAFT_BETAS,
    DRAFT_DECAYS,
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
from kernels_gpu.sources.lib.rows import Strided, row_field
from kernels_gpu.sources.lib.tiles import DeltaNetTile
from kernels_gpu.sources.registry import Specialization, specialized_kernel
from kernels_gpu.tuning import DELTA_NET_TILES
from kernels_gpu.window import CONV_TAPS, MAX_DRAFTS, NUM_DRAFTS, NUM_RUNS, POSITION, ROWS_AFTER, RUN_START

STATE_ROWS = 4  # of the state matrix [value, key], for each sub-group
THREADS = MAX_HEAD_SIZE // STATE_ROWS * SUB_GROUP_SIZE
TILE_TOKENS = THREADS // THREADS_PER_TOKEN  # Of a token's threads, one sub-group normalizes its q, and one its k.
TOKEN_FLOATS = NUM_PARTS * MAX_HEAD_SIZE
assert 2 * MAX_DRAFTS + 1 <= TILE_TOKENS  # so that a run with drafts is one tile


class Tokens(Record):
    """The tokens of one tile. Token i is row `first_row + i`, unless it is replayed."""

    first_row: int
    count: int
    num_replayed: int  # the first ones are the last window's accepted drafts, whose inputs are in the saved state
    num_committed: int  # all but the drafts at the end
    starts_sequence: bool


class Staged(Record):
    """A tile's tokens in local memory."""

    qkv: Floats  # [tokens, NUM_PARTS, MAX_HEAD_SIZE]
    decays: Floats
    betas: Floats
    outputs: Floats  # [tokens, MAX_HEAD_SIZE]


def _for_the_target(target: str) -> Iterator[Specialization]:
    yield Specialization("", THREADS, {"tile": DELTA_NET_TILES[target]})


@specialized_kernel(_for_the_target)
def delta_net(
    qkv: Strided, gate: Strided, beta: Strided, alpha: Strided, window: Ints, layer: Layer, states: Floats,
    max_rows: int, out: Operand, *, tile: DeltaNetTile,
) -> None:  # fmt: skip
    """Runs the layer on up to `max_rows` of each run, and writes its result as an operand. Grid: heads, by runs."""
    staged = Staged(
        qkv=local_array(Floats, TILE_TOKENS * TOKEN_FLOATS),
        decays=local_array(Floats, TILE_TOKENS),
        betas=local_array(Floats, TILE_TOKENS),
        outputs=local_array(Floats, TILE_TOKENS * MAX_HEAD_SIZE),
    )
    head = group_id() % layer.num_heads
    run = group_id() // layer.num_heads
    if run >= window[NUM_RUNS]:
        return
    run_start = row_field(window, run, RUN_START)
    run_end = run_start + min(max_rows, row_field(window, run_start, ROWS_AFTER) + 1)
    first_draft = run_end - row_field(window, run_start, NUM_DRAFTS)
    position = row_field(window, run_start, POSITION)
    origin = run_start - position  # the row that position 0 would have

    size = layer.head_size
    saved = saved_state(states, layer, window, run_start, head)
    tail = saved_tail(saved, layer)
    num_accepted = min(max(position - cast(Ints, tail)[NUM_COMMITTED], 0), min(position, MAX_DRAFTS))
    state = registers(Floats, tile.state_rows * KEYS_PER_LANE)
    if tile.state_rows == STATE_ROWS and position > 0:
        copy_state(state, saved, size, sub_group_id() * STATE_ROWS, rows=STATE_ROWS, is_saving=False)

    for first_row in range(run_start - num_accepted, run_end, TILE_TOKENS):
        tokens = Tokens(
            first_row=first_row,
            count=min(TILE_TOKENS, run_end - first_row),
            num_replayed=max(0, run_start - first_row),
            num_committed=min(TILE_TOKENS, first_draft - first_row),
            starts_sequence=first_row == origin,
        )
        row = min(max(first_row + own_token(), run_start), run_end - 1)
        gates = output_gates(gate, layer, row, head)
        prefetch(gates)
        if thread_id() < TOKEN_FLOATS:
            stage_channel(staged, tokens, qkv, layer, head, saved + size * size, tile=tile)
        else:
            stage_gates(staged, tokens, alpha, beta, layer, head, tail)
        barrier()
        save_tail(tail, staged, tokens, first_draft - origin)
        normalize_q_and_k(staged, layer)
        barrier()
        is_last_commit = first_row + tokens.num_committed == first_draft
        run_recurrence(state, staged, tokens, saved, size, is_last_commit, rows=tile.state_rows)
        barrier()
        output = staged.outputs + own_token() * MAX_HEAD_SIZE
        store_output(out, output, gates, layer, row, head, row == first_row + own_token())


@device
def own_token() -> int:
    """Returns the token of a tile that this thread normalizes, and whose output it writes."""
    return uniform(thread_id() // THREADS_PER_TOKEN)


@device
def stage_channel(
    staged: Staged, tokens: Tokens, qkv: Strided, layer: Layer, head: int, histories: Floats, *, tile: DeltaNetTile
) -> None:
    """Each of the first TOKEN_FLOATS threads convolves one channel of q, k or v, or pads it with zeros."""
    part = uniform(thread_id() // MAX_HEAD_SIZE)
    element = thread_id() % MAX_HEAD_SIZE
    if element < layer.head_size:
        history = histories + (part * layer.head_size + element) * CHANNEL_FLOATS
        if tokens.starts_sequence:
            for tap in unroll(CONV_HISTORY):
                history[tap] = 0.0
        channel = (part * layer.num_key_heads + source_head(layer, part, head)) * layer.head_size + element
        inputs = Strided(qkv.data + to_int64(tokens.first_row) * qkv.stride + channel, qkv.stride)
        taps = layer.conv_taps + CONV_TAPS * channel
        convolve(staged.qkv + thread_id(), inputs, history, tokens, taps, tokens_per_load=tile.conv_tokens)
    else:
        for token in range(tokens.count):
            staged.qkv[token * TOKEN_FLOATS + thread_id()] = 0.0


@device
def conv_input(inputs: Strided, history: Floats, tokens: Tokens, token: int) -> float:
    return history[CONV_HISTORY + token] if token < tokens.num_replayed else inputs.data[token * inputs.stride]


@device
def convolve(
    out: Floats, inputs: Strided, history: Floats, tokens: Tokens, taps: Floats, *, tokens_per_load: int
) -> None:
    """Writes silu(the convolution) of one channel for each token, and moves the history past the committed ones."""
    weights = registers(Floats, CONV_TAPS)
    recent = registers(Floats, CONV_TAPS)
    load4(weights, taps)
    for tap in unroll(CONV_HISTORY):
        recent[tap] = history[tap]
    for first in range(0, tokens.count, tokens_per_load):
        loaded = registers(Floats, tokens_per_load)
        for i in unroll(tokens_per_load):
            loaded[i] = conv_input(inputs, history, tokens, min(first + i, tokens.count - 1))
        for i in unroll(tokens_per_load):
            if first + i < tokens.count:
                recent[CONV_HISTORY] = loaded[i]
                total = 0.0
                for tap in unroll(CONV_TAPS):
                    total = fma(weights[tap], recent[tap], total)
                for tap in unroll(CONV_HISTORY):
                    recent[tap] = recent[tap + 1]
                out[(first + i) * TOKEN_FLOATS] = silu(total)
    if tokens.num_committed == tokens.count:
        for tap in unroll(CONV_HISTORY):
            history[tap] = recent[tap]
    else:
        for token in range(tokens.num_committed - CONV_HISTORY, tokens.count):
            history[CONV_HISTORY + token - tokens.num_committed] = conv_input(inputs, history, tokens, token)


@device
def stage_gates(
    staged: Staged, tokens: Tokens, alpha: Strided, beta: Strided, layer: Layer, head: int, tail: Floats
) -> None:
    """Each thread after those of the channels computes the decay and the beta of one token."""
    token = thread_id() % MAX_HEAD_SIZE
    if token < tokens.num_replayed:
        staged.decays[token] = tail[DRAFT_DECAYS + token]
        staged.betas[token] = tail[DRAFT_BETAS + token]
    elif token < tokens.count:
        row = tokens.first_row + token
        staged.decays[token] = decay_of(alpha, layer, row, head)
        staged.betas[token] = sigmoid(beta.data[row * beta.stride + head])


@device
def save_tail(tail: Floats, staged: Staged, tokens: Tokens, committed_positions: int) -> None:
    if thread_id() == 0:
        cast(Ints, tail)[NUM_COMMITTED] = committed_positions
    draft = thread_id()
    if draft < tokens.count - tokens.num_committed:
        tail[DRAFT_DECAYS + draft] = staged.decays[tokens.num_committed + draft]
        tail[DRAFT_BETAS + draft] = staged.betas[tokens.num_committed + draft]


@device
def normalize_q_and_k(staged: Staged, layer: Layer) -> None:
    part = uniform(sub_group_id()) % 2
    vector = staged.qkv + own_token() * TOKEN_FLOATS + part * MAX_HEAD_SIZE
    elements = registers(Floats, KEYS_PER_LANE)
    load_lane_keys(elements, vector)
    store_lane_keys(vector, elements, unit_factor(elements, part, layer))


@device
def run_recurrence(
    state: Floats, staged: Staged, tokens: Tokens, saved: Floats, size: int, is_last_commit: bool, *, rows: int
) -> None:
    """Takes this sub-group's state rows through a tile, and saves them before the drafts.

    With registers for fewer than STATE_ROWS, it loads and saves them `rows` at a time in every tile.
    """
    for rows_done in range(0, STATE_ROWS, rows):
        first_row = uniform(sub_group_id()) * STATE_ROWS + rows_done
        if rows < STATE_ROWS:
            for i in unroll(rows * KEYS_PER_LANE):
                state[i] = 0.0
            if not tokens.starts_sequence:
                copy_state(state, saved, size, first_row, rows=rows, is_saving=False)
        delta_rule(state, first_row, staged, 0, tokens.num_committed, rows=rows)
        if rows < STATE_ROWS or is_last_commit:
            copy_state(state, saved, size, first_row, rows=rows, is_saving=True)
        if tokens.num_committed < tokens.count:
            delta_rule(state, first_row, staged, tokens.num_committed, tokens.count, rows=rows)


@device
def delta_rule(state: Floats, first_row: int, staged: Staged, first_token: int, end_token: int, *, rows: int) -> None:
    """For each token: S = decay * S + beta * (v - decay * S · k) kᵀ, and output = S · q.

    Where there are registers for all rows, the next token's S · k overlaps with this one's S · q.
    """
    key = registers(Floats, KEYS_PER_LANE)
    query = registers(Floats, KEYS_PER_LANE)
    lane_row = first_row + thread_id() % rows
    prediction = 0.0
    if rows == STATE_ROWS:
        prediction = read_state(state, key, staged.qkv + first_token * TOKEN_FLOATS + K * MAX_HEAD_SIZE, rows=rows)
    for token in range(first_token, end_token):
        qkv = staged.qkv + token * TOKEN_FLOATS
        decay = staged.decays[token]
        if rows < STATE_ROWS:
            prediction = read_state(state, key, qkv + K * MAX_HEAD_SIZE, rows=rows)
        lane_delta = staged.betas[token] * fma(-decay, prediction, qkv[V * MAX_HEAD_SIZE + lane_row])
        for row in unroll(rows):
            delta = shuffle(lane_delta, row)
            for i in unroll(KEYS_PER_LANE):
                state[row * KEYS_PER_LANE + i] = fma(delta, key[i], decay * state[row * KEYS_PER_LANE + i])
        output = read_state(state, query, qkv + Q * MAX_HEAD_SIZE, rows=rows)
        if rows == STATE_ROWS:
            next_qkv = staged.qkv + min(token + 1, end_token - 1) * TOKEN_FLOATS
            prediction = read_state(state, key, next_qkv + K * MAX_HEAD_SIZE, rows=rows)
        if lane_id() < rows:
            staged.outputs[token * MAX_HEAD_SIZE + lane_row] = output


@device
def read_state(state: Floats, elements: Floats, vector: Floats, *, rows: int) -> float:
    """Loads a key or a query into `elements`. Lane i gets its product with the sub-group's state row i % rows."""
    load_lane_keys(elements, vector)
    dots = registers(Floats, STATE_ROWS)
    for row in unroll(STATE_ROWS):
        for i in unroll(KEYS_PER_LANE):
            dots[row] = fma(state[row % rows * KEYS_PER_LANE + i], elements[i], dots[row])
    total = quad_reduce_scatter(dots)
    total += shuffle_xor(total, 4)
    return total + shuffle_xor(total, 8)
