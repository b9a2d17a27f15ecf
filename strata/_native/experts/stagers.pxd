from libc.stdint cimport int64_t, uint8_t, uint32_t

from cpu_experts.threads cimport pthread_cond_t, pthread_mutex_t
from kernels_gpu.drivers.copy_queue cimport CopyQueue
from strata._native.runtime.executor cimport Outcome

# Transfers are waited for in groups. A group's number is also that of its event in the copy queue.
cpdef enum TransferGroup:
    STAGED  # misses that the GPU computes in this layer
    PROMOTED  # experts on their way into the cache
    LOADED  # experts on their way from the file into the RAM cache
    PREFETCHED  # missing experts of the next layer, in prefill. Every other layer takes the number after this one.
    READ_AHEAD = 5  # an expert on its way into the RAM cache before any window needs it

cdef enum:
    NUM_GROUPS = 6


cdef struct Transfer:
    const uint8_t* source  # or NULL to read from the file
    int descriptor
    bint is_direct  # The file was opened with O_DIRECT.
    int64_t offset  # in the file
    size_t size
    size_t target
    bint to_device
    int group


cdef struct Stager:  # what one thread has to itself
    int event  # of the copy queue
    uint8_t* bounce  # page-locked, for uploads
    size_t bounce_bytes
    uint8_t* aligned  # for direct reads


cdef class Stagers:
    cdef readonly CopyQueue copy_queue
    cdef public double timeout_seconds
    cdef readonly int read_error  # the errno of the last read that failed
    cdef list threads
    cdef object keep_alive

    cdef pthread_mutex_t mutex  # It guards the queue and `is_closed`.
    cdef pthread_cond_t has_work
    cdef Transfer* queue  # a ring of the transfers that no stager has taken yet
    cdef size_t capacity, num_pushed, num_popped
    cdef bint is_closed

    cdef uint32_t num_pending[NUM_GROUPS]  # transfers that a stager has yet to finish
    cdef uint32_t failures[NUM_GROUPS]  # an Outcome
    cdef bint has_direct_copies[NUM_GROUPS]  # copies from locked memory that the copy queue may not have finished
    cdef Transfer merged  # adjacent copies from locked memory, which are not sent yet

    # Only the host thread calls the following. A failure is reported once, when the whole group has ended.

    # Starts a copy from page-locked memory, which needs no stager.
    cdef void copy_locked(self, size_t target, const uint8_t* source, size_t size, int group) noexcept nogil
    # Hands a transfer to the stagers.
    cdef void enqueue(self, Transfer transfer) noexcept nogil
    # Follows a group's last transfer, before anything waits for the group.
    cdef void commit(self, int group) noexcept nogil
    # Returns whether the stagers still have work in the group.
    cdef bint is_staging(self, int group) noexcept nogil
    cdef bint has_ended(self, int group) noexcept nogil
    # Waits for the group's end, and leaves a failure unreported. Returns False after a timeout.
    cdef bint wait_for_end(self, int group) noexcept nogil
    cdef Outcome wait(self, int group) noexcept nogil
    # Orders later kernels after the group: on the device if only the copy queue has work, and otherwise by waiting.
    cdef Outcome order_kernels_after(self, int group) noexcept nogil

    cdef void send_merged(self) noexcept nogil
    cdef Outcome take_outcome(self, int group) noexcept nogil

    # The stagers call these.
    cdef Outcome fill(self, Stager stager, uint8_t* target, Transfer transfer, size_t start, size_t size) noexcept nogil
    cdef Outcome load_to_ram(self, Stager stager, Transfer transfer) noexcept nogil
    cdef Outcome upload(self, Stager stager, Transfer transfer) noexcept nogil
    cdef int read_directly(
        self, int descriptor, uint8_t* aligned, uint8_t* target, size_t size, long offset
    ) noexcept nogil
    cdef Outcome copy_and_wait(self, size_t target, const uint8_t* source, size_t size, int event) noexcept nogil
