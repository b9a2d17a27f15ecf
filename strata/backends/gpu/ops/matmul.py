"""Products with dense matrices on a GPU."""

from collections.abc import Iterator
from dataclasses import replace

from kernels_gpu.drivers.base import Buffer, Launch
from kernels_gpu.sources.soft_cap import VALUES_PER_GROUP
from strata.backends.gpu.context import Context
from strata.backends.gpu.dense_matmul import Joined, can_pair, dense_product, height_of, joined_matrices, paired_product
from strata.backends.gpu.half_matmul import half_product, half_scratch, multiplies_halves
from strata.backends.gpu.items import Items
from strata.backends.gpu.lowering import lowers
from strata.backends.gpu.scratch import OperandBuffers, ScratchNeeds, ceil_div
from strata.backends.gpu.split_matmul import can_split, split_product, split_scratch
from strata.graph.op import Columns
from strata.graph.ops.matmul import Matmul
from strata.graph.window import Limits


def scratch(op: Matmul, limits: Limits) -> ScratchNeeds:
    return ScratchNeeds({**half_scratch(op, limits).buffers, **split_scratch(op, limits).buffers})


@lowers(Matmul, scratch=scratch)
def lower(context: Context, op: Matmul) -> Items:
    operand = yield from context.prepare(op)
    if multiplies_halves(context, op):
        yield from half_product(context, op, operand.values)
    else:
        yield from _products(context, op, operand)
    if op.soft_cap:
        yield _soft_cap(context, op)


def _products(context: Context, op: Matmul, operand: OperandBuffers) -> Items:
    """Neighbouring matrices of one quant type take one launch, or those of two. Most launches may run together."""
    remaining = joined_matrices(context.program, op.matrices)
    is_independent = _can_run_beside_previous(context, op)
    num_done = 0
    while remaining:
        matrices = remaining.pop(0)
        out_column = height_of(op.matrices[:num_done])
        biases = op.biases[num_done : num_done + len(matrices)]
        bias = context.resident.floats(*biases) if biases else None
        if remaining and _is_bare(op) and can_pair(context, matrices, remaining[0]):
            second = remaining.pop(0)
            out = Columns(op.out, out_column, height_of(matrices + second))
            launch = paired_product(context, matrices, second, operand, out, op.scale)
            yield replace(launch, is_concurrent=is_independent or out_column > 0)
            num_done += len(second)
        elif can_split(context, op, matrices):
            yield from split_product(context, op, matrices, operand, out_column, bias)
        else:
            for launch in _product_of_one_type(context, op, matrices, operand, out_column, bias):
                yield replace(launch, is_concurrent=is_independent or out_column > 0)
        num_done += len(matrices)


def _can_run_beside_previous(context: Context, op: Matmul) -> bool:
    """Tells whether the op before is a product with the same operand. In decoding, neither has any scratch."""
    if not context.is_decode or context.fusions[op].prepares_for:
        return False
    previous = context.ops[context.ops.index(op) - 1]
    if not isinstance(previous, Matmul) or context.fusions[previous].is_absorbed:
        return False
    return previous.operand == op.operand and previous.residual is None and op.residual is None


def _is_bare(op: Matmul) -> bool:
    """Tells whether the op just multiplies every whole row, which is all that the kernel for a pair does."""
    return not op.biases and not op.residual and op.num_streams == 1 and not op.out.logit_rows_only


def _product_of_one_type(
    context: Context, op: Matmul, matrices: Joined, operand: OperandBuffers, out_column: int, bias: Buffer | None
) -> Iterator[Launch]:
    return dense_product(
        context,
        matrices,
        operand,
        op.out,
        context.value(op.out),
        out_column=out_column,
        bias=bias,
        scale=op.scale,
        residual=context.value(op.residual) if op.residual else None,
        num_streams=op.num_streams,
    )


def _soft_cap(context: Context, op: Matmul) -> Launch:
    """This is a launch of its own, which keeps tanh out of the kernels of all other products."""
    return context.launch(
        "soft_cap_rows",
        context.max_rows(op.out.logit_rows_only) * ceil_div(op.out.width, VALUES_PER_GROUP),
        values=context.value(op.out),
        cap=op.soft_cap,
        num_rows=context.row_count(op.out.logit_rows_only),
        width=op.out.width,
    )
