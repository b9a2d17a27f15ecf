"""Gated DeltaNet on a GPU. One launch takes each run's leading rows, which in decoding is all. Three take the rest."""

from dataclasses import replace

from kernels_gpu.sources.delta_scan import FINISHED_HEADS, GATE_FLOATS, LEADING_ROWS, PREPARED_ROWS
from kernels_gpu.sources.lib.delta_head import MAX_HEAD_SIZE
from kernels_gpu.tuning import DELTA_SCAN_TILES
from strata.backends.gpu.arguments import Arguments
from strata.backends.gpu.context import Context
from strata.backends.gpu.items import Items
from strata.backends.gpu.lowering import EMITS_PLAIN, lowers
from strata.backends.gpu.scratch import ScratchNeeds, ceil_div
from strata.graph.ops.delta_net import DeltaNet
from strata.graph.window import MAX_DECODE_ROWS, Limits

# For each token and each entry of a head's state: four multiply-adds, and as much time again for their shuffles.
WORK_PER_ENTRY = 8


def scratch(op: DeltaNet, limits: Limits) -> ScratchNeeds:
    if limits.rows <= MAX_DECODE_ROWS:
        return ScratchNeeds()
    vectors = limits.rows * _num_vectors(op) * MAX_HEAD_SIZE
    return ScratchNeeds({"products": vectors, "delta gates": limits.rows * op.weights.num_heads * GATE_FLOATS})


@lowers(DeltaNet, scratch=scratch, fusion=EMITS_PLAIN)
def lower(context: Context, op: DeltaNet) -> Items:
    max_rows = context.capacity if context.is_decode else LEADING_ROWS
    launch = context.launch(
        "delta_net",
        op.weights.num_heads * context.max_runs,
        qkv=context.columns(op.qkv),
        gate=context.columns(op.gate),
        beta=context.columns(op.beta),
        alpha=context.columns(op.alpha),
        states=context.resident.state[op]["states"],
        max_rows=max_rows,
        out=context.emit_plain(op.out),
        **_common_arguments(context, op),
    )
    yield replace(launch, work=_work(op, min(context.capacity, max_rows * context.max_runs)))
    if not context.is_decode:
        yield from _further_rows(context, op)


def _further_rows(context: Context, op: DeltaNet) -> Items:
    num_heads = op.weights.num_heads
    qkv = context.columns(op.qkv)
    prepared: Arguments = {"vectors": context.scratch[op]["products"], "gates": context.scratch[op]["delta gates"]}
    common = _common_arguments(context, op)
    prepare = context.launch(
        "delta_prepare",
        _num_vectors(op) * ceil_div(context.capacity, PREPARED_ROWS),
        qkv=qkv,
        beta=context.columns(op.beta),
        alpha=context.columns(op.alpha),
        out=prepared,
        **common,
    )
    yield replace(prepare, is_concurrent=True)

    groups = ceil_div(op.weights.head_size, DELTA_SCAN_TILES[context.target].state_rows) * num_heads * context.max_runs
    states = context.resident.state[op]["states"]
    scan = context.launch("delta_scan", groups, prepared=prepared, qkv=qkv, states=states, **common)
    yield replace(scan, work=_work(op, context.capacity), needs_idle_device=True)

    groups = ceil_div(context.capacity * num_heads, FINISHED_HEADS)
    gate = context.columns(op.gate)
    yield context.launch("delta_finish", groups, prepared=prepared, gate=gate, out=context.emit_plain(op.out), **common)


def _common_arguments(context: Context, op: DeltaNet) -> Arguments:
    weights = op.weights
    resident = context.resident
    layer: Arguments = {
        "num_heads": weights.num_heads,
        "num_key_heads": weights.num_key_heads,
        "heads_in_a_row": weights.heads_in_a_row,
        "head_size": weights.head_size,
        "conv_taps": resident.floats(weights.taps),
        "decays": resident.floats(weights.decays),
        "biases": resident.floats(weights.biases),
        "norm": resident.norm(weights.norm),
        "epsilon": weights.norm.epsilon,
        "has_silu_gate": weights.silu_gate,
    }
    return {"window": context.workspace.window, "layer": layer}


def _num_vectors(op: DeltaNet) -> int:
    """Returns the heads of q, k and v together."""
    return 2 * op.weights.num_key_heads + op.weights.num_heads


def _work(op: DeltaNet, num_rows: int) -> int:
    return num_rows * op.weights.num_heads * MAX_HEAD_SIZE**2 * WORK_PER_ENTRY
