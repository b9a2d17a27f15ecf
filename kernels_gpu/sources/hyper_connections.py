"""Mixing the residual streams of a hyper-connection into a layer's input.

`combine` or `fused_hyper_write` writes the layer's result back.
"""

from collections.abc import Iterable

from kernels_gpu.language import (
    Floats,
    Ints,
    Words,
    barrier,
    cast,
    device,
    fma,
    group_id,
    is_present,
    load4,
    local_array,
    null_pointer,
    prefetch,
    registers,
    store4,
    thread_id,
    to_int64,
    unroll,
)
from kernels_gpu.sources.lib.arithmetic import ceil_div, sigmoid, silu
from kernels_gpu.sources.lib.dot import INPUT_FACTORS, Inputs, Matrix, TileInputs, TileRows
from kernels_gpu.sources.lib.operand import QUANT_BLOCK, Operand, store_operand
from kernels_gpu.sources.lib.product import for_each_type, multiply_tile
from kernels_gpu.sources.lib.rows import ROW_THREADS, Strided, load_count
from kernels_gpu.sources.lib.tiles import MatmulTile
from kernels_gpu.sources.quants import QuantType
from kernels_gpu.sources.registry import Specialization, kernel, specialized_kernel
from kernels_gpu.tuning import TENSOR_CORE_TARGET

# The fused kernel takes what a hyper-connection usually has. Anything else costs two more launches.
FUSED_TYPES = ("F32", "F16", "BF16", "Q8_0")
MAX_FUSED_RANK = 512
PRODUCT_TYPE = "BF16"  # the one that `hyper_mix_product` takes
MAX_TERMS = 4  # of a result of `fused_hyper_write`, which has one for each stream. They are one load
BLOCK_THREADS = QUANT_BLOCK // 4


