"""Shares out the RAM: first what has to be there, then the experts in the best way that fits, then the prefix cache."""

from collections.abc import Sequence
from dataclasses import dataclass

from strata.backends.gpu.workspace import unpacked_bytes
from strata.experts.host_store import Storage
from strata.experts.ram_cache import min_cache_entries
from strata.gguf.ngram_table import CACHE_BYTES
from strata.graph.ops.ngram_rows import NgramRows
from strata.graph.window import Limits
from strata.kv.prefix_cache import PrefixCacheBudget
from strata.kv.saved.buffers import BUFFER_BYTES
from strata.options import PlanOptions, StorageKind
from strata.plan.hardware import GIB, MIB
from strata.plan.pools import MemoryPool, Needs, merge_needs, smaller_kv_cache, total
from strata.plan.records import StagePlan

PROCESS_BYTES = 256 * MIB  # for Python and the tokenizer
GPU_RUNTIME_BYTES = 512 * MIB  # for the driver's libraries

# Memory that the system cannot take back leaves this share of the free RAM free, up to a bound.
HEADROOM_SHARE = 0.1
MAX_HEADROOM = 4 * GIB

PREFIX_CACHE = "conversation cache"
DEFAULT_CONVERSATIONS = 16
# By default the prefix cache may have a share of what the plan leaves, which it takes only as it fills.
PREFIX_CACHE_SHARE = 0.5
MAX_PREFIX_CACHE = 16 * GIB
# If that is little, a few checkpoints come out of the headroom or the streamed experts, up to a share of the RAM.
RESERVED_CHECKPOINTS = 4
RESERVED_CHECKPOINTS_SHARE = 1 / 24


