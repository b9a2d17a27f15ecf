"""Shares out each card's VRAM.

The dense weights, the recurrent state and the sliding layers' rings come first. The rest is one pool: a full KV cache
has to fit in it, but expert slots have whatever pages and prefill buffers are not using. A static cache keeps the three
apart.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from strata.backends.gpu.arenas import lay_out_arenas
from strata.experts.layout import MAX_SMALL_ROWS, CacheLayout
from strata.experts.profile import Ranking
from strata.graph.window import Limits
from strata.kv.pages import pages_for
from strata.options import ExpertOptions
from strata.plan.borrowing import add_borrowed_slots
from strata.plan.expert_cache import ALL_EXPERTS, Expert, assign_slots, bytes_of, wanted_experts
from strata.plan.hardware import SLACK_BYTES, Gpu
from strata.plan.pools import MemoryPool, Needs, merge_needs, smaller_kv_cache, total
from strata.plan.records import SECOND_WINDOW, StagePlan, by_pool, kv_cache_label

OWN_TOKENS = 1024  # The pages of so many tokens hold no experts, so that a short chat moves none.
UNBUFFERED_TOKENS = 4096  # Prefill buffers leave the pages of so many tokens alone, and those of a whole chunk.
# On a small card, buffers that are expert slots between prompts may exceed their share, up to all but the pages of so
# many tokens. Each chunk uploads nearly all experts, which costs far more than to refill the slots once.
TIGHT_CARD_TOKENS = 8192

# These cap buffers, as shares of the VRAM that the dense weights and the KV cache of a short chat leave.
SHARED_BUFFERS_SHARE = 0.7  # for prefill buffers that are expert slots between prompts
SEPARATE_BUFFERS_SHARE = 0.25  # for prefill buffers that are not
SMALL_STAGING_SHARE = 1 / 16
STAGED_TOKENS = 4  # A small window's staging buffer holds the experts of so many tokens.

BUFFERS = "buffers"
EXPERT_CACHE = "expert cache"


def fill_cards(
    stages: Sequence[StagePlan], limits: Limits, ranking: Ranking, options: ExpertOptions
) -> list[StagePlan]:
    """Returns the stages, of which those on discrete GPUs have got their arenas and their expert cache."""
    if all(stage.pool.is_ram for stage in stages):
        return list(stages)
    wanted = wanted_experts(stages, ranking, options.expert_cache or ALL_EXPERTS)
    lends_pages = lends_unused_pages(stages, options)
    filled = []
    for pool, pool_stages in by_pool(stages).items():
        if pool.gpu:
            filled += _Card(pool, pool.gpu, limits, wanted, options, lends_pages).fill(pool_stages)
        else:
            filled += pool_stages
    return sorted(filled, key=lambda stage: stage.layers.start)


def lends_unused_pages(stages: Sequence[StagePlan], options: ExpertOptions) -> bool:
    """Pages evict the experts that lie in them, and a static cache promises that none ever leaves."""
    return not (options.static_cache and any(stage.moes for stage in stages))


def second_lowering_bytes(pool: MemoryPool, stages: Sequence[StagePlan], options: ExpertOptions) -> int:
    """If a card may have slots for all its experts, it needs graphs both with and without hand-offs."""
    weight_bytes = sum(stage.dense_bytes + stage.expert_bytes for stage in stages)
    if pool.gpu is None or options.static_cache or weight_bytes > pool.usable_by(len(stages)):
        return 0
    return sum(pool.gpu.code_bytes for stage in stages if stage.moes)


def max_buffer_bytes(room: int, options: ExpertOptions) -> float:
    """Returns how much of the room for buffers and slots the buffers of a prefill chunk may take."""
    return room * (SHARED_BUFFERS_SHARE if lends_buffers(options) else SEPARATE_BUFFERS_SHARE)


def small_staging_bytes(stage: StagePlan, room: int) -> int:
    """Returns the size of the buffer that a small window's misses are uploaded to, which is at least one expert."""
    one_expert = max(op.experts.expert_bytes for op in stage.moes)
    few_tokens = max(min(op.experts.count, STAGED_TOKENS * op.top_k) * op.experts.expert_bytes for op in stage.moes)
    return max(one_expert, min(few_tokens, int(room * SMALL_STAGING_SHARE)))


