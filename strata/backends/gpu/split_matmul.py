"""The launches of a prefill product whose columns are shared out, since its matrix has too few rows to fill a card."""

from dataclasses import replace

from kernels_gpu.drivers.base import Buffer, Launch
from kernels_gpu.sources.lib.operand import QUANT_BLOCK
from kernels_gpu.sources.lib.rows import ROW_THREADS
from kernels_gpu.sources.split_matmul import SPLIT_TYPES
from strata.backends.gpu.arguments import Arguments
from strata.backends.gpu.context import Context
from strata.backends.gpu.dense_matmul import Joined, dense_groups, height_of, inputs_record, matrix_record, work_of
from strata.backends.gpu.scratch import OperandBuffers, ScratchNeeds, ceil_div
from strata.backends.gpu.watchdog import max_product_work
from strata.graph.ops.matmul import Matmul
from strata.graph.window import MAX_DECODE_ROWS, Limits

MAX_TERMS = 2**22  # of all splits together. They are about 500 tiles, and the largest card runs 400 at once.
MIN_SPLIT_COLUMNS = 512


def can_split(context: Context, op: Matmul, matrices: Joined) -> bool:
    """Tells whether `split_product` takes the product with these of the op's matrices."""
    if context.is_decode or matrices[0].type.name not in SPLIT_TYPES or op.num_streams > 1 or op.out.logit_rows_only:
        return False
    return _num_splits(context, matrices) > 1 and work_of(matrices, context.capacity) <= max_product_work(context)


def split_scratch(op: Matmul, limits: Limits) -> ScratchNeeds:
    height = height_of(matrix for matrix in op.matrices if matrix.type.name in SPLIT_TYPES)
    most_splits = op.x.width // MIN_SPLIT_COLUMNS
    if limits.rows <= MAX_DECODE_ROWS or not height or most_splits < 2:
        return ScratchNeeds()
    return ScratchNeeds({"products": min(MAX_TERMS, limits.rows * most_splits * height)})


def split_product(
    context: Context, op: Matmul, matrices: Joined, operand: OperandBuffers, out_column: int, bias: Buffer | None
) -> list[Launch]:
    count = _num_splits(context, matrices)
    height = height_of(matrices)
    kernel = context.kernel_for("split_matmul", matrices[0])
    terms = context.scratch[op]["products"]
    common: Arguments = {"num_splits": count, "num_rows": context.row_count(), "terms": terms}
    product = context.launch(
        kernel,
        count * dense_groups(kernel.tile, height, context.capacity, log2_splits=0),
        matrix=matrix_record(context, *matrices),
        x=inputs_record(matrices[0], operand),
        **common,
    )
    total = context.launch(
        "add_splits",
        ceil_div(context.capacity * height, ROW_THREADS),
        height=height,
        bias=bias,
        scale=op.scale,
        residual=context.value(op.residual) if op.residual else None,
        out={"data": context.value(op.out), "width": op.out.width, "first_column": out_column},
        **common,
    )
    return [replace(product, work=work_of(matrices, context.capacity)), total]


def _num_splits(context: Context, matrices: Joined) -> int:
    """Returns how many work-groups share a tile. They get equal parts of whole blocks."""
    width = matrices[0].columns
    most = min(MAX_TERMS // (context.capacity * height_of(matrices)), width // MIN_SPLIT_COLUMNS)
    return max((count for count in range(2, most + 1) if width % (count * QUANT_BLOCK) == 0), default=1)
