"""The interface that the engine needs of a GPU: memory, copies, and runs of kernel launches."""

import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from ctypes import c_void_p
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from kernels_gpu.catalog import Variant
from kernels_gpu.drivers.arguments import FLOAT32, INT32, POINTER, ArgumentRecord, TypedValue, pack_arguments
from kernels_gpu.drivers.copy_queue import NUM_COPY_EVENTS, CopyQueue
from kernels_gpu.drivers.segment import Progress, Segment

ALIGNMENT = 256  # of every allocation, in bytes
PADDING = 16  # bytes after every allocation, because kernels read whole aligned words
LARGEST_ALLOCATION = 2**32 - 2**20  # Intel GPUs can misread offsets past 4 GiB
STAGING_BYTES = 16 * 2**20

Bytes = NDArray[np.uint8]
Copy = Callable[[Bytes, Bytes], None]  # (target, source)


class DeviceError(Exception):
    """A GPU or its driver has failed. The message names the cause, and the way out where there is one."""


class NoDevice(DeviceError):
    """There is no such GPU or driver on this machine."""


class NoMemory(DeviceError):
    """An allocation has failed, on the device or on the host."""


@dataclass(frozen=True)
class Buffer:
    """A range of memory that kernels can reach: device memory, or pinned memory of the host."""

    address: int
    size: int
    on_host: bool

    def after(self, offset: int) -> Self:
        """Returns the part of this buffer that follows its first `offset` bytes."""
        if not 0 <= offset < self.size:
            raise ValueError(f"offset {offset} is outside a buffer of {self.size} bytes")
        return replace(self, address=self.address + offset, size=self.size - offset)


Argument = Buffer | int | float | None


@dataclass(frozen=True)
class Launch:
    """One call of a kernel, in a number of work-groups."""

    kernel: Variant
    groups: int
    arguments: dict[str, Argument]
    weights: Buffer | None = None  # a hint for prefetching: the groups read these in order, and no kernel writes them
    # It may run together with the previous launch, and with all that this one may. None touches what another writes.
    is_concurrent: bool = False
    # Its groups are few and long. If it started early, they would crowd on the first multiprocessors to have room.
    needs_idle_device: bool = False
    timestamps: Buffer | None = None  # receives its start and its end in nanoseconds, if the driver `has_timestamps`
    work: int = 0  # about the most multiply-adds that it can take. 0 stands for few

    def __post_init__(self) -> None:
        if self.arguments.keys() != self.kernel.parameters.keys():
            raise TypeError(f"{self.kernel.name} differs in {self.arguments.keys() ^ self.kernel.parameters.keys()}")
        if not 0 < self.groups * self.kernel.threads < 2**31:
            raise ValueError(f"{self.kernel.name} cannot run in {self.groups} groups")

    def typed_arguments(self) -> Iterator[TypedValue]:
        """Yields the arguments in the order of the kernel's parameters. None becomes a null pointer."""
        for name, parameter_type in self.kernel.parameters.items():
            value: Any = self.arguments[name]
            if parameter_type is int:
                yield INT32, value
            elif parameter_type is float:
                yield FLOAT32, value
            elif value is None:
                yield POINTER, 0
            elif isinstance(value, Buffer):
                yield POINTER, value.address
            else:
                raise TypeError(f"{name} of {self.kernel.name} must be a buffer, not {value!r}")


def address_of(handle: c_void_p) -> int:
    return handle.value or 0


def uses_copy_engine() -> bool:
    """Returns whether copies get a queue of their own. If not, they take their turn among the kernels."""
    return os.environ.get("STRATA_COPY_ENGINE") != "0"


