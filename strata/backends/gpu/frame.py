"""Lowers a program to a GPU's steps. The launches are cut into segments wherever the host has something to do."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from kernels_gpu.drivers.base import Driver, Launch
from kernels_gpu.drivers.segment import Segment
from kernels_gpu.drivers.stopwatch import Stopwatch
from strata._native.backends.gpu.batches import Batches, ClearFlag
from strata._native.backends.gpu.handoff import Await, Submit
from strata._native.experts.misses import JoinMisses, SplitMisses
from strata._native.runtime.executor import CountHits, EndLayer, Step
from strata.backends.frame import Frame, labelled
from strata.backends.gpu import launches
from strata.backends.gpu.context import BRIEF_ROWS, Context
from strata.backends.gpu.items import REPEATED_FLAG, Fetch, HandOff, Item, Items, Pause, Signal
from strata.backends.gpu.lowering import LOWERINGS
from strata.backends.gpu.resident import Resident
from strata.backends.gpu.rings import refill_rings, unroll_rings
from strata.backends.gpu.uploads import Uploads, plan_uploads
from strata.backends.gpu.watchdog import Pacer, batches
from strata.backends.gpu.workspace import Buffers
from strata.backends.ngram_input import NgramInput
from strata.backends.window_record import WindowBuffer
from strata.experts.cache import ExpertCache
from strata.experts.host import HostResources
from strata.experts.pool import PooledExperts
from strata.experts.sharing import for_all_users, users_by_owner
from strata.graph.op import Op
from strata.graph.ops.moe import Moe
from strata.graph.ops.ngram_rows import NgramRows
from strata.graph.ops.receive import Receive
from strata.graph.ops.select_blocks import indexer_block_size
from strata.graph.program import Program
from strata.graph.window import Limits, Pass
from strata.host_memory import Floats

NO_MARK = -1


class GpuFrame(Frame):
    def __init__(
        self,
        program: Program,
        limits: Limits,
        host: HostResources,
        driver: Driver,
        resident: Resident,
        expert_cache: ExpertCache,
        buffers: Buffers,
    ) -> None:
        self._program = program
        self._limits = limits
        self._host = host.for_all_ops(program)
        self._driver = driver
        self._resident = resident
        self._expert_cache = expert_cache
        self._owners_by_last_user = {users[-1]: owner for owner, users in users_by_owner(program.ops).items()}
        self._buffers = buffers
        self._experts = PooledExperts(self._host, limits.rows)
        self.stopwatch: Stopwatch | None = None  # It times all that is lowered while it is set.
        self.capture_graphs = False  # Segments that are lowered while this is set are replayed as graphs.

        mailbox = buffers.mailbox
        self._flags = driver.view(mailbox.flags, np.int32)
        self._flags[:] = 0
        self._inputs = {
            op: driver.view(buffer, np.float32).reshape(limits.rows, -1) for op, buffer in mailbox.inputs.items()
        }
        self._argmax = driver.view(mailbox.argmax, np.float32).reshape(-1, 2)
        self.buffer = WindowBuffer(limits, driver.view(mailbox.window, np.int32), indexer_block_size(program))
        if mailbox.image_rows:
            self.image_rows = driver.view(mailbox.image_rows, np.float32).reshape(limits.rows, -1)
        self.received = next((self._inputs[op] for op in program.all(Receive)), None)
        self.result = driver.view(mailbox.result, np.float32).reshape(-1, program.result.width)
        self.ngrams = {op: NgramInput(op, host.ngram_tables, limits.rows) for op in program.all(NgramRows)}

    def argmax(self, num_outputs: int) -> Floats:
        return self._argmax[:num_outputs]

    def context(self, capacity: int, forward_pass: Pass = Pass.TARGET) -> Context:
        workspace = self._buffers.workspace(capacity)
        prefetches_experts = self._expert_cache.prefetches_experts(capacity, workspace.staging)
        return Context(
            target=self._driver.target,
            is_integrated=self._driver.is_integrated,
            program=self._program,
            limits=self._limits,
            capacity=capacity,
            forward_pass=forward_pass,
            resident=self._resident,
            workspace=workspace,
            mailbox=self._buffers.mailbox,
            slot_views=for_all_users(self._expert_cache.slot_views(capacity, self.skips_hand_offs), self._program.ops),
            host_slot_tables=self._expert_cache.slot_table_buffer,
            prefetches_experts=prefetches_experts and not self.skips_hand_offs,
        )

    def lower(self, capacity: int, forward_pass: Pass = Pass.TARGET) -> list[Step]:
        context = self.context(capacity, forward_pass)
        uploads = plan_uploads(context, self._expert_cache, self._host.layer_stores)
        steps: list[Step] = [first.prefetch for first in islice(uploads.values(), 1) if first.prefetch]
        segment: list[Item] = list(launches.begin_window(context))
        promotions: list[Step] = []  # The host does these while the next segment runs.
        bookkeeping: list[Step] = []  # These count work that is submitted, once the device has got that far.
        pacer = Pacer(context)
        for op in context.ops:
            for item in pacer.pace(lower_op(context, op)):
                match item:
                    case HandOff():
                        submit, wait = self._submit_and_wait(context, segment, op.layer)
                        steps += [submit, *promotions, wait, *bookkeeping]
                        steps += self._misses(context, item, submit, uploads[item.op])
                        segment, bookkeeping = [], []
                        promotions = self._promotions(context, item.op)
                    case Pause():
                        steps += [*self._submit_and_wait(context, segment, op.layer), *bookkeeping]
                        if Signal(REPEATED_FLAG) in segment:
                            steps.append(labelled(ClearFlag(self._flags[REPEATED_FLAG:]), "other", op.layer))
                        segment, bookkeeping = [], []
                    case Fetch():
                        submit = self._submit(context, segment, NO_MARK, op.layer)
                        steps += [submit, *promotions, self._table_lookup(item.op)]
                        segment, promotions = [], []
                    case _:
                        segment.append(item)
            bookkeeping += self._bookkeeping(context, op)
        submit, wait = self._submit_and_wait(context, [*segment, *launches.end_window(context)], None)
        return [*steps, submit, *promotions, wait, *bookkeeping]

    def _submit_and_wait(self, context: Context, segment: Sequence[Item], layer: int | None) -> tuple[Submit, Step]:
        """The host waits only for the segment's signal. The launches after that are hits, which run while it works."""
        ((index, signal),) = ((index, item) for index, item in enumerate(segment) if isinstance(item, Signal))
        submit = self._submit(context, segment, index - 1, layer)
        wait = Await(submit.segment, self._flags[signal.flag :], self._driver.timeout_seconds, self._driver.is_cpu)
        return submit, labelled(wait, "waiting for the GPU", layer)

    def _submit(self, context: Context, segment: Sequence[Item], mark: int, layer: int | None) -> Submit:
        recorded = self._record(context, [item for item in segment if isinstance(item, Launch)], mark)
        return labelled(Submit(recorded), "launching", layer)

    def _record(self, context: Context, launches: Sequence[Launch], mark: int) -> Segment:
        capture = self.capture_graphs and self._driver.can_capture
        if self.stopwatch:  # Where batches are timed, it submits each launch alone.
            return self.stopwatch.segment(launches, mark, capture)
        segments: list[Segment] = []
        awaited_batch = NO_MARK
        for batch in batches(context, launches):
            own_mark = NO_MARK
            if mark in batch:
                awaited_batch = len(segments)
                own_mark = mark - batch.start
            segments.append(self._driver.segment(launches[batch.start : batch.stop], own_mark, capture))
        return segments[0] if len(segments) == 1 else Batches(segments, awaited_batch)

    def _bookkeeping(self, context: Context, op: Op) -> Iterator[Step]:
        if isinstance(op, Moe) and op not in context.offloaded:
            yield labelled(CountHits(op.top_k), "other", op.layer)
        if self._program.ends_layer(op):
            yield labelled(EndLayer(), "other", op.layer)

    def _table_lookup(self, op: Op) -> Step:
        return labelled(self.ngrams[op].step(self._host.backend, self._inputs[op]), "n-gram table", op.layer)

    def _promotions(self, context: Context, op: Moe) -> list[Step]:
        """A promotion overwrites a slot that this window's table still names, so it follows the experts' last use."""
        owner = self._owners_by_last_user.get(op)
        if owner is None or not context.is_decode:
            return []
        return [labelled(step, "staging", op.layer) for step in self._expert_cache.promotions(owner)]

    def _misses(self, context: Context, hand_off: HandOff, hits: Submit, uploads: Uploads) -> Iterator[Step]:
        """Yields the steps that divide a layer's misses between the PCIe link and the pool, and that compute them."""
        op = hand_off.op
        mailbox = self._buffers.mailbox
        chosen, places = (
            self._driver.view(buffer, np.int32)[: self._limits.rows * op.top_k].reshape(-1, op.top_k)
            for buffer in (mailbox.chosen, mailbox.places)
        )
        staged = self._record(context, hand_off.staged, NO_MARK) if hand_off.staged else None
        splitter = self._expert_cache.splitters[context.capacity]
        split = SplitMisses(uploads.staging, splitter, uploads.prefetch, hits.segment, staged, chosen, places)
        yield labelled(split, "staging", op.layer)
        if uploads.next_prefetch:
            yield uploads.next_prefetch
        if not context.prefetches_experts:
            x, weights, out = (
                self._driver.view(buffer, np.float32) for buffer in (mailbox.x, mailbox.weights, mailbox.missed)
            )
            for label, step in self._experts.routed(op, x, chosen, weights, None, out):
                yield labelled(step, label, op.layer)
        yield labelled(JoinMisses(split), "staging", op.layer)


def lower_op(context: Context, op: Op) -> Items:
    """Yields the op's items. A large window pauses in every layer: at its router, or else after its last op."""
    yield from unroll_rings(context, op)
    if not context.fusions[op].is_absorbed:
        yield from LOWERINGS[type(op)].lower(context, op)
    yield from refill_rings(context, op)
    if context.capacity > BRIEF_ROWS and context.program.ends_layer(op) and op.layer not in context.moe_layers:
        yield from launches.signal_host(context)
        yield Pause()
