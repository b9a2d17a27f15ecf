"""A product for prefill whose matrix has few rows, and long ones, so that its tiles are too few to fill a card.

Work-groups share out the columns (split-K), and a second launch adds their results in order.
"""

from kernels_gpu.language import (
    Floats,
    Ints,
    UnalignedFloats,
    barrier,
    fma,
    group_id,
    is_present,
    local_array,
    thread_id,
    to_int64,
)
from kernels_gpu.sources.lib.arithmetic import ceil_div
from kernels_gpu.sources.lib.dot import Inputs, Matrix, TileInputs, TileRows
from kernels_gpu.sources.lib.product import for_each_type, multiply_tile
from kernels_gpu.sources.lib.rows import ROW_THREADS, load_count
from kernels_gpu.sources.lib.tiles import MatmulTile
from kernels_gpu.sources.matmul import Output
from kernels_gpu.sources.quants import QuantType
from kernels_gpu.sources.registry import kernel, specialized_kernel

SPLIT_TYPES = ("BF16",)  # that routers and the hyper-connections' matrices are published in


@specialized_kernel(for_each_type("matmul", phases=["prefill"], types=SPLIT_TYPES, twin_types=SPLIT_TYPES))
def split_matmul(
    matrix: Matrix, num_splits: int, x: Inputs, num_rows: Ints, terms: Floats, *, quant: QuantType, tile: MatmulTile
) -> None:
    """Writes the terms as [inputs, splits, rows of the matrix]. Grid: tiles of rows, by splits, by tiles of inputs."""
    results = local_array(Floats, tile.local_floats)
    pieces = local_array(Ints, tile.inputs)  # It takes x as a matrix with a row for each split of each input.
    row_tiles = ceil_div(matrix.rows, tile.rows)
    first_row = group_id() % row_tiles * tile.rows
    split = group_id() // row_tiles % num_splits
    first_input = group_id() // row_tiles // num_splits * tile.inputs
    num_inputs = min(tile.inputs, load_count(num_rows) - first_input)
    if num_inputs <= 0:
        return
    if thread_id() < tile.inputs:
        pieces[thread_id()] = (first_input + thread_id()) * num_splits + split
    barrier()

    start = matrix.data + split * (matrix.row_bytes // num_splits)
    multiply_tile(
        results, Matrix(start, matrix.row_bytes, matrix.rows, matrix.columns // num_splits),
        TileRows(first=first_row, segment_gap=0), x, TileInputs(count=num_inputs, pairs=pieces, pairs_per_row=1), 0,
        quant=quant, tile=tile, is_gathered=True,
    )  # fmt: skip

    tile_row = thread_id() % tile.rows
    if first_row + tile_row < matrix.rows:
        for tile_input in range(thread_id() // tile.rows, num_inputs, tile.threads // tile.rows):
            terms[pieces[tile_input] * matrix.rows + first_row + tile_row] = results[tile_input * tile.pitch + tile_row]


@kernel(ROW_THREADS)
def add_splits(
    terms: Floats, num_splits: int, height: int, num_rows: Ints,
    bias: UnalignedFloats, scale: float, residual: Floats, out: Output,
) -> None:  # fmt: skip
    """Ends the product as `matmul` does. Grid: a thread for each of the matrix's `height` rows, by inputs."""
    row = (group_id() * ROW_THREADS + thread_id()) // height
    column = (group_id() * ROW_THREADS + thread_id()) % height
    if row < load_count(num_rows):
        total = bias[column] if is_present(bias) else 0.0
        for split in range(num_splits):
            total += terms[(row * num_splits + split) * height + column]
        index = to_int64(row) * out.width + (out.first_column + column)
        out.data[index] = fma(scale, total, residual[index] if is_present(residual) else 0.0)