@kernel(ROW_THREADS)
def hyper_mix(
    gates: Floats, streams: Floats, num_streams: int, width: int, num_rows: Ints, out: Operand, host_copy: Floats
) -> None:
    """Writes the mean over the streams of sigmoid(gates) * streams as an operand. Both are [rows, streams, width].

    Grid: a thread for each four elements of the result.
    """
    index = 4 * (group_id() * ROW_THREADS + thread_id())
    is_valid = index < load_count(num_rows) * width
    mean = registers(Floats, 4)
    if is_valid:
        for stream in range(num_streams):
            offset = (index // width * num_streams + stream) * width + index % width
            stream_gates = registers(Floats, 4)
            values = registers(Floats, 4)
            load4(stream_gates, gates + offset)
            load4(values, streams + offset)
            for i in unroll(4):
                mean[i] = fma(sigmoid(stream_gates[i]) / float(num_streams), values[i], mean[i])
        if is_present(host_copy):
            store4(host_copy + index, mean)
    store_operand(out, index, mean, is_valid)


def _on_tensor_cores(target: str) -> Iterable[Specialization]:
    types = [PRODUCT_TYPE] if target == TENSOR_CORE_TARGET else []
    return for_each_type("hyper_mix_product", ["prefill"], types, twin_types=[PRODUCT_TYPE])(target)


@specialized_kernel(_on_tensor_cores)
def hyper_mix_product(
    matrix: Matrix, x: Inputs, streams: Floats, num_streams: int, width: int, num_rows: Ints,
    out: Operand, host_copy: Floats, *, quant: QuantType, tile: MatmulTile,
) -> None:  # fmt: skip
    """Does `hyper_mix` with gates = matrix · x, for prefill, so that the gates never go to device memory.

    A tile has a segment of QUANT_BLOCK columns for each stream. Grid: blocks of columns, by tiles of inputs.
    """
    gates = local_array(Floats, tile.local_floats)
    first_column = group_id() % (width // QUANT_BLOCK) * QUANT_BLOCK
    first_row = group_id() // (width // QUANT_BLOCK) * tile.inputs
    num_inputs = min(tile.inputs, load_count(num_rows) - first_row)
    if num_inputs <= 0:
        return
    for line in range(thread_id(), num_inputs * num_streams, tile.threads):
        prefetch(streams + to_int64(first_row * num_streams + line) * width + first_column)
    multiply_tile(
        gates, matrix, TileRows(first=first_column, segment_gap=width - QUANT_BLOCK),
        Inputs(x.words + first_row * matrix.columns, x.scales),
        TileInputs(count=num_inputs, pairs=null_pointer(Ints), pairs_per_row=1), 0,
        quant=quant, tile=tile, is_gathered=False,
    )  # fmt: skip

    in_block = thread_id() % BLOCK_THREADS * 4
    for first_input in range(0, num_inputs, tile.threads // BLOCK_THREADS):
        own_input = first_input + thread_id() // BLOCK_THREADS
        tile_input = min(own_input, num_inputs - 1)
        index = (first_row + tile_input) * width + first_column + in_block
        values = registers(Floats, 4 * tile.segments)
        for segment in unroll(tile.segments):
            if segment < num_streams:
                stream = streams + to_int64((first_row + tile_input) * num_streams + segment) * width
                load4(values + 4 * segment, stream + first_column + in_block)
        mean = registers(Floats, 4)
        add_gated(mean, gates + (tile_input * tile.pitch + in_block), values, num_streams, segments=tile.segments)
        if own_input == tile_input and is_present(host_copy):
            store4(host_copy + index, mean)
        store_operand(out, index, mean, own_input == tile_input)


@specialized_kernel(for_each_type("fused_hyper_mix", phases=["decode"], types=FUSED_TYPES))
def fused_hyper_mix(
    low: Strided, terms: Floats, matrix: Matrix, streams: Floats, num_streams: int, width: int, num_rows: Ints,
    out: Operand, host_copy: Floats, *, quant: QuantType, tile: MatmulTile,
) -> None:  # fmt: skip
    """Does `hyper_mix` with gates = matrix · silu(low), for decode.

    With `terms`, which is [rows, low.stride, MAX_TERMS], `low` is yet to be written, as their sums. A tile's segments
    are the same QUANT_BLOCK columns of several streams.
    Grid: blocks of columns, by tiles of inputs, and then a work-group for each row if there are terms.
    """
    gates = local_array(Floats, tile.local_floats)
    activated = Operand(
        values=local_array(Floats, tile.inputs * MAX_FUSED_RANK),
        codes=local_array(Words, tile.inputs * MAX_FUSED_RANK // 4),
        scales=local_array(Floats, tile.inputs * MAX_FUSED_RANK // QUANT_BLOCK * INPUT_FACTORS),
    )
    num_groups = width // QUANT_BLOCK * ceil_div(load_count(num_rows), tile.inputs)
    if group_id() >= num_groups:
        if is_present(terms) and group_id() - num_groups < load_count(num_rows):
            store_sums(low, terms, num_streams, group_id() - num_groups, threads=tile.threads)
        return
    first_column = group_id() % (width // QUANT_BLOCK) * QUANT_BLOCK
    first_row = group_id() // (width // QUANT_BLOCK) * tile.inputs
    num_inputs = min(tile.inputs, load_count(num_rows) - first_row)
    activate_low_rank(activated, low, terms, num_streams, matrix.columns, first_row, num_inputs, threads=tile.threads)
    x = Inputs(cast(Words, activated.values) if quant.is_float else activated.codes, activated.scales)
    inputs = TileInputs(count=num_inputs, pairs=null_pointer(Ints), pairs_per_row=1)

    # Each input has BLOCK_THREADS threads, with four of the block's columns each.
    is_valid = thread_id() // BLOCK_THREADS < num_inputs
    tile_input = min(thread_id() // BLOCK_THREADS, num_inputs - 1)
    row = first_row + tile_input
    in_block = thread_id() % BLOCK_THREADS * 4
    mean = registers(Floats, 4)
    for first_stream in range(0, num_streams, tile.segments):
        values = registers(Floats, 4 * tile.segments)
        for segment in unroll(tile.segments):
            if is_valid and first_stream + segment < num_streams:
                stream = streams + (row * num_streams + first_stream + segment) * width
                load4(values + 4 * segment, stream + first_column + in_block)
        barrier()
        rows = TileRows(first=first_stream * width + first_column, segment_gap=width - QUANT_BLOCK)
        multiply_tile(gates, matrix, rows, x, inputs, 0, quant=quant, tile=tile, is_gathered=False)
        if is_valid:
            add_gated(mean, gates + (tile_input * tile.pitch + in_block), values, num_streams, segments=tile.segments)
    if is_valid and is_present(host_copy):
        store4(host_copy + row * width + first_column + in_block, mean)
    store_operand(out, row * width + first_column + in_block, mean, is_valid)


@device
def add_gated(mean: Floats, gates: Floats, values: Floats, num_streams: int, *, segments: int) -> None:
    """Adds four columns of some streams to their mean. The gates of consecutive streams are QUANT_BLOCK apart."""
    for segment in unroll(segments):
        for i in unroll(4):
            gate = sigmoid(gates[segment * QUANT_BLOCK + i])
            mean[i] = fma(gate * (1.0 / float(num_streams)), values[4 * segment + i], mean[i])


@device
def activate_low_rank(
    out: Operand, low: Strided, terms: Floats, num_terms: int, rank: int, first_row: int, num_rows: int, *, threads: int
) -> None:
    """Writes silu(low) of some rows as an operand. Every work-group does that for itself, which saves a launch."""
    values = registers(Floats, 4)
    for first in range(0, num_rows * rank, 4 * threads):
        index = min(first + 4 * thread_id(), num_rows * rank - 4)
        offset = (first_row + index // rank) * low.stride + index % rank
        if is_present(terms):
            for i in unroll(4):
                values[i] = add_terms(terms, num_terms, offset + i)
        else:
            for i in unroll(4):
                values[i] = low.data[offset + i]
        for i in unroll(4):
            values[i] = silu(values[i])
        store_operand(out, index, values, index == first + 4 * thread_id())


@device
def store_sums(out: Strided, terms: Floats, num_terms: int, row: int, *, threads: int) -> None:
    """Completes a whole row of the down product. The next write reads its gates there."""
    for offset in range(row * out.stride + thread_id(), (row + 1) * out.stride, threads):
        out.data[offset] = add_terms(terms, num_terms, offset)


@device
def add_terms(terms: Floats, num_terms: int, offset: int) -> float:
    loaded = registers(Floats, MAX_TERMS)
    load4(loaded, terms + MAX_TERMS * offset)
    total = 0.0
    for i in unroll(MAX_TERMS):
        total += loaded[i] if i < num_terms else 0.0
    return total
