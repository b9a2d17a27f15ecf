"""Segments that note when each of their launches has run."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from kernels_gpu.drivers.base import Buffer, DeviceError, Driver, Launch
from kernels_gpu.drivers.segment import Progress, Segment

STAMP_BYTES = 16  # of a launch: its start and its end, in nanoseconds


@dataclass(frozen=True)
class Span:
    launch: Launch
    start: int  # nanoseconds, from any origin
    end: int


class OneByOne(Segment):
    """For a device whose kernels read no clock. The host waits for each, so its span includes the way there."""

    def __init__(self, driver: Driver, launches: Sequence[Launch]) -> None:
        super().__init__([], [], (0, 0, 0))
        self._driver, self._parts = driver, [driver.segment([launch], 0, False) for launch in launches]
        self.stamps = np.zeros((len(launches), 2), np.int64)

    def launch(self) -> bool:
        for part, stamps in zip(self._parts, self.stamps, strict=True):
            stamps[0] = time.perf_counter_ns()
            if not part.launch():
                return False
            try:
                self._driver.drain()
            except DeviceError:
                return False
            stamps[1] = time.perf_counter_ns()
        return True

    def progress(self) -> Progress:
        return Progress.FINISHED


class Stopwatch:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._watched: dict[Segment, tuple[Sequence[Launch], Buffer | OneByOne]] = {}

    def segment(self, launches: Sequence[Launch], mark: int, capture: bool) -> Segment:
        """As the driver's."""
        if not self._driver.has_clock:
            serial = OneByOne(self._driver, launches)
            self._watched[serial] = launches, serial
            return serial
        stamps = self._driver.store(np.zeros(STAMP_BYTES * len(launches), np.uint8))
        timed = [replace(launch, clock=stamps.after(STAMP_BYTES * index)) for index, launch in enumerate(launches)]
        segment = self._driver.segment(timed, mark, capture)
        self._watched[segment] = launches, stamps
        return segment

    def spans(self, segment: Segment) -> list[Span]:
        """Of its last run. They are at 0 if there was none."""
        launches, source = self._watched[segment]
        stamps = source.stamps if isinstance(source, OneByOne) else self._driver.download(source, np.int64)
        return [Span(launch, *ends) for launch, ends in zip(launches, stamps.reshape(-1, 2).tolist(), strict=True)]
