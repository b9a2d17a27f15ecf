"""The drivers' hot paths. Entry points come from the libraries at run time, so building needs no GPU toolkit."""

from libc.stdint cimport int32_t, uint64_t
from libc.string cimport memcpy

import ctypes


cdef class Segment:
    """Its own native side calls the Python methods. A driver overrides the first, and a test's wrapper the second."""

    def __init__(self, launches, handles, kinds):
        """`handles` are the driver's for each launch's kernel, and `kinds` its numbers for int, float and pointer."""
        self.count = len(launches)
        self.memory = bytearray(max(self.count, 1) * sizeof(Entry))
        self.entries = <Entry*><char*>self.memory
        cdef Entry* entry = self.entries
        cdef uint64_t[::1] values
        cdef int i
        for launch, handle in zip(launches, handles, strict=True):
            values = launch.packed()
            if len(values) > MAX_ARGUMENTS:
                raise ValueError(f"{launch.kernel.name} has more than {MAX_ARGUMENTS} arguments")
            entry.kernel, entry.count = <void*><size_t>handle, len(values)
            entry.groups, entry.threads = launch.groups, launch.kernel.threads
            memcpy(entry.values, &values[0], sizeof(uint64_t) * entry.count)
            for i, kind in enumerate(launch.kernel.parameters.values()):
                entry.kinds[i] = kinds[0 if kind is int else 1 if kind is float else 2]
            entry += 1

    def launch(self):
        """Submits from Python. Returns whether the driver took it."""
        return self.submit()

    def progress(self):
        return Progress(self.poll())

    cdef bint submit(self) noexcept nogil:
        with gil:
            return self.launch()

    cdef Progress poll(self) noexcept nogil:
        with gil:
            return self.progress()

    cdef Progress poll_end(self) noexcept nogil:
        return self.poll()


cdef size_t entry_point(library, name) except 0:
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value


cdef struct CudaAttribute:  # CUlaunchAttribute
    uint64_t key
    uint64_t value[8]


cdef struct CudaConfig:  # CUlaunchConfig
    unsigned groups_x, groups_y, groups_z, threads_x, threads_y, threads_z, shared_bytes
    void* stream
    CudaAttribute* attributes
    unsigned attribute_count


ctypedef int (*CudaCall)(void* handle) noexcept nogil
ctypedef int (*CudaGraphLaunch)(void* graph, void* stream) noexcept nogil
ctypedef int (*CudaLaunch)(const CudaConfig* config, void* kernel, void** arguments, void** extra) noexcept nogil

cdef int CUDA_ERROR_NOT_READY = 600, CUDA_PROGRAMMATIC_SERIALIZATION = 6


cdef class CudaSegment(Segment):
    cdef CudaCall set_context, query_stream
    cdef CudaLaunch launch_kernel
    cdef CudaGraphLaunch launch_graph
    cdef size_t context, stream
    cdef public size_t graph  # once it is set, it replaces the launches
    cdef public bint overlaps  # each launch may start before the last has ended, and waits for it by itself

    def __init__(self, launches, handles, riders, library, size_t context, size_t stream):
        """`riders` are further arguments of each launch."""
        Segment.__init__(self, launches, handles, (0, 0, 0))
        cdef Entry* entry = self.entries
        for launch, own in zip(launches, riders, strict=True):
            if entry.count + len(own) > MAX_ARGUMENTS:
                raise ValueError(f"{launch.kernel.name} has more than {MAX_ARGUMENTS} arguments")
            for value in own:
                entry.values[entry.count] = value
                entry.count += 1
            entry += 1
        self.context, self.stream, self.is_coherent = context, stream, True
        self.set_context = <CudaCall>entry_point(library, "cuCtxSetCurrent")
        self.query_stream = <CudaCall>entry_point(library, "cuStreamQuery")
        self.launch_kernel = <CudaLaunch>entry_point(library, "cuLaunchKernelEx")
        self.launch_graph = <CudaGraphLaunch>entry_point(library, "cuGraphLaunch")

    cdef bint submit(self) noexcept nogil:
        cdef void* arguments[MAX_ARGUMENTS]
        cdef Entry* entry = self.entries
        cdef CudaAttribute early
        cdef CudaConfig config = CudaConfig(0, 1, 1, 0, 1, 1, 0, <void*>self.stream, &early, 0)
        self.error = self.set_context(<void*>self.context)  # it belongs to the thread
        if self.graph and not self.error:
            self.error = self.launch_graph(<void*>self.graph, <void*>self.stream)
            return not self.error
        early.key, early.value[0] = CUDA_PROGRAMMATIC_SERIALIZATION, 1
        while entry < self.entries + self.count and not self.error:
            for i in range(entry.count):
                arguments[i] = &entry.values[i]
            config.groups_x, config.threads_x = entry.groups, entry.threads
            self.error = self.launch_kernel(&config, entry.kernel, arguments, NULL)
            config.attribute_count = self.overlaps
            entry += 1
        return not self.error

    cdef Progress poll(self) noexcept nogil:
        """Asks about the whole queue, which is enough: the host sees the marked launch's flag by itself."""
        self.error = self.set_context(<void*>self.context) or self.query_stream(<void*>self.stream)
        return RUNNING if self.error == CUDA_ERROR_NOT_READY else FAILED if self.error else FINISHED