def lends_buffers(options: ExpertOptions) -> bool:
    return not (options.no_prefill_borrow or options.static_cache)


def _in_proportion(num_bytes: int, weights: Mapping[StagePlan, int]) -> dict[StagePlan, int]:
    return {stage: num_bytes * weight // max(1, sum(weights.values())) for stage, weight in weights.items()}


@dataclass(frozen=True)
class _Card:
    pool: MemoryPool
    gpu: Gpu
    limits: Limits
    wanted: Sequence[Expert]  # on all cards, the hottest first
    options: ExpertOptions
    lends_pages: bool

    def fill(self, stages: Sequence[StagePlan]) -> list[StagePlan]:
        card_bytes = self.gpu.overhead + second_lowering_bytes(self.pool, stages, self.options)
        driver_bytes = card_bytes // len(stages) + self.gpu.stage_overhead
        fixed_needs = {stage: {"driver": driver_bytes} | stage.fixed_needs(self.limits) for stage in stages}
        rooms = self._divide(stages, self.pool.limit - sum(map(total, fixed_needs.values())))
        filled = [self._count(self._lay_out(stage, rooms[stage]), fixed_needs[stage]) for stage in stages]
        self._check(filled)
        return filled

    def _divide(self, stages: Sequence[StagePlan], room: int) -> dict[StagePlan, int]:
        """Divides what a full KV cache leaves. Buffers come first, and the rest goes in proportion to the experts."""
        small = {stage: stage.buffers(self.limits).small for stage in stages}
        large = {stage: stage.buffers(self.limits).large for stage in stages}
        spare = room - sum(small.values())
        for_buffers = min(spare, sum(large.values()))
        buffer_shares = _in_proportion(for_buffers, large)
        expert_shares = _in_proportion(spare - for_buffers, {stage: stage.expert_bytes for stage in stages})
        return {stage: small[stage] + buffer_shares[stage] + expert_shares[stage] for stage in stages}

    def _lay_out(self, stage: StagePlan, room: int) -> StagePlan:
        """Gives a stage its arenas, and as many of the wanted experts as fit. `room` lies beyond a full KV cache."""
        stage = replace(stage, layout=CacheLayout(assign_slots(stage, self.wanted)))
        stage, slot_bytes = self._add_arenas(stage, room)
        has_misses = any(map(stage.layout.can_miss, stage.moes)) or bytes_of(stage.layout.initial_experts) > slot_bytes
        if stage.moes and has_misses and self.options.pcie_frac != 0:
            stage, slot_bytes = self._add_arenas(replace(stage, layout=self._add_staging(stage, room)), room)
        if not stage.moes or bytes_of(stage.layout.initial_experts) <= slot_bytes:
            return stage

        layout = replace(stage.layout, initial_experts=assign_slots(stage, self.wanted, slot_bytes))
        arenas = stage.arenas.arenas if stage.arenas else []
        if self.lends_pages and arenas:
            placed = {(op, expert) for op, experts in layout.initial_experts.items() for expert in experts}
            candidates = [pair for pair in self.wanted if pair[0] in layout.initial_experts and pair not in placed]
            layout = add_borrowed_slots(layout, candidates, arenas, pages_for(OWN_TOKENS), lends_buffers(self.options))
        return replace(stage, layout=layout)

    def _add_arenas(self, stage: StagePlan, room: int) -> tuple[StagePlan, int]:
        """Returns the stage with its arenas, and the bytes that are left for permanent slots."""
        max_bytes = room - stage.buffers(self.limits).small + self.limits.pages * stage.page_bytes(self.limits)
        min_pages = pages_for(max(UNBUFFERED_TOKENS, self.limits.rows)) if self.lends_pages else self.limits.pages
        limits = stage.stage_limits(self.limits)
        arenas = lay_out_arenas(stage.program, limits, stage.layout, self.gpu.largest_allocation, max_bytes, min_pages)
        return replace(stage, arenas=arenas), max_bytes - arenas.nbytes

    def _add_staging(self, stage: StagePlan, room: int) -> CacheLayout:
        """Adds the buffers that misses are uploaded to. Each holds at least one expert."""
        usual_room = room + self._lent_page_bytes(stage, UNBUFFERED_TOKENS)
        layout = replace(stage.layout, small_staging=(small_staging_bytes(stage, usual_room),))
        if self.limits.rows <= MAX_SMALL_ROWS:
            return layout

        buffers = replace(stage, layout=layout).buffers(self.limits)
        max_bytes = min(int(max_buffer_bytes(usual_room, self.options)), usual_room - buffers.small - SLACK_BYTES)
        if lends_buffers(self.options):
            lent_bytes = self._lent_page_bytes(stage, max(TIGHT_CARD_TOKENS, self.limits.rows))
            max_bytes = max(max_bytes, room + lent_bytes - buffers.small - SLACK_BYTES)
        allowed = max_bytes - buffers.large

        # With two buffers of a whole layer each, prefill can upload a layer's experts during the layer before.
        one_expert = max(op.experts.expert_bytes for op in stage.moes)
        one_layer = max(op.experts.nbytes for op in stage.moes)
        has_room_for_two = 2 * one_layer <= allowed and one_layer <= self.gpu.largest_allocation
        if has_room_for_two and layout.is_worth_prefetching(self.limits.rows, self.limits):
            return replace(layout, large_staging=(one_layer, one_layer))
        return replace(layout, large_staging=(max(one_expert, min(one_layer, allowed, self.gpu.largest_allocation)),))

    def _lent_page_bytes(self, stage: StagePlan, num_tokens: int) -> int:
        """Returns the part of a full KV cache that buffers may have while the context has so many tokens."""
        if not self.lends_pages:
            return 0
        return max(0, self.limits.pages - pages_for(num_tokens)) * stage.page_bytes(self.limits)

    def _count(self, stage: StagePlan, fixed_needs: Needs) -> StagePlan:
        """Adds up the stage's VRAM. Memory that serves several purposes counts for the one that has it in decoding."""
        assert stage.arenas is not None
        layout = stage.layout
        page_bytes = stage.page_bytes(self.limits)
        permanent = sum(layout.num_permanent_slots(op) * op.experts.expert_bytes for op in stage.moes)
        allocated = permanent + stage.buffers(self.limits).small + stage.arenas.nbytes
        beyond_pages = allocated - self.limits.pages * page_bytes

        slot_bytes = bytes_of(layout.initial_experts)
        lost_bytes = sum(
            count * op.experts.expert_bytes for op, count in stage.slots_lost_to_pages(self.limits).items()
        )
        lent_bytes = (self.limits.pages - stage.occupancy(self.limits).num_reserved_pages) * page_bytes
        full = fixed_needs | {BUFFERS: beyond_pages - slot_bytes + lost_bytes, EXPERT_CACHE: slot_bytes - lost_bytes}
        empty = fixed_needs | {BUFFERS: beyond_pages + lent_bytes - slot_bytes, EXPERT_CACHE: slot_bytes}
        empty[kv_cache_label(self.limits)] -= lent_bytes
        if not stage.moes:
            del empty[EXPERT_CACHE], full[EXPERT_CACHE]
        return replace(stage, vram=empty, full_vram=full)

    def _check(self, stages: Sequence[StagePlan]) -> None:
        """Refuses a KV cache that does not fit, and an expert cache that is smaller than the user has asked for."""
        needs = merge_needs(stage.full_vram for stage in stages)
        advice = ["--pipeline-windows 1"] if needs.get(SECOND_WINDOW) else []
        asked_for = sum(bytes_of(assign_slots(stage, self.wanted)) for stage in stages if self.options.expert_cache)
        if total(needs) > self.pool.limit:
            advice += [smaller_kv_cache(self.limits, needs), "a smaller --prefill", "--device cpu"]
        elif asked_for > sum(bytes_of(stage.layout.initial_experts) for stage in stages):
            needs = merge_needs(stage.vram for stage in stages) | {EXPERT_CACHE: asked_for}
            if all(op in stages[0].layout.initial_experts for op, _ in self.wanted):
                advice += [f"--expert-cache {stages[0].layout.num_slots}"]
            else:
                advice += ["a smaller --expert-cache", "another --layer-split"]
        else:
            return
        raise self.pool.refusal(needs, ", ".join(advice))
