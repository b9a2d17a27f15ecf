"""The expert cache of one GPU stage.

Each MoE op has expert slots, and a slot table that gives each expert's slot or -1. The tables lie in page-locked RAM,
and the GPU copies them when a window begins. So the host may change them at any other time, without a lock.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray

from kernels_gpu.drivers.base import Buffer, Driver
from strata._native.experts.cache import ExpertSlots
from strata._native.experts.misses import MissSplitter, pool_cost
from strata._native.experts.promotion import PendingPromotions, PromoteExperts, ReadAhead
from strata._native.experts.stagers import TransferGroup
from strata._native.experts.staging import PrefetchShare
from strata._native.runtime.executor import Outcome, Step
from strata.experts.arena import Mask
from strata.experts.host import HostResources
from strata.experts.layout import MAX_SMALL_ROWS, CacheLayout
from strata.experts.ram_cache import fill_ram_cache
from strata.graph.ops.moe import Moe
from strata.graph.window import MAX_DECODE_ROWS, Limits
from strata.host_memory import Ints

MAX_PROMOTIONS = 2  # for each op and window. PCIe can carry that many while the GPU does a layer's dense part.
# With fewer rows for each expert, to prefetch only the likely ones beats prefetching all, since the pool can help.
MAX_GUESSING_ROWS_PER_EXPERT = 40
TABLE_ENTRY_BYTES = 4
TIMED_UPLOADS = 8
TIMED_ROUNDS = 3


class Phase(Enum):
    DECODE = auto()
    PREFILL = auto()


@dataclass(frozen=True)
class CachePolicy:
    upload_share: float | None = None  # of the misses. None follows the measured speeds of PCIe and of the pool.
    promotion_margin: float | None = None  # in recent uses. None makes the cache static.


@dataclass(frozen=True)
class SlotView:
    """Describes one op's slots to the kernels. A slot has an expert's gate, up and down blocks as the file has them."""

    count: int
    permanent: Buffer | None
    num_permanent: int  # A slot with a higher number lies in `arena`, as many experts further on.
    arena: Buffer | None
    table_start: int  # in bytes, among the stage's slot tables
    can_miss: bool


class TransferError(Exception):
    """Experts could not be read or uploaded, outside a window."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class ExpertCache:
    def __init__(
        self,
        driver: Driver,
        host: HostResources,
        limits: Limits,
        layout: CacheLayout,
        policy: CachePolicy,
        arenas: Sequence[Buffer],
    ) -> None:
        """Allocates the permanent slots. The borrowed ones lie in the `arenas`."""
        self._driver = driver
        self._host = host
        self._limits = limits
        self._layout = layout
        self._policy = policy

        moes = list(layout.initial_experts)
        num_experts = sum(op.experts.count for op in moes)
        self.slot_table_buffer = driver.allocate(TABLE_ENTRY_BYTES * max(num_experts, 1), on_host=True)
        self._all_slot_tables = driver.view(self.slot_table_buffer, np.int32)[:num_experts]
        self.slot_tables: dict[Moe, Ints] = {}
        self.slots: dict[Moe, ExpertSlots] = {}
        self._views: dict[Moe, SlotView] = {}
        table_start = 0
        for op in moes:
            self._add_slots(op, table_start, arenas)
            table_start += op.experts.count

        self.stagers = host.layer_stores[moes[0]].stagers if moes else None
        self.pending_promotions = PendingPromotions(self.stagers, self.slots.values()) if self.stagers else None
        self.splitters = {size_class: MissSplitter(policy.upload_share) for size_class in limits.size_classes}
        self.prefetch_shares = {size_class: PrefetchShare() for size_class in limits.size_classes}
        self.cpu_phases: set[Phase] = set()  # On unified memory, the pool is faster in these and takes all experts.
        self._was_abandoned = False

    def upload_initial_experts(self) -> None:
        """Fills the slots, and the RAM cache of streamed experts with the best of those that are left."""
        fill_ram_cache(self._host.layer_stores, self._host.usage_counts, self.slots)
        if self._layout.is_unified:
            return
        for op, experts in self._layout.initial_experts.items():
            self._upload(op, dict(enumerate(experts)))

    def restore_initial_experts(self) -> None:
        """Puts each expert that has left its first slot back there. No slot may be covered."""
        self.finish_transfers(wait=True)
        for op, initial in self._layout.initial_experts.items():
            changed = np.flatnonzero(self.slots[op].experts != np.array(initial, np.int32)).tolist()
            for slot in changed:
                self.slots[op].clear(slot)
            if changed:
                self._upload(op, {slot: initial[slot] for slot in changed})

    @property
    def has_all_experts(self) -> bool:
        """Tells whether every expert is a hit just now."""
        return self._layout.has_slots_for_all and bool(self._all_slot_tables.min(initial=0) >= 0)

    def slot_views(self, capacity: int, has_all_experts: bool) -> dict[Moe, SlotView]:
        """Returns each op's slots, for lowering windows of this size class, or just those in which nothing misses."""
        phase = Phase.DECODE if capacity <= MAX_DECODE_ROWS else Phase.PREFILL
        if phase in self.cpu_phases:
            return {op: replace(view, count=0, permanent=None, can_miss=True) for op, view in self._views.items()}
        if has_all_experts:
            return {op: replace(view, can_miss=False) for op, view in self._views.items()}
        return self._views

    def prefetches_experts(self, capacity: int, staging: Sequence[Buffer]) -> bool:
        """Tells whether windows of this size class upload all missing experts, each op's during the layer before."""
        if len(staging) < 2 or self._policy.upload_share not in (None, 1):
            return False
        if not self._layout.is_worth_prefetching(capacity, self._limits):
            return False
        can_guess = self.prefetches_likely_experts(capacity, staging)
        for op in filter(self._layout.can_miss, self.slots):
            rows_per_expert = self._limits.min_rows(capacity) * op.top_k / op.experts.count
            missing_bytes = (op.experts.count - self._layout.num_permanent_slots(op)) * op.experts.expert_bytes
            if missing_bytes > staging[0].size or (can_guess and rows_per_expert < MAX_GUESSING_ROWS_PER_EXPERT):
                return False
            if self._policy.upload_share is None and pool_cost(rows_per_expert) <= self.splitters[capacity].upload_cost:
                return False
        return True

    def prefetches_likely_experts(self, capacity: int, staging: Sequence[Buffer]) -> bool:
        """Tells whether windows of this size class, if they do not prefetch all missing experts, guess at some.

        A wrong guess must cost nothing but the link's idle time, so all experts have to lie in locked RAM.
        """
        if capacity <= MAX_SMALL_ROWS or not staging or self._policy.upload_share is not None:
            return False
        stores = [self._host.layer_stores[op] for op in filter(self._layout.can_miss, self.slots)]
        return all(store.is_locked.all() and not store.is_streamed for store in stores)

    def promotions(self, op: Moe) -> Iterator[Step]:
        """Yields the step that uploads the op's hottest missing experts over its coldest, if the cache adapts.

        For streamed experts, another follows that reads ahead what the RAM cache lacks.
        """
        store = self._host.layer_stores[op]
        adapts = self._policy.promotion_margin is not None and not self._layout.is_unified
        if adapts and self.pending_promotions and self.slots[op].count:
            yield PromoteExperts(self.pending_promotions, self.slots[op], store, MAX_PROMOTIONS)
        if store.is_streamed:
            yield ReadAhead(store)

    def finish_transfers(self, wait: bool) -> None:
        """Turns promotions that have arrived into hits. With `wait`, it first waits for all the GPU's work."""
        wait = wait or self._was_abandoned
        if wait:
            self._driver.synchronize()
        if self.pending_promotions:
            _require(self.pending_promotions.publish(wait=wait))
        # Any failure but a timeout belongs to the last window, which has reported it.
        if wait and self.stagers and self.stagers.finish_all() == Outcome.TIMED_OUT:
            raise TransferError(Outcome.TIMED_OUT)
        self._was_abandoned = False

    def abandon_window(self) -> None:
        """Notes that a window has ended early, so that its kernels and copies may still be running."""
        self._was_abandoned = True

    def cover_slots(self, by_pages: Mapping[Moe, Mask], by_buffers: Mapping[Moe, Mask]) -> None:
        """Gives up the borrowed slots that are marked, and takes back the others, which stay empty for now.

        Pages stay for long, so it is the op's coldest experts that go for them, whichever slots those were in.
        Under buffers, only experts that would have to be read again are moved to safety.
        """
        self.finish_transfers(wait=True)
        for op in self._layout.borrowed:
            slots = self.slots[op]
            permanent = np.zeros(self._layout.num_permanent_slots(op), bool)
            is_covered = np.concatenate([permanent, by_pages[op] | by_buffers[op]])
            is_leaving = np.concatenate([permanent, by_pages[op]])
            if not self._ignores_ram_cache(op):
                is_leaving |= is_covered & ~self._host.layer_stores[op].is_in_ram[slots.experts.clip(0)]
            is_leaving &= slots.experts >= 0
            if is_leaving.any():
                slots.cover(is_covered & ~is_leaving)
                self._move_over_colder(op, np.flatnonzero(is_leaving), np.flatnonzero(~is_covered))
            slots.cover(is_covered)

    def refill_empty_slots(self) -> None:
        """Uploads the hottest missing experts that lie in locked RAM to the slots that are empty.

        That is sooner than promotions would fill them. Experts that have to be read first are left to those.
        """
        if self.pending_promotions:
            _require(self.pending_promotions.publish(wait=True))
        for op in self._layout.borrowed:
            empty_slots = self.slots[op].empty_slots().tolist()
            if empty_slots and not self._ignores_ram_cache(op):
                hottest_first = np.argsort(-self._host.usage_counts[op].scores, kind="stable")
                is_candidate = (self.slot_tables[op] < 0) & self._host.layer_stores[op].is_locked
                missing = hottest_first[is_candidate[hottest_first]]
                self._upload(op, dict(zip(empty_slots, missing.tolist(), strict=False)))

    def time_upload(self, staging: Buffer) -> float:
        """Returns the seconds that the upload of one expert takes, in the best of a few rounds."""
        ops = list(filter(self._layout.can_miss, self.slots))
        stores = self._host.layer_stores
        unlocked = [op for op in ops if not stores[op].is_locked.any()]
        usual = unlocked if 2 * len(unlocked) > len(ops) else [op for op in ops if op not in unlocked]
        op = max(usual, key=lambda op: stores[op].is_in_ram.sum())  # It should take the way that most uploads do.
        store = stores[op]
        expert_bytes = op.experts.expert_bytes
        # Every other expert is skipped, since neighbours would become one copy. Those that need no read come first.
        experts = np.argsort(~store.is_in_ram, kind="stable")[::2].tolist()
        experts = experts[: min(TIMED_UPLOADS, staging.size // expert_bytes)]
        seconds = []
        for _ in range(TIMED_ROUNDS):
            start = time.perf_counter()
            for index, expert in enumerate(experts):
                store.upload(expert, staging.address + index * expert_bytes, TransferGroup.STAGED)
            _require(store.stagers.finish(TransferGroup.STAGED))
            seconds.append(time.perf_counter() - start)
        return min(seconds) / len(experts)

    def _ignores_ram_cache(self, op: Moe) -> bool:
        """The runs of the self-test must have the same experts on the GPU, although each leaves others in RAM."""
        return self._host.layer_stores[op].is_streamed and not self._host.usage_counts[op].is_learning

    def _add_slots(self, op: Moe, table_start: int, arenas: Sequence[Buffer]) -> None:
        experts = self._layout.initial_experts[op]
        expert_bytes = op.experts.expert_bytes
        num_permanent = self._layout.num_permanent_slots(op)
        numbers = list(range(num_permanent))
        permanent = None
        if self._layout.is_unified and experts:
            # The host's store has all experts in order, so an expert's slot has its number.
            permanent = self._host.locked_experts[op]
            numbers = list(experts)
            num_permanent = op.experts.count
        elif num_permanent:
            permanent = self._driver.allocate(num_permanent * expert_bytes)
        addresses = [permanent.address + number * expert_bytes for number in numbers] if permanent else []

        arena = None
        if borrowed := self._layout.borrowed.get(op):
            arena = arenas[borrowed.arena]
            if not 0 <= min(borrowed.places) <= max(borrowed.places) < arena.size // expert_bytes:
                raise ValueError("a borrowed slot lies outside its arena")
            numbers += [num_permanent + place for place in borrowed.places]
            addresses += [arena.address + place * expert_bytes for place in borrowed.places]

        table = self._all_slot_tables[table_start : table_start + op.experts.count]
        self.slot_tables[op] = table
        margin = self._policy.promotion_margin or 0
        is_in_ram = self._host.layer_stores[op].is_in_ram
        self.slots[op] = ExpertSlots(self._host.usage_counts[op], table, experts, numbers, addresses, margin, is_in_ram)
        self._views[op] = SlotView(
            len(experts), permanent, num_permanent, arena, TABLE_ENTRY_BYTES * table_start, self._layout.can_miss(op)
        )

    def _move_over_colder(self, op: Moe, sources: NDArray[np.intp], targets: NDArray[np.intp]) -> None:
        """Copies the experts in the `sources` to those of the `targets` that are empty or have colder ones."""
        slots = self.slots[op]
        heat = slots.holding_scores()
        hottest_first = sources[np.argsort(-heat[sources], kind="stable")].tolist()
        coldest_first = targets[np.argsort(heat[targets], kind="stable")].tolist()
        pairs = zip(hottest_first, coldest_first, strict=False)
        moves = [(source, target) for source, target in pairs if heat[source] > heat[target]]
        for source, target in moves:
            slots.clear(target)
            self._driver.raw_copy(slots.address(target), slots.address(source), op.experts.expert_bytes, waits=False)
        self._driver.synchronize_copies()
        for source, target in moves:
            expert = slots.experts[source]
            slots.clear(source)
            slots.assign(expert, target)

    def _upload(self, op: Moe, experts_by_slot: Mapping[int, int]) -> None:
        store = self._host.layer_stores[op]
        for slot, expert in experts_by_slot.items():
            store.upload(expert, self.slots[op].address(slot), TransferGroup.STAGED)
        _require(store.stagers.finish(TransferGroup.STAGED))
        for slot, expert in experts_by_slot.items():
            self.slots[op].assign(expert, slot)


def _require(outcome: Outcome) -> None:
    if outcome != Outcome.DONE:
        raise TransferError(outcome)