class Driver(ABC):
    """One device, with an in-order queue for kernels and one for copies.

    Only `copy_queue`, `allocate` and `allocate_pinned` are thread-safe. Two drivers may have the same device. They
    share no queue, event or allocation, and either may be closed first.
    """

    name: str
    target: str  # the format of the kernels that it loads: a key of `catalog.KERNELS`
    runtime: str  # its name and version, for people
    pci_address: str | None = None  # None if the runtime does not tell
    pci_device_id: int | None = None  # likewise
    total_memory: int
    free_memory: int  # when it was opened. Two drivers of one device both count the same bytes
    largest_allocation: int = LARGEST_ALLOCATION
    max_argument_bytes: int  # the hardware's limit for one launch
    overhead: int = 0  # device memory that the runtime had already taken for this process when it was opened
    code_bytes: int = 0  # device memory that it will take later, for kernels and graphs
    is_integrated: bool = False  # it shares the host's memory
    is_cpu: bool = False  # it shares the host's cores too
    needs_window_sync: bool = False  # a window may never start if it is launched behind unfinished work
    can_capture: bool = False  # it can replay a segment as a graph
    has_timestamps: bool = False  # its kernels can fill in `Launch.timestamps`
    copy_queue: CopyQueue
    timeout_seconds: float = 30.0  # seconds that any wait may take

    def __init__(self) -> None:
        self.allocated = 0  # bytes of device memory
        self._allocations: list[Buffer] = []
        self._cleanup = ExitStack()  # releases all that it holds besides those
        self._is_closed = False
        self._allocation_lock = threading.RLock()

    # What a vendor implements

    @abstractmethod
    def segment(self, launches: Sequence[Launch], awaited: int, capture: bool) -> Segment:
        """Prepares launches for submitting, as a graph if `capture`. The host will wait for `launches[awaited]`."""

    @abstractmethod
    def describe_error(self, code: int) -> str:
        """Puts the `error` of a segment or of the copy queue into words."""

    @abstractmethod
    def raw_allocate(self, size: int, on_host: bool) -> int:
        """Returns the address of new memory, aligned to `ALIGNMENT`, or raises `NoMemory` and keeps nothing.

        Several threads may ask for the host's memory at once, but only one at a time for the device's.
        """

    def raw_allocate_alone(self, size: int) -> int:
        """Returns device memory that `raw_free` gives back at once. A driver that packs allocations overrides this."""
        return self.raw_allocate(size, on_host=False)

    @abstractmethod
    def raw_free(self, buffer: Buffer) -> None: ...

    @abstractmethod
    def raw_copy(self, target: int, source: int, size: int, waits: bool = True) -> None:
        """Copies between this driver's allocations, on the copy queue. If it `waits`, it does for earlier copies too.

        The copy is not ordered with kernels, and no event of the copy queue stands for it. So call `synchronize`
        before it, and either wait or call `synchronize_copies` after it.
        """

    @abstractmethod
    def synchronize(self) -> None:
        """Returns when all kernels have ended."""

    @abstractmethod
    def synchronize_copies(self) -> None:
        """Returns when all copies that were started before the call have ended."""

    # Memory

    def allocate(self, size: int, on_host: bool = False) -> Buffer:
        """Allocates device memory, or pinned memory of the host. It stays until `close`."""
        if not 0 < size <= self.largest_allocation:
            raise DeviceError(
                f"{self.name} cannot allocate {size:,} bytes at once; the limit is {self.largest_allocation:,}."
            )
        if on_host:  # Pinning is slow, so threads do it side by side.
            return self._keep(Buffer(self.raw_allocate(size + PADDING, on_host), size, on_host))
        return self._allocate_on_device(size, partial(self.raw_allocate, on_host=False))

    @contextmanager
    def temporary(self, size: int) -> Iterator[Buffer]:
        """Allocates device memory for a while. After an error it stays until `close`, as kernels may still use it."""
        buffer = self._allocate_on_device(size, self.raw_allocate_alone)
        yield buffer
        self.synchronize()
        with self._allocation_lock:
            self._allocations.remove(buffer)
            self.allocated -= size
            self.raw_free(buffer)

    def _allocate_on_device(self, size: int, raw_allocate: Callable[[int], int]) -> Buffer:
        with self._allocation_lock:
            total = self.allocated + size
            if total > self.free_memory:  # Intel's xe driver would not refuse, and may freeze the host
                raise NoMemory(f"{self.name} is out of memory: {total:,} bytes of {self.free_memory:,}.")
            buffer = self._keep(Buffer(raw_allocate(size + PADDING), size, on_host=False))
            self.allocated = total
        return buffer

    def _keep(self, buffer: Buffer) -> Buffer:
        with self._allocation_lock:
            self._allocations.append(buffer)
        return buffer

    def reserve(self, size: int) -> None:
        """Announces allocations of so many bytes in all, which lets a driver pack them."""
        return

    def allocate_pinned(self, size: int, fill: Callable[[Bytes], None]) -> Buffer:
        """Returns a large buffer of pinned memory for the copy queue to read, holding what `fill` writes into it.

        If the system will not pin that much, this raises `NoMemory`, keeps nothing of it, and the driver still works.
        """
        buffer = self.allocate(size, on_host=True)
        fill(self.view(buffer))
        return buffer

    def view(self, buffer: Buffer, dtype: DTypeLike = np.uint8) -> NDArray[Any]:
        """Returns a buffer of pinned memory as an array, which must not be used after `close`."""
        if not buffer.on_host:
            raise DeviceError("The host cannot touch device memory.")
        interface = {"data": (buffer.address, False), "shape": (buffer.size,), "typestr": "|u1", "version": 3}
        return np.asarray(type("Memory", (), {"__array_interface__": interface})).view(dtype)

    # Copies between buffers and arrays

    def transfer(self, pairs: Iterable[tuple[Buffer, Bytes]], *, is_uploading: bool, copy: Copy = np.copyto) -> None:
        """Copies each array to its buffer, or back. `copy` does the host's part of the work.

        All bytes go through a pinned staging buffer, because an array may be a file mapping, which no driver may get.
        """
        for batch in _staging_batches(pairs):
            if is_uploading:
                self._upload_batch(batch, copy)
            else:
                self._download_batch(batch, copy)

    def upload(self, target: Buffer, arrays: Iterable[NDArray[Any]]) -> None:
        """Writes the arrays' bytes to a buffer, end to end."""
        pairs = []
        offset = 0
        for array in arrays:
            if array.size:
                pairs.append((target.after(offset), np.ascontiguousarray(array).reshape(-1).view(np.uint8)))
                offset += array.nbytes
        self.transfer(pairs, is_uploading=True)

    def download(self, source: Buffer, dtype: DTypeLike = np.uint8) -> NDArray[Any]:
        """Returns a copy of a buffer, as it is once all kernels have ended."""
        self.synchronize()
        result = np.empty(source.size, np.uint8)
        self.transfer([(source, result)], is_uploading=False)
        return result.view(dtype)

    def store(self, *arrays: NDArray[Any]) -> Buffer:
        """Returns a new buffer of device memory that holds the arrays' bytes, end to end."""
        buffer = self.allocate(sum(array.nbytes for array in arrays))
        self.upload(buffer, arrays)
        return buffer

    def _upload_batch(self, batch: list["_StagedPart"], copy: Copy) -> None:
        staging = self.view(self._staging)
        for part in batch:
            copy(staging[part.offset : part.offset + len(part.array)], part.array)
            self.raw_copy(part.address, self._staging.address + part.offset, len(part.array), waits=part is batch[-1])

    def _download_batch(self, batch: list["_StagedPart"], copy: Copy) -> None:
        staging = self.view(self._staging)
        for part in batch:
            self.raw_copy(self._staging.address + part.offset, part.address, len(part.array), waits=part is batch[-1])
        for part in batch:
            copy(part.array, staging[part.offset : part.offset + len(part.array)])

    @cached_property
    def _staging(self) -> Buffer:
        return self.allocate(STAGING_BYTES, on_host=True)

    # Launching, waiting and closing

    def argument_record(self, launch: Launch, extra: Iterable[TypedValue] = ()) -> ArgumentRecord:
        """Packs a launch's arguments, followed by any that the driver adds, and checks that the device takes them."""
        record = pack_arguments([*launch.typed_arguments(), *extra])
        if len(record.data) > self.max_argument_bytes:
            raise DeviceError(
                f"The arguments of the kernel {launch.kernel.name} take {len(record.data):,} bytes, and {self.name} "
                f"allows {self.max_argument_bytes:,}. Pass some of them in a buffer."
            )
        return record

    def wait_until(self, is_done: Callable[[], bool], what: str) -> None:
        """Polls `is_done` at growing intervals, and raises an error about `what` if it takes too long."""
        start = time.monotonic()
        while not is_done():
            waited = time.monotonic() - start
            if waited > self.timeout_seconds:
                raise DeviceError(f"{self.name} did not finish {what} in {self.timeout_seconds:.0f} s.")
            time.sleep(min(waited / 16, 0.01))

    def close(self) -> None:
        """Frees all memory. If the device is stuck, freeing would hang too: then this raises, and the memory stays."""
        if self._is_closed:
            return
        self.synchronize()
        self.synchronize_copies()
        for event in range(NUM_COPY_EVENTS):
            self.wait_until(partial(self._has_ended, event), "a copy")
        self._is_closed = True
        with self._cleanup:
            while self._allocations:
                self.raw_free(self._allocations.pop())

    def _has_ended(self, event: int) -> bool:
        return self.copy_queue.poll_event(event) != Progress.RUNNING


class _StagedPart(NamedTuple):
    """A part of an array on its way through the staging buffer."""

    array: Bytes
    offset: int  # in the staging buffer
    address: int  # in the buffer that the array is paired with


def _staging_batches(pairs: Iterable[tuple[Buffer, Bytes]]) -> Iterator[list[_StagedPart]]:
    """Cuts the arrays into batches of parts, each of which fills the staging buffer once."""
    batch: list[_StagedPart] = []
    filled = 0
    for buffer, array in pairs:
        if len(array) > buffer.size:
            raise ValueError(f"the arrays do not fit in {buffer.size} bytes")
        start = 0
        while start < len(array):
            size = min(len(array) - start, STAGING_BYTES - filled)
            batch.append(_StagedPart(array[start : start + size], filled, buffer.address + start))
            start += size
            filled += size
            if filled == STAGING_BYTES:
                yield batch
                batch = []
                filled = 0
    if batch:
        yield batch
