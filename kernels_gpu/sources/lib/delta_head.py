"""What the kernels of the Gated DeltaNet share: a head's saved state, its gates, and its norms.

A head saves its matrix, then for each channel its last inputs and those of the drafts, and then a tail with the drafts'
gates.
"""

from kernels_gpu.language import (
    SUB_GROUP_SIZE,
    Floats,
    Ints,
    Record,
    device,
    exp,
    fma,
    load4,
    registers,
    rsqrt,
    store4,
    thread_id,
    to_int64,
    unroll,
)
from kernels_gpu.sources.lib.arithmetic import sigmoid, softplus
from kernels_gpu.sources.lib.operand import Operand, store_operand
from kernels_gpu.sources.lib.reductions import lane_id, sub_group_sum
from kernels_gpu.sources.lib.rows import Strided, row_field
from kernels_gpu.window import CONV_TAPS, MAX_DRAFTS, SEQUENCE

MAX_HEAD_SIZE = 128  # smaller heads are padded with zeros
KEYS_PER_LANE = MAX_HEAD_SIZE // SUB_GROUP_SIZE
THREADS_PER_TOKEN = MAX_HEAD_SIZE // 4  # that write a head's output

# The parts of a token, after the convolution.
Q = 0
K = 1
V = 2
NUM_PARTS = 3

CONV_HISTORY = CONV_TAPS - 1  # a channel's saved inputs, which those of the drafts follow
CHANNEL_FLOATS = CONV_HISTORY + MAX_DRAFTS

# The tail of a head's saved state.
DRAFT_DECAYS = 0
DRAFT_BETAS = MAX_DRAFTS
NUM_COMMITTED = 2 * MAX_DRAFTS  # an int: the positions that the saved matrix includes
TAIL_FLOATS = 16


class Layer(Record):
    """The shape and the weights of a layer."""

    num_heads: int
    num_key_heads: int
    heads_in_a_row: int  # value head j takes its q and k from key head j // heads_in_a_row % num_key_heads
    head_size: int
    conv_taps: Floats
    decays: Floats  # by head: the state shrinks by exp(decay * softplus(alpha + bias))
    biases: Floats
    norm: Floats
    epsilon: float
    has_silu_gate: int  # the output gate is a SiLU, and not a sigmoid


@device
def saved_state(states: Floats, layer: Layer, window: Ints, row: int, head: int) -> Floats:
    """Returns what a head has saved for the sequence that this row belongs to."""
    index = row_field(window, row, SEQUENCE) * layer.num_heads + head
    return states + to_int64(index) * (layer.head_size * (layer.head_size + NUM_PARTS * CHANNEL_FLOATS) + TAIL_FLOATS)


@device
def saved_tail(saved: Floats, layer: Layer) -> Floats:
    return saved + layer.head_size * (layer.head_size + NUM_PARTS * CHANNEL_FLOATS)


@device
def source_head(layer: Layer, part: int, head: int) -> int:
    """Returns which head of q, k or v a value head reads."""
    return head if part == V else head // layer.heads_in_a_row % layer.num_key_heads


@device
def decay_of(alpha: Strided, layer: Layer, row: int, head: int) -> float:
    return exp(layer.decays[head] * softplus(alpha.data[row * alpha.stride + head] + layer.biases[head]))


@device
def lane_key(half: int) -> int:
    """A lane has two runs of four elements of a key or a state row. Returns the start of one."""
    return 4 * (half * SUB_GROUP_SIZE + lane_id())


@device
def load_lane_keys(elements: Floats, vector: Floats) -> None:
    for half in unroll(2):
        load4(elements + 4 * half, vector + lane_key(half))


@device
def store_lane_keys(vector: Floats, elements: Floats, factor: float) -> None:
    for half in unroll(2):
        for i in unroll(4):
            elements[4 * half + i] *= factor
        store4(vector + lane_key(half), elements + 4 * half)


@device
def sum_of_squares(elements: Floats) -> float:
    """A sub-group computes this together, from what `load_lane_keys` has given it."""
    total = 0.0
    for i in unroll(KEYS_PER_LANE):
        total = fma(elements[i], elements[i], total)
    return sub_group_sum(total)


@device
def unit_factor(elements: Floats, part: int, layer: Layer) -> float:
    """Returns the factor that gives a k the length 1, or a q the length 1 / sqrt(head size)."""
    length = rsqrt(float(layer.head_size if part == Q else 1))
    return length * rsqrt(sum_of_squares(elements) + layer.epsilon)


@device
def copy_state(state: Floats, saved: Floats, size: int, first_row: int, *, rows: int, is_saving: bool) -> None:
    """Copies some rows of the state matrix between this sub-group's registers and device memory."""
    for half in unroll(2):
        key = lane_key(half)
        if first_row < size and key < size:
            for row in unroll(rows):
                if is_saving:
                    store4(saved + ((first_row + row) * size + key), state + row * KEYS_PER_LANE + 4 * half)
                else:
                    load4(state + row * KEYS_PER_LANE + 4 * half, saved + ((first_row + row) * size + key))


@device
def output_element() -> int:
    """Returns the first of the four elements that this thread has of a head's output."""
    return thread_id() % THREADS_PER_TOKEN * 4


@device
def output_gates(gate: Strided, layer: Layer, row: int, head: int) -> Floats:
    """Returns where the gates of those four elements are."""
    element = min(output_element(), layer.head_size - 4)
    return gate.data + (to_int64(row) * gate.stride + (head * layer.head_size + element))


@device
def store_output(
    out: Operand, output: Floats, gates: Floats, layer: Layer, row: int, head: int, is_valid: bool
) -> None:
    """Applies the RMS norm and the output gate to a head's output. All threads must call it."""
    element = output_element()
    elements = registers(Floats, KEYS_PER_LANE)
    load_lane_keys(elements, output)
    inverse_rms = rsqrt(sum_of_squares(elements) / float(layer.head_size) + layer.epsilon)
    values = registers(Floats, 4)
    for i in unroll(4):
        values[i] = output[element + i] * inverse_rms * layer.norm[min(element, layer.head_size - 4) + i]
        values[i] *= sigmoid(gates[i]) * (gates[i] if layer.has_silu_gate else 1.0)
    index = (row * layer.num_heads + head) * layer.head_size + element
    store_operand(out, index, values, is_valid & (element < layer.head_size))
