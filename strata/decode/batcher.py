"""The host thread. Any other can submit or cancel a job, which then joins or leaves between two windows."""

import contextlib
import os
import threading
from collections.abc import Callable

from strata.decode.jobs import Job
from strata.decode.roster import Roster
from strata.decode.stepper import Stepper
from strata.errors import StrataError


class Batcher:
    def __init__(
        self,
        roster: Roster,
        stepper: Stepper,
        host_cpu: int | None = None,
        after_job: Callable[[], None] = lambda: None,
    ) -> None:
        self.roster, self.stepper, self._after_job = roster, stepper, after_job
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._serve, args=(host_cpu,), name="strata-host", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        with self._changed:
            if self.roster.is_closed:
                raise StrataError("The engine is closed.\nMake a new Engine.")
            job.on_cancel, job.on_token = self.stepper.bell.set, self.stepper.expect
            self.roster.arrived.append(job)
            self._changed.notify_all()

    def wait_until_idle(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self.roster.has_jobs)

    def close(self) -> None:
        """Cancels all jobs, and returns when no window is running."""
        with self._changed:
            self.roster.is_closed = True
            self.stepper.bell.set()
            self._changed.notify_all()
        self._thread.join()

    def _serve(self, host_cpu: int | None) -> None:
        if host_cpu is not None:
            with contextlib.suppress(OSError):  # a sandbox may refuse, which only costs speed
                os.sched_setaffinity(0, {host_cpu})  # this thread alone
        while self._await_work():
            self.roster.admit()
            self.stepper.step()
            if self.roster.dismiss():
                self._after_job()

    def _await_work(self) -> bool:
        with self._changed:
            if not self.roster.has_jobs:
                self._changed.notify_all()
            self._changed.wait_for(lambda: self.roster.has_jobs or self.roster.is_closed)
            return self.roster.has_jobs