ctypedef void* (*SyclSubmit)(
    void* kernel, void* queue, void** arguments, const int32_t* kinds, size_t count, const size_t* global_range,
    const size_t* local_range, size_t dimensions, void* events, size_t event_count,
) noexcept nogil
ctypedef int (*SyclStatus)(void* event) noexcept nogil
ctypedef void (*SyclDelete)(void* event) noexcept nogil

cdef enum:  # from dpctl_sycl_enum_types.h
    DPCTL_INT32_T = 4
    DPCTL_FLOAT32_T = 8
    DPCTL_VOID_PTR = 10
    DPCTL_UNKNOWN_STATUS = 0
    DPCTL_COMPLETE = 3

cpdef enum SyclFailure:  # dpctl has no error codes
    REFUSED = 1
    NO_STATUS = 2


cdef class SyclSegment(Segment):
    cdef SyclSubmit submit_kernel
    cdef SyclStatus status
    cdef SyclDelete delete_event
    cdef size_t queue
    cdef int mark
    cdef void* marked  # the event of that launch
    cdef void* last  # and that of the last one, if it is another

    def __init__(self, launches, handles, library, size_t queue, int mark):
        Segment.__init__(self, launches, handles, (DPCTL_INT32_T, DPCTL_FLOAT32_T, DPCTL_VOID_PTR))
        self.queue, self.mark = queue, range(len(launches))[mark]
        self.submit_kernel = <SyclSubmit>entry_point(library, "DPCTLQueue_SubmitNDRange")
        self.status = <SyclStatus>entry_point(library, "DPCTLEvent_GetCommandExecutionStatus")
        self.delete_event = <SyclDelete>entry_point(library, "DPCTLEvent_Delete")

    def __dealloc__(self):
        if self.marked:
            self.delete_event(self.marked)
        if self.last:
            self.delete_event(self.last)

    cdef bint submit(self) noexcept nogil:
        cdef void* arguments[MAX_ARGUMENTS]
        cdef size_t everyone[3]
        cdef size_t each_group[3]
        cdef Entry* entry
        cdef void* event
        everyone[1] = everyone[2] = each_group[1] = each_group[2] = 1
        for index in range(self.count):
            entry = &self.entries[index]
            for i in range(entry.count):  # a pointer goes by value, a number by address
                arguments[i] = <void*>entry.values[i] if entry.kinds[i] == DPCTL_VOID_PTR else <void*>&entry.values[i]
            everyone[0], each_group[0] = entry.groups * entry.threads, entry.threads
            event = self.submit_kernel(
                entry.kernel, <void*>self.queue, arguments, entry.kinds, entry.count, everyone, each_group, 1, NULL, 0
            )
            if not event:
                self.error = REFUSED
                return False
            if index == self.count - 1:
                self.status(event)  # Level Zero and OpenCL both hold launches back in a batch until someone asks
            if index == self.mark:
                event, self.marked = self.marked, event
            elif index == self.count - 1:
                event, self.last = self.last, event
            if event:
                self.delete_event(event)
        return True

    cdef Progress poll(self) noexcept nogil:
        return self.progress_of(self.marked)

    cdef Progress poll_end(self) noexcept nogil:
        return self.progress_of(self.last if self.last else self.marked)

    cdef Progress progress_of(self, void* event) noexcept nogil:
        cdef int status = self.status(event)
        if status == DPCTL_UNKNOWN_STATUS:
            self.error = NO_STATUS
            return FAILED
        return FINISHED if status == DPCTL_COMPLETE else RUNNING
