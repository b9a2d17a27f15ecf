"""Runs one slice of a vision tower's work on a GPU, in borrowed memory.

The image's arrays are uploaded when the slice begins, and what has changed is downloaded when it ends. A step is a
layer, or as much of one as the GPU's watchdog allows. While it runs, the host uploads what the next one needs.
"""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from kernels_gpu.drivers.base import Buffer, Launch
from strata._native.backends.cpu import copying
from strata._native.backends.cpu.backend import Backend
from strata._native.backends.gpu.handoff import Await, Submit
from strata._native.runtime.executor import Counters, Executor, Outcome, run_until_one_ends
from strata.backends.gpu.context import Context
from strata.backends.gpu.items import REPEATED_FLAG, Item
from strata.backends.gpu.launches import signal_host
from strata.backends.gpu.lowering import LOWERINGS
from strata.backends.gpu.scratch import WORD
from strata.backends.gpu.watchdog import max_work_of
from strata.graph.patches import ImageArray
from strata.graph.window import Limits, Pass
from strata.kv.snapshots import Bytes
from strata.runtime.gpu_stage import GpuStage
from strata.runtime.stage import NEVER_CANCELLED
from strata.runtime.vision.gpu_memory import MAX_CHUNKS_PER_STEP, LayerWeights, Region, TowerMemory, sweep_workspace
from strata.runtime.vision.progress import Chunk, Cursor, ImageProgress
from strata.runtime.vision.records import RECORD_WORDS, window_record

WHEN = "while it was encoding an image"


@dataclass
class _Step:
    chunks: list[Chunk] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)

    @property
    def following(self) -> Cursor:
        return self.chunks[-1].following


