"""The launches of a product with dense matrices, and the arguments that all matrix kernels have."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby

from kernels_gpu.drivers.base import Buffer, Launch
from kernels_gpu.sources.lib.tiles import GemvTile, MatmulTile
from kernels_gpu.sources.matmul_pair import PAIRED_TYPES
from kernels_gpu.sources.quants import QUANT_TYPES
from strata.backends.gpu.arguments import Arguments
from strata.backends.gpu.context import Context
from strata.backends.gpu.scratch import WORD, OperandBuffers, ceil_div
from strata.backends.gpu.watchdog import max_product_work, product_work
from strata.gguf.tensor import Tensor
from strata.graph.op import Columns, Value
from strata.graph.program import Program
from strata.graph.window import MAX_DECODE_ROWS

BUSY_THREADS = 2**16  # A product needs this many threads to hide the memory's latency.
MAX_PAIRED_COLUMNS = 4096  # A pair gives a row of floats fewer threads, so a longer one would hold the launch up.

Joined = tuple[Tensor, ...]  # These matrices have one quant type, and are uploaded as one.


def joined_matrices(program: Program, matrices: Iterable[Tensor]) -> list[Joined]:
    """Joins neighbours of one quant type. They stay apart if some op has only one of them, and would need a copy."""
    return [tuple(joined) for _, joined in groupby(matrices, key=lambda matrix: (matrix.type, program.users(matrix)))]


def dense_product(
    context: Context,
    matrices: Joined,
    operand: OperandBuffers,
    shape: Value,
    out: Buffer,
    *,
    out_column: int = 0,
    bias: Buffer | None = None,
    scale: float = 1.0,
    residual: Buffer | None = None,
    num_streams: int = 1,
) -> Iterator[Launch]:
    """Multiplies the operand by matrices of one quant type, into the columns of `out` from `out_column` on.

    That is one launch, unless it would take too long. Then each launch has some of the matrices' rows.
    """
    matrix = matrices[0]
    kernel = context.kernel_for("matmul", matrix)
    tile = kernel.tile
    height = height_of(matrices)
    num_inputs = num_streams * context.max_rows(shape.logit_rows_only)
    log2_splits = choose_splits(tile, matrices)
    work_per_row = product_work(matrix.columns, matrix.row_bytes, num_inputs)
    rows_per_launch = tile.rows * max(1, max_product_work(context) // (tile.rows * work_per_row))
    all_rows = context.resident.matrices(*matrices)
    for first_row in range(0, height, rows_per_launch):
        num_rows = min(rows_per_launch, height - first_row)
        weights = replace(all_rows.after(first_row * matrix.row_bytes), size=num_rows * matrix.row_bytes)
        launch = context.launch(
            kernel,
            dense_groups(tile, num_rows, num_inputs, log2_splits),
            weights,
            matrix=_rows_record(matrix, weights, num_rows),
            log2_splits=log2_splits,
            x=inputs_record(matrix, operand),
            num_rows=context.row_count(shape.logit_rows_only),
            inputs_per_row=num_streams,
            bias=bias.after(WORD * first_row) if bias else None,
            scale=scale,
            residual=residual,
            out={"data": out, "width": shape.width // num_streams, "first_column": out_column + first_row},
        )
        yield replace(launch, work=num_rows * work_per_row)


def can_pair(context: Context, first: Joined, second: Joined) -> bool:
    """Tells whether `paired_product` takes these matrices. All size classes of decoding agree, so a row's bits do."""
    if not context.is_decode or (first[0].type.name, second[0].type.name) not in PAIRED_TYPES:
        return False
    is_brief = work_of(first + second, MAX_DECODE_ROWS) <= max_product_work(context)
    return is_brief and first[0].columns <= MAX_PAIRED_COLUMNS


def paired_product(
    context: Context, first: Joined, second: Joined, operand: OperandBuffers, out: Columns, scale: float
) -> Launch:
    """Multiplies the operand by matrices of two quant types in one launch, into the columns `out`."""
    kernel = context.kernels[f"matmul_pair_{first[0].type.name}_{second[0].type.name}"]
    parts: Arguments = {}
    groups = 0
    column = out.start
    for name, matrices in (("first", first), ("second", second)):
        log2_splits = choose_splits(kernel.tile, matrices)
        parts[name] = {
            "matrix": matrix_record(context, *matrices),
            "log2_splits": log2_splits,
            "x": inputs_record(matrices[0], operand),
            "out": {"data": context.value(out.value), "width": out.value.width, "first_column": column},
        }
        groups += dense_groups(kernel.tile, height_of(matrices), context.capacity, log2_splits)
        column += height_of(matrices)
    weights = context.resident.matrices(*first)
    launch = context.launch(kernel, groups, weights, num_rows=context.row_count(), scale=scale, **parts)
    return replace(launch, work=work_of(first + second, context.capacity))


def work_of(matrices: Iterable[Tensor], num_inputs: int) -> int:
    return sum(matrix.rows * product_work(matrix.columns, matrix.row_bytes, num_inputs) for matrix in matrices)


def height_of(matrices: Iterable[Tensor]) -> int:
    return sum(matrix.rows for matrix in matrices)


def dense_groups(tile: MatmulTile, height: int, num_inputs: int, log2_splits: int) -> int:
    """Returns the number of work-groups of a product with so many rows of a matrix."""
    return ceil_div(height, tile.rows >> log2_splits) * ceil_div(num_inputs, tile.inputs)


def choose_splits(tile: MatmulTile, matrices: Joined) -> int:
    """Returns the logarithm of how many lane groups share a row (split-K).

    A short matrix is split so that it keeps the card busy. That depends on its shape alone, and so do a row's bits.
    """
    height = height_of(matrices)
    log2_splits = 0
    if isinstance(tile, GemvTile):
        num_chunks = matrices[0].columns // QUANT_TYPES[matrices[0].type.name].chunk_size
        lanes = tile.lanes
        while 2 * lanes <= min(num_chunks, tile.threads) and height // tile.rows_per_thread * lanes < BUSY_THREADS:
            lanes *= 2
            log2_splits += 1
    return log2_splits


def matrix_record(context: Context, *matrices: Tensor) -> Arguments:
    """Returns the kernels' record `Matrix`, for one matrix or for joined ones."""
    return _rows_record(matrices[0], context.resident.matrices(*matrices), height_of(matrices))


def _rows_record(matrix: Tensor, data: Buffer, num_rows: int) -> Arguments:
    """Returns that record for any rows that have the type and the width of this matrix's."""
    return {"data": data, "row_bytes": matrix.row_bytes, "rows": num_rows, "columns": matrix.columns}


def inputs_record(matrix: Tensor, operand: OperandBuffers) -> Arguments:
    """Returns the form of the operand that suits the matrix."""
    words = operand.values if QUANT_TYPES[matrix.type.name].is_float else operand.codes
    return {"words": words, "scales": operand.scales}
