"""Runs a batch: the forward pass, then sampling, then drafting for the next one."""

import time
from collections import deque

import numpy as np

from kernels_gpu.window import PAGE_SIZE
from strata._native.runtime.executor import Flag
from strata.decode.speculation.drafter import Draftable, Drafter, span_of_two_windows
from strata.host_memory import Floats
from strata.runtime.pipeline import Pipeline
from strata.runtime.runs import build_window
from strata.runtime.stage import NEVER_CANCELLED
from strata.scheduler.batch import Batch, BatchOutput, RequestFailure
from strata.scheduler.request import Request

ENCODING_SECONDS = 0.25  # for which the vision tower runs before other requests get their turn


class Runner:
    """`interrupt` can stop a prefill window between two layers. Decode windows are too short to need that."""

    def __init__(self, pipeline: Pipeline, drafter: Drafter, interrupt: Flag) -> None:
        self._pipeline = pipeline
        self.drafter = drafter
        self.interrupt = interrupt
        self._in_flight: deque[Batch] = deque()  # the batches whose windows are in the pipeline

    def run(self, batch: Batch) -> BatchOutput:
        """Runs a batch, and starts its lookahead. Errors are not raised, but returned for the scheduler to assign."""
        if self._in_flight and self._in_flight[0] is not batch:  # Their request has failed since they were started.
            self._drop_in_flight()
        output = BatchOutput()
        try:
            if batch.is_prefill:
                self._prefill(batch, output)
            elif batch.runs:
                self._decode(batch, output)
            elif batch.image_slice:
                batch.image_slice.encoding.advance(ENCODING_SECONDS)
        except BaseException as error:
            output.error = error
        if output.error or output.failures:
            self._drop_in_flight()
        output.in_flight += self._in_flight
        return output

    def prefetch(self, tokens: list[int]) -> None:
        self._pipeline.prefetch(tokens)

    def _prefill(self, batch: Batch, output: BatchOutput) -> None:
        self._sample(batch, self._forward(batch), output)
        for request, run in batch.runs.items():
            if request.generates and not output.failures:
                self.drafter.observe([run])

    def _decode(self, batch: Batch, output: BatchOutput) -> None:
        began = time.perf_counter()
        self._sample(batch, self._forward(batch), output)
        if not batch.is_speculative:  # Part of a speculative window's time lies before this call.
            num_rows = sum(len(run.tokens) for run in batch.runs.values())
            self.drafter.costs.record_window(num_rows, time.perf_counter() - began)
        if self._in_flight:
            self._resolve_speculation(output)
        self._draft(batch, output)

    def _forward(self, batch: Batch) -> Floats:
        """Returns a result for each output row of the batch."""
        if not self._in_flight:
            self._start(batch)
        for later in batch.lookahead:
            self._start(later)
        results = self._pipeline.pull()
        self._in_flight.popleft()
        return results

    def _start(self, batch: Batch) -> None:
        window = build_window(list(batch.runs.values()), batch.wants_logits)
        cancel = self.interrupt if batch.is_prefill else NEVER_CANCELLED
        self._pipeline.push(window, cancel, batch.is_speculative)
        self._in_flight.append(batch)

    def _sample(self, batch: Batch, results: Floats, output: BatchOutput) -> None:
        """Gives each request its results, from which it picks its tokens and accepts or rejects its drafts."""
        start = 0
        for request, run in batch.runs.items():
            num_results = run.num_outputs if self._pipeline.gives_logits else len(run.tokens)
            request_results = results[start : start + num_results]
            start += num_results
            try:
                request.advance(len(run.tokens) - run.num_drafts, request_results, batch.wants_logits)
            except BaseException as error:
                output.failures[request] = RequestFailure(error, has_nan=not np.isfinite(request_results).all())

    def _resolve_speculation(self, output: BatchOutput) -> None:
        """Keeps the speculative window if it is just what the request needs next, and otherwise undoes it."""
        (speculative,) = self._in_flight
        request, run = speculative.only_run()
        goes_on = not (request.done or request.cancelled.is_set() or request in output.failures)
        was_predicted = request.position == run.start and request.tokens[-1] == run.tokens[0]
        has_enough = speculative.wants_logits or not request.wants_logits
        is_confirmed = goes_on and was_predicted and has_enough
        self._pipeline.resolve_speculation(is_confirmed)
        if not is_confirmed:
            self._in_flight.clear()

    def _draft(self, batch: Batch, output: BatchOutput) -> None:
        runs = {request: run for request, run in batch.runs.items() if request not in output.failures}
        budgets: dict[Draftable, int] = {
            request: self._draft_budget(request, batch.may_speculate) for request in runs if not request.done
        }
        self.drafter.draft(list(runs.values()), budgets, batch.may_speculate)
        if self._in_flight:  # The next window has started already, so its drafts replace the new ones.
            request, run = self._in_flight[0].only_run()
            request.drafts = list(run.tokens[1:])
        for request in runs:
            is_needed = batch.may_speculate and not request.done
            request.second_window = self.drafter.predict_second_window(request) if is_needed else []

    def _draft_budget(self, request: Request, two_windows: bool) -> int:
        """Returns how many tokens may be drafted for a request. They must fit the pages that the scheduler gave it."""
        max_drafts = span_of_two_windows(self.drafter.max_drafts) if two_windows else self.drafter.max_drafts
        num_free_positions = len(request.sequence.pages) * PAGE_SIZE - len(request.tokens)
        return max(0, min(max_drafts, request.max_useful_drafts, num_free_positions))

    def _drop_in_flight(self) -> None:
        self._in_flight.clear()
        self._pipeline.clear()