class GpuSlice:
    def __init__(
        self, stage: GpuStage, backend: Backend, image: ImageProgress, memory: TowerMemory, limits: Limits
    ) -> None:
        self._stage = stage
        self._driver = stage.driver
        self._backend = backend
        self._image = image
        self._memory = memory
        self._limits = limits
        self._flag = self._driver.view(stage.mailbox.flags, np.int32)[REPEATED_FLAG:]
        self._weights: dict[int, LayerWeights] = {}  # by layer
        self._num_prepared = 0
        self._changed: dict[ImageArray, range] = {}  # the bytes that are newer on the device

    def run(self, seconds: float, on_step: Callable[[], None]) -> None:
        image = self._image
        self._backend.begin_window(self._limits.rows)  # The pool does the host's part of the copies.
        self._flag[0] = 0  # An abandoned window may have left its serial number.
        self._upload_image()
        deadline = time.perf_counter() + seconds
        step: _Step | None = self._prepare(image.cursor)
        while step:
            executor = self._submit(step)
            cursor = step.following
            goes_on = cursor.layer < len(image.layers) and time.perf_counter() < deadline
            next_step = self._prepare(cursor) if goes_on else None
            self._wait(executor)
            self._note_changes(step)
            on_step()
            step = next_step if time.perf_counter() < deadline else None
        self._download_changes(cursor)
        image.move_to(cursor)

    def _upload_image(self) -> None:
        cursor = self._image.cursor
        arrays = [ImageArray.HIDDEN]
        for sweep in self._image.layers[cursor.layer]:
            if ImageArray.PIXELS in sweep.sources.values():
                arrays.append(ImageArray.PIXELS)
            elif sweep.target == ImageArray.CACHE and not cursor.begins_layer:
                arrays.append(ImageArray.CACHE)
        self._transfer([(self._memory.array(array), self._image.arrays[array]) for array in arrays], is_uploading=True)

    def _note_changes(self, step: _Step) -> None:
        for chunk in step.chunks:
            written = self._image.bytes_of(chunk.sweep.target, chunk)
            known = self._changed.get(chunk.sweep.target, written)
            self._changed[chunk.sweep.target] = range(min(known.start, written.start), max(known.stop, written.stop))
        if step.following.begins_layer:
            self._changed.pop(ImageArray.CACHE, None)

    def _download_changes(self, cursor: Cursor) -> None:
        if cursor.layer == len(self._image.layers):
            self._changed.pop(ImageArray.HIDDEN, None)
        pairs = [
            (self._memory.array(array).after(span.start), self._image.arrays[array][span.start : span.stop])
            for array, span in self._changed.items()
        ]
        self._driver.synchronize()
        self._transfer(pairs, is_uploading=False)

    def _prepare(self, cursor: Cursor) -> _Step:
        """Lowers the step that begins there, and uploads what it needs. The step before it may be running."""
        weights = self._weights_of(cursor.layer)
        records = Region(self._memory.records[self._num_prepared % 2])
        self._num_prepared += 1
        step = _Step()
        while len(step.chunks) < MAX_CHUNKS_PER_STEP:
            chunk = self._image.chunk_at(cursor, self._limits.rows)
            context = self._context(chunk, weights, records)
            ops = [op for op in context.ops if not op.comes_from_host]
            launches = _launches(item for op in ops for item in LOWERINGS[type(op)].lower(context, op))
            work = sum(launch.work for launch in step.launches + launches)
            if step.chunks and work > max_work_of(self._driver.is_integrated):
                break
            step.chunks.append(chunk)
            step.launches += launches
            cursor = chunk.following
            if cursor.begins_layer:
                break
        step.launches += _launches(signal_host(context, is_repeated=True))
        self._transfer(weights.uploads, is_uploading=True)
        weights.uploads.clear()
        return step

    def _weights_of(self, layer: int) -> LayerWeights:
        if layer not in self._weights:
            room, cache = self._memory.weights[layer % 2], self._memory.array(ImageArray.CACHE)
            self._weights = {layer: LayerWeights(self._stage, self._image.layers[layer], room, cache)}
        return self._weights[layer]

    def _context(self, chunk: Chunk, weights: LayerWeights, records: Region) -> Context:
        """The chunk reads and writes its rows of the image's arrays in place."""
        sweep = chunk.sweep
        workspace = sweep_workspace(Region(self._memory.workspace).take, sweep.program, self._limits)
        for value, array in {**sweep.sources, sweep.program.result: sweep.target}.items():
            workspace.values[value] = self._memory.array(array).after(self._image.bytes_of(array, chunk).start)

        # The record is followed by a zero, in which the launch that signals to the host counts its work-groups.
        record = np.append(window_record(chunk.rows), np.int32(0))
        workspace.window = records.take(record.nbytes)
        workspace.arrivals = workspace.window.after(WORD * RECORD_WORDS)
        weights.uploads.append((workspace.window, record.view(np.uint8)))
        return Context(
            target=self._driver.target,
            is_integrated=self._driver.is_integrated,
            program=sweep.program,
            limits=self._limits,
            capacity=self._limits.rows,
            forward_pass=Pass.TARGET,
            resident=weights,
            workspace=workspace,
            mailbox=self._stage.mailbox,
            slot_views={},
            host_slot_tables=self._stage.expert_cache.slot_table_buffer,
            prefetches_experts=False,
        )

    def _submit(self, step: _Step) -> Executor:
        segment = self._driver.segment(step.launches, len(step.launches) - 1, capture=False)
        wait = Await(segment, self._flag, self._driver.timeout_seconds, self._driver.is_cpu)
        executor = Executor([Submit(segment), wait], window_record(range(0)), np.zeros(1, np.int32), Counters())
        if self._stage.launch_mode.drain_queues:
            self._driver.synchronize()
        executor.start(NEVER_CANCELLED)
        return executor

    def _wait(self, executor: Executor) -> None:
        if executor.state[0] == Outcome.PENDING:
            run_until_one_ends([executor])
        self._flag[0] = 0
        outcome, step = executor.state
        if outcome != Outcome.DONE:
            stage = self._stage
            raise stage.error_type(outcome, step)(f"{stage.name} failed {WHEN}: {stage.explain(outcome, step)}.")

    def _transfer(self, pairs: list[tuple[Buffer, Bytes]], *, is_uploading: bool) -> None:
        self._driver.transfer(pairs, is_uploading=is_uploading, copy=partial(copying.copy, self._backend))


def _launches(items: Iterable[Item]) -> list[Launch]:
    return [item for item in items if isinstance(item, Launch)]
