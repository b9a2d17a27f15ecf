"""The CUDA calls that run for every token, without the GIL. Each sets the thread's current context first."""

from libc.stdint cimport uint8_t, uint64_t

from kernels_gpu.drivers.copy_queue cimport MAX_COPY_EVENTS, CopyQueue
from kernels_gpu.drivers.segment cimport FAILED, FINISHED, RUNNING, NativeSegment, PreparedLaunch, Progress, entry_point


cdef extern from * nogil:
    enum:
        RELAXED "__ATOMIC_RELAXED"
    void atomic_store "__atomic_store_n"(int* word, int value, int order)

cdef enum:  # from cuda.h
    SUCCESS = 0
    ERROR_NOT_READY = 600
    PROGRAMMATIC_STREAM_SERIALIZATION = 6


cdef struct LaunchAttribute:  # CUlaunchAttribute
    uint64_t key
    uint64_t value[8]


cdef struct LaunchConfig:  # CUlaunchConfig
    unsigned grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes
    size_t stream
    LaunchAttribute* attributes
    unsigned num_attributes


ctypedef int (*HandleCall)(size_t handle) noexcept nogil
ctypedef int (*LaunchKernel)(const LaunchConfig* config, void* kernel, void** arguments, void** extra) noexcept nogil
ctypedef int (*LaunchGraph)(size_t graph, size_t stream) noexcept nogil
ctypedef int (*CopyToDevice)(size_t target, size_t source, size_t size, size_t stream) noexcept nogil
ctypedef int (*RecordEvent)(size_t event, size_t stream) noexcept nogil
ctypedef int (*WaitForEvent)(size_t stream, size_t event, unsigned flags) noexcept nogil


cdef class CudaSegment(NativeSegment):
    cdef HandleCall set_context, query_stream
    cdef LaunchKernel launch_kernel
    cdef LaunchGraph launch_graph
    cdef size_t context, stream
    cdef public size_t graph  # once it is set, it replaces the launches
    cdef public bint overlaps  # a launch may start before the previous one has ended, and waits for it by itself
    cdef const uint8_t[::1] needs_idle_device  # for each launch

    def __init__(self, launches, kernels, records, library, size_t context, size_t stream):
        NativeSegment.__init__(self, launches, kernels, records)
        self.is_coherent = True
        self.needs_idle_device = bytes([launch.needs_idle_device for launch in launches])
        self.context = context
        self.stream = stream
        self.set_context = <HandleCall>entry_point(library, "cuCtxSetCurrent")
        self.query_stream = <HandleCall>entry_point(library, "cuStreamQuery")
        self.launch_kernel = <LaunchKernel>entry_point(library, "cuLaunchKernelEx")
        self.launch_graph = <LaunchGraph>entry_point(library, "cuGraphLaunch")

    cdef bint submit(self) noexcept nogil:
        cdef int code = self.set_context(self.context)
        if code == SUCCESS:
            code = self.launch_graph(self.graph, self.stream) if self.graph else self.launch_kernels()
        self.error = code
        return code == SUCCESS

    cdef int launch_kernels(self) noexcept nogil:
        """Returns the code of the first launch that fails."""
        cdef LaunchAttribute start_early
        start_early.key = PROGRAMMATIC_STREAM_SERIALIZATION
        start_early.value[0] = 1
        cdef LaunchConfig config = LaunchConfig(
            grid_x=0, grid_y=1, grid_z=1, block_x=0, block_y=1, block_z=1, shared_bytes=0,
            stream=self.stream, attributes=&start_early, num_attributes=0,
        )
        cdef PreparedLaunch* launch
        cdef size_t index
        cdef int code
        for index in range(self.num_launches):
            launch = &self.launches[index]
            config.grid_x = launch.num_groups
            config.block_x = launch.group_size
            config.num_attributes = 1 if self.overlaps and index > 0 and not self.needs_idle_device[index] else 0
            code = self.launch_kernel(&config, launch.kernel, launch.arguments, NULL)
            if code != SUCCESS:
                return code
        return SUCCESS

    cdef Progress poll(self) noexcept nogil:
        """Asks about the whole stream, which is enough: the host sees the awaited launch's flag by itself."""
        self.error = self.set_context(self.context) or self.query_stream(self.stream)
        if self.error == ERROR_NOT_READY:
            return RUNNING
        return FINISHED if self.error == SUCCESS else FAILED


cdef class CudaCopyQueue(CopyQueue):
    cdef HandleCall set_context, query_event
    cdef CopyToDevice copy
    cdef RecordEvent record_on_stream
    cdef WaitForEvent wait_for_event
    cdef size_t context, copy_stream, kernel_stream
    cdef size_t events[MAX_COPY_EVENTS]

    def __init__(self, library, size_t context, size_t copy_stream, size_t kernel_stream, events):
        self.context = context
        self.copy_stream = copy_stream
        self.kernel_stream = kernel_stream
        cdef int event
        for event in range(MAX_COPY_EVENTS):
            self.events[event] = events[event]
        self.set_context = <HandleCall>entry_point(library, "cuCtxSetCurrent")
        self.query_event = <HandleCall>entry_point(library, "cuEventQuery")
        self.copy = <CopyToDevice>entry_point(library, "cuMemcpyHtoDAsync_v2")
        self.record_on_stream = <RecordEvent>entry_point(library, "cuEventRecord")
        self.wait_for_event = <WaitForEvent>entry_point(library, "cuStreamWaitEvent")

    cdef bint succeeded(self, int code) noexcept nogil:
        if code != SUCCESS:
            atomic_store(&self.error, code, RELAXED)  # several threads may fail at once
        return code == SUCCESS

    cdef bint send(self, size_t target, size_t source, size_t size, int event) noexcept nogil:
        cdef int code = self.set_context(self.context) or self.copy(target, source, size, self.copy_stream)
        return self.succeeded(code)

    cdef bint record(self, int event) noexcept nogil:
        cdef int code = self.set_context(self.context) or self.record_on_stream(self.events[event], self.copy_stream)
        return self.succeeded(code)

    cdef Progress poll(self, int event) noexcept nogil:
        cdef int code = self.set_context(self.context) or self.query_event(self.events[event])
        if code == ERROR_NOT_READY:
            return RUNNING
        return FINISHED if self.succeeded(code) else FAILED

    cdef bint hold(self, int event) noexcept nogil:
        cdef int code = self.set_context(self.context) or self.wait_for_event(self.kernel_stream, self.events[event], 0)
        return self.succeeded(code)