@dataclass(frozen=True)
class RamPlanner:
    ram: MemoryPool
    stages: Sequence[StagePlan]
    limits: Limits
    options: PlanOptions

    def choose_storage(self) -> tuple[Storage, Needs]:
        """Returns how the host keeps the experts, and all that the RAM then holds."""
        needs = self._fixed_needs()
        if not any(stage.moes for stage in self.stages):
            self._require(needs, self.ram.limit)
            return Storage("mmap"), needs
        kind = self.options.experts.storage_kind or self._best_storage_kind(total(needs))
        if kind == "resident":
            return self._resident_storage(needs)
        if kind == "stream" and self._host_expert_bytes:
            return self._streamed_storage(needs)
        return self._mapped_storage(needs)

    def size_prefix_cache(self, needs: Needs) -> PrefixCacheBudget:
        """Returns the bounds of the prefix cache, given all else that the RAM holds."""
        size = self._given_prefix_cache_bytes
        if size is None:
            reserved = min(self._reserved_checkpoint_bytes, self.ram.limit - total(needs))
            spare = min(MAX_PREFIX_CACHE, int(PREFIX_CACHE_SHARE * (self._lockable_limit - total(needs))))
            size = max(0, reserved, spare)
        conversations = self.options.prefix_cache.conversation_cache_slots
        return PrefixCacheBudget(size, DEFAULT_CONVERSATIONS if conversations is None else conversations)

    def _fixed_needs(self) -> Needs:
        has_gpu = any(stage.gpu for stage in self.stages)
        needs = {"program": PROCESS_BYTES + GPU_RUNTIME_BYTES if has_gpu else PROCESS_BYTES}
        needs |= merge_needs(map(self._stage_needs, self.stages))
        needs[PREFIX_CACHE] = self._given_prefix_cache_bytes or 0
        if self.options.prefix_cache.saves_conversations:
            needs["saved conversations"] = 2 * BUFFER_BYTES  # for writing and for reading
        tables = {op.table for stage in self.stages for op in stage.program.all(NgramRows)}
        if tables:
            size = sum(table.nbytes for table in tables)
            needs["n-gram table"] = size if self.options.ngram_table_in_ram else min(size, 2 * CACHE_BYTES)
        return needs

    def _stage_needs(self, stage: StagePlan) -> Needs:
        if stage.gpu is None:  # The CPU has one set of buffers, about as large as a GPU's would be without packing.
            return stage.fixed_needs(self.limits) | {"buffers": unpacked_bytes(stage.program, self.limits)}
        buffers = stage.buffers(self.limits)
        if stage.is_unified:
            return stage.fixed_needs(self.limits) | {"buffers": buffers.host + buffers.on_device}
        return {"buffers": buffers.host}

    def _best_storage_kind(self, fixed_bytes: int) -> StorageKind:
        """Locking pays only with a GPU, which can then copy or read the experts without the stagers."""
        if fixed_bytes + self._host_expert_bytes <= self._lockable_limit:
            return "resident" if any(stage.gpu for stage in self.stages) else "mmap"
        if fixed_bytes + self._mapped_expert_bytes <= self.ram.limit:
            return "mmap"
        return "stream"

    def _resident_storage(self, needs: Needs) -> tuple[Storage, Needs]:
        has_room_for_page_cache = total(needs) + 2 * self._host_expert_bytes <= self.ram.free
        needs = needs | {"locked experts": self._host_expert_bytes}
        self._require(needs, self._lockable_limit, advice="--stream-experts")
        return Storage("resident", drops_page_cache=not has_room_for_page_cache), needs

    def _mapped_storage(self, needs: Needs) -> tuple[Storage, Needs]:
        if self._has_budget:
            needs = needs | {"mapped experts": self._mapped_expert_bytes}
            self._require(needs, self.ram.limit, advice="--stream-experts")
            return Storage("mmap"), needs
        self._require(needs, self.ram.limit)
        room = self.ram.limit - total(needs) - self._reserved_checkpoint_bytes
        return Storage("mmap"), needs | {"mapped experts": min(self._mapped_expert_bytes, room)}

    def _streamed_storage(self, needs: Needs) -> tuple[Storage, Needs]:
        moes = [op for stage in self.stages for op in stage.host_moes]
        entry_bytes = max(op.experts.expert_bytes for op in moes)
        room = self._lockable_limit - total(needs) - self._reserved_checkpoint_bytes
        num_entries = min(room // entry_bytes, sum(op.experts.count for op in moes))
        num_entries = max(num_entries, sum(min_cache_entries(stage.host_moes) for stage in self.stages))
        needs = needs | {"streamed experts": num_entries * entry_bytes}
        self._require(needs, self.ram.limit)
        return Storage("stream", num_entries), needs

    def _require(self, needs: Needs, limit: int, advice: str | None = None) -> None:
        if total(needs) <= limit:
            return
        if self.options.ngram_table_in_ram:
            advice = "--ple-io direct"
        advice = advice or smaller_kv_cache(self.limits, needs)
        if self.options.prefix_cache.conversation_cache_mib:
            advice += ", a smaller --conversation-cache-mib"
        raise self.ram.refusal(needs, advice, limit)

    @property
    def _has_budget(self) -> bool:
        return self.ram.limit < self.ram.free

    @property
    def _lockable_limit(self) -> int:
        """The cap on memory that the system cannot take back, as it can the pages of a mapped file."""
        headroom = min(int(HEADROOM_SHARE * self.ram.free), MAX_HEADROOM)
        return min(self.ram.limit, self.ram.free - headroom)

    @property
    def _host_expert_bytes(self) -> int:
        return sum(op.experts.nbytes for stage in self.stages for op in stage.host_moes)

    @property
    def _mapped_expert_bytes(self) -> int:
        """The pages of experts that are in VRAM too give way when the system needs RAM, but not to a budget.

        Those that every long prompt evicts do not count as in VRAM.
        """
        if self._has_budget:
            return self._host_expert_bytes
        in_vram = 0
        for stage in self.stages:
            if not stage.pool.is_ram:
                lost = stage.slots_lost_to_prefill(self.limits)
                for op in stage.host_moes:
                    in_vram += (len(stage.layout.initial_experts[op]) - lost.get(op, 0)) * op.experts.expert_bytes
        return self._host_expert_bytes - in_vram

    @property
    def _given_prefix_cache_bytes(self) -> int | None:
        given = self.options.prefix_cache
        if given.conversation_cache_slots == 0:
            return 0
        return None if given.conversation_cache_mib is None else given.conversation_cache_mib * MIB

    @property
    def _reserved_checkpoint_bytes(self) -> int:
        if self._given_prefix_cache_bytes is not None:
            return 0
        checkpoint_bytes = sum(stage.sequence_bytes(self.limits) for stage in self.stages)
        return min(RESERVED_CHECKPOINTS * checkpoint_bytes, int(RESERVED_CHECKPOINTS_SHARE * self.ram.limit))
