from libc.stdint cimport int32_t

from strata._native.experts.cache cimport ExpertSlots
from strata._native.experts.host_store cimport LayerStore
from strata._native.runtime.executor cimport Step


cdef class Staging:
    cdef ExpertSlots slots
    cdef LayerStore layer_store
    cdef size_t address
    cdef int capacity
    cdef bint fills_backwards
    cdef int count  # of the experts that the running window has put there
    cdef int32_t* place_of  # for each expert: its place in the buffer, or -1
    cdef object keep_alive

    cdef void clear(self) noexcept nogil
    # Gives the expert the next place, which must exist, and starts its upload.
    cdef void upload(self, int expert, int group) noexcept nogil
    # Returns how many experts fit beside those of an op that fills the same buffer from its other end.
    cdef int room_beside(self, Staging other) noexcept nogil


cdef class PrefetchExperts(Step):
    cdef Staging staging
    cdef int group
    cdef bint takes_all  # No expert that is missing is left for the pool.

    # SplitMisses calls this when the router has chosen.
    cdef void note_routing(self) noexcept nogil
