"""Decides for one size class where each MoE op's misses are uploaded to, and which of them go ahead of its routing."""

from collections.abc import Mapping
from dataclasses import dataclass

from strata._native.experts.host_store import LayerStore
from strata._native.experts.staging import PrefetchExperts, PrefetchLikelyExperts, Staging
from strata.backends.frame import labelled
from strata.backends.gpu.context import Context
from strata.experts.cache import ExpertCache
from strata.experts.sharing import for_all_users
from strata.graph.ops.moe import Moe


@dataclass
class Uploads:
    """Holds the steps and the state for one op's uploads."""

    staging: Staging
    prefetch: PrefetchExperts | None = None
    next_prefetch: PrefetchExperts | None = None  # that of the next op, which follows this op's own uploads


def plan_uploads(context: Context, cache: ExpertCache, stores: Mapping[Moe, LayerStore]) -> dict[Moe, Uploads]:
    slots = for_all_users(cache.slots, context.program.ops)
    can_guess = cache.prefetches_likely_experts(context.capacity, context.workspace.staging)
    guesses = can_guess and not context.prefetches_experts
    shares_buffer = guesses and len(context.workspace.staging) == 1
    planned = {}
    previous: Uploads | None = None
    for index, op in enumerate(context.offloaded):
        buffer, room = context.staging(op)
        fills_backwards = shares_buffer and index % 2 == 1
        uploads = Uploads(Staging(slots[op], stores[op], buffer.address if buffer else 0, room, fills_backwards))
        if context.prefetches_experts:
            uploads.prefetch = labelled(PrefetchExperts(uploads.staging, index), "staging", op.layer)
        elif guesses:
            share = cache.prefetch_shares[context.capacity]
            neighbour = previous.staging if previous and shares_buffer else None
            prefetch = PrefetchLikelyExperts(uploads.staging, index, neighbour, share)
            uploads.prefetch = labelled(prefetch, "staging", op.layer)
        if previous:
            previous.next_prefetch = uploads.prefetch
        planned[op] = previous = uploads
    return planned
