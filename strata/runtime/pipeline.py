"""Takes windows through the stages, several at a time. One thread drives them all, so they can share the pool."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from strata._native.runtime.executor import Flag
from strata.graph.window import Tokens, Window
from strata.host_memory import Floats
from strata.runtime.stage import NEVER_CANCELLED, Stage, wait_for_any

NOT_STARTED = -1


@dataclass(eq=False)
class _QueuedWindow:
    window: Window
    cancel: Flag
    is_speculative: bool
    stage_index: int = NOT_STARTED  # A window stays on its stage, even when it is done there, until the next is free.


class Pipeline:
    """Windows leave in the order they came. If one fails or is cancelled, all are dropped."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.stages = stages
        self.gives_logits = stages[-1].program.gives_logits  # Otherwise it gives the hidden state of every row.
        self._queue: deque[_QueuedWindow] = deque()

    @property
    def num_reserved_pages(self) -> int:
        """The number of pages, from the first on, that take no room from any stage's experts."""
        return min(stage.num_reserved_pages for stage in self.stages)

    def release_pages(self, pages: Sequence[int]) -> None:
        """Tells the stages that nothing needs what these pages of the KV cache hold."""
        for stage in self.stages:
            stage.release_pages(pages)

    def prefetch(self, tokens: Tokens) -> None:
        """Tells the stages of a token that was just picked or drafted, so that they can start to read what it needs."""
        for stage in self.stages:
            stage.prefetch(tokens)

    def rows_that_fit(self, page_table: Sequence[int], position: int) -> int:
        """Returns the most rows that a sequence's chunk from `position` on can have on every stage."""
        return min(stage.rows_that_fit(page_table, position) for stage in self.stages)

    def push(self, window: Window, cancel: Flag = NEVER_CANCELLED, is_speculative: bool = False) -> None:
        """Queues a window, which starts during a later `pull`.

        A speculative window has one sequence, and can be undone. `resolve_speculation` must be called before it is
        pulled, and before another window is pushed.
        """
        self._queue.append(_QueuedWindow(window, cancel, is_speculative))

    def pull(self) -> Floats:
        """Returns the oldest window's result. The last stage then stays free, so that the MTP head can follow."""
        oldest = self._queue[0]
        last_index = len(self.stages) - 1
        last_stage = self.stages[last_index]
        try:
            self._advance(last_index)
            while oldest.stage_index < last_index or last_stage.running:
                wait_for_any(self.stages)
                self._advance(last_index)
        except BaseException:
            self.clear()
            raise
        self._queue.popleft()
        return last_stage.collect()

    def run(self, window: Window) -> Floats:
        """Takes one window through a pipeline that is empty."""
        self.push(window)
        return self.pull()

    def run_mtp(self, window: Window) -> Floats:
        """Runs a window of the MTP head on the last stage, while the other stages go on with the queue."""
        last_stage = self.stages[-1]
        try:
            last_stage.submit(window)
            while last_stage.running:
                wait_for_any(self.stages)
                self._advance(len(self.stages) - 2)
        except BaseException:
            self.clear()
            raise
        return last_stage.collect()

    def resolve_speculation(self, is_confirmed: bool) -> None:
        """Makes the speculative window an ordinary one, or else drops it and restores the state from before it."""
        queued = self._queue[-1]
        queued.is_speculative = False
        if is_confirmed:
            return
        self._queue.pop()
        for stage in self.stages[: queued.stage_index + 1]:
            if stage.running:
                stage.abandon()
            stage.memory.copy_recurrent_state(queued.window.sequence_ids[0], _backup_sequence_id(stage))

    def clear(self) -> None:
        """Drops all windows. The recurrent state of their sequences is then of no use."""
        self._queue.clear()
        for stage in self.stages:
            if stage.running:
                stage.abandon()

    def _advance(self, max_stage_index: int) -> None:
        """Moves each window on as far as it gets without waiting, and without catching up with an older one."""
        for queued in self._queue:
            while queued.stage_index < max_stage_index and not self._is_running(queued):
                self._submit_to_next_stage(queued)
            max_stage_index = queued.stage_index - 1

    def _is_running(self, queued: _QueuedWindow) -> bool:
        return queued.stage_index != NOT_STARTED and self.stages[queued.stage_index].running is not None

    def _submit_to_next_stage(self, queued: _QueuedWindow) -> None:
        hidden_states = None
        if queued.stage_index != NOT_STARTED:
            hidden_states = self.stages[queued.stage_index].collect()
        queued.stage_index += 1
        stage = self.stages[queued.stage_index]
        if queued.is_speculative:
            stage.memory.copy_recurrent_state(_backup_sequence_id(stage), queued.window.sequence_ids[0])
        stage.submit(queued.window, hidden_states, queued.cancel)


def _backup_sequence_id(stage: Stage) -> int:
    """The plan gives a stage that takes speculative windows room for one more sequence than can run."""
    return stage.limits.sequences - 1
