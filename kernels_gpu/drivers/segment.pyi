import ctypes
import enum
from collections.abc import Sequence

from kernels_gpu.drivers.base import Launch

class Progress(enum.IntEnum):
    RUNNING = ...
    FINISHED = ...
    FAILED = ...

class SyclFailure(enum.IntEnum):
    REFUSED = ...
    NO_STATUS = ...

class Segment:
    count: int
    error: int
    def __init__(self, launches: Sequence[Launch], handles: Sequence[int], kinds: tuple[int, int, int]) -> None: ...
    def launch(self) -> bool: ...
    def progress(self) -> Progress: ...

class CudaSegment(Segment):
    graph: int
    overlaps: bool
    def __init__(
        self,
        launches: Sequence[Launch],
        handles: Sequence[int],
        riders: Sequence[Sequence[int]],
        library: ctypes.CDLL,
        context: int,
        stream: int,
    ) -> None: ...

class SyclSegment(Segment):
    def __init__(
        self, launches: Sequence[Launch], handles: Sequence[int], library: ctypes.CDLL, queue: int, mark: int
    ) -> None: ...
