"""The reading side of a hyper-connection on a GPU. In decoding it is usually one launch."""

from dataclasses import replace

from kernels_gpu.drivers.base import Buffer, Launch
from kernels_gpu.sources.hyper_connections import FUSED_TYPES, MAX_FUSED_RANK, MAX_TERMS
from kernels_gpu.sources.lib.operand import QUANT_BLOCK
from kernels_gpu.sources.lib.rows import ROW_THREADS
from strata.backends.gpu.arguments import Arguments
from strata.backends.gpu.context import Context
from strata.backends.gpu.dense_matmul import dense_product, inputs_record, matrix_record
from strata.backends.gpu.items import Items
from strata.backends.gpu.launches import NO_COLUMNS, activate
from strata.backends.gpu.lowering import lowers
from strata.backends.gpu.scratch import ScratchNeeds, ceil_div, operand_words
from strata.backends.gpu.watchdog import product_work
from strata.graph.activation import SWIGLU
from strata.graph.fusion import FusionRule
from strata.graph.op import Operand
from strata.graph.ops.hyper_mix import HyperMix
from strata.graph.window import Limits


def scratch(op: HyperMix, limits: Limits) -> ScratchNeeds:
    activated = operand_words("hidden", limits.rows * op.low_rank.width)
    # The products are those of the up matrix, or else the terms of the down product.
    num_products = max(op.streams.width, MAX_TERMS * op.low_rank.value.width)
    return ScratchNeeds({"products": limits.rows * num_products, **activated})


def can_emit(op: HyperMix, operand: Operand) -> bool:
    return operand.norm is None


@lowers(HyperMix, scratch=scratch, fusion=FusionRule(can_emit=can_emit))
def lower(context: Context, op: HyperMix) -> Items:
    normalized = yield from context.prepare(op)
    if context.is_decode and fits_one_launch(op):
        yield in_one_launch(context, op, normalized.values)
    else:
        yield from _in_steps(context, op, normalized.values)


def fits_one_launch(op: HyperMix) -> bool:
    return op.up.type.name in FUSED_TYPES and op.low_rank.width <= MAX_FUSED_RANK


def in_one_launch(context: Context, op: HyperMix, normalized: Buffer, terms: Buffer | None = None) -> Launch:
    """With the `terms` that `fused_hyper_write` has left, it also completes the down product."""
    kernel = context.kernel_for("fused_hyper_mix", op.up)
    mixing_groups = op.out.width // QUANT_BLOCK * ceil_div(context.capacity, kernel.tile.inputs)
    summing_groups = context.capacity if terms else 0
    return context.launch(
        kernel,
        mixing_groups + summing_groups,
        context.resident.matrices(op.up),
        low=context.columns(op.low_rank),
        terms=terms,
        matrix=matrix_record(context, op.up),
        **_mixing_arguments(context, op, normalized),
    )


def _in_steps(context: Context, op: HyperMix, normalized: Buffer) -> Items:
    """One launch activates the low rank. The product and the mix take one more if a kernel does both, or else two."""
    activated = context.scratch[op].operand("hidden")
    mixing = _mixing_arguments(context, op, normalized)
    yield activate(context, SWIGLU, context.columns(op.low_rank), NO_COLUMNS, op.low_rank.width, activated)
    kernel = context.kernels.get(f"hyper_mix_product_{context.phase}_{op.up.type.name}")
    if kernel and op.norm.groups <= kernel.tile.segments:
        groups = op.out.width // QUANT_BLOCK * ceil_div(context.capacity, kernel.tile.inputs)
        x = inputs_record(op.up, activated)
        launch = context.launch(kernel, groups, matrix=matrix_record(context, op.up), x=x, **mixing)
        yield replace(launch, work=product_work(op.up.rows * op.up.columns, op.up.nbytes, context.capacity))
    else:
        gates = context.scratch[op]["products"]
        yield from dense_product(context, (op.up,), activated, op.streams, gates)
        groups = ceil_div(context.capacity * op.out.width, 4 * ROW_THREADS)
        yield context.launch("hyper_mix", groups, gates=gates, **mixing)


def _mixing_arguments(context: Context, op: HyperMix, normalized: Buffer) -> Arguments:
    return {
        "streams": normalized,
        "num_streams": op.norm.groups,
        "width": op.out.width,
        "num_rows": context.row_count(),
        "host_copy": context.host_copy_of(context.fusions[op].emits),
        "out": context.emit_plain(op.out),
    }
