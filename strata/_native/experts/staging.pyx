"""The experts that a window uploads for its own use, and the steps that do so before the router has chosen.

The link would otherwise be idle while the GPU does the dense part of a prefill chunk's layer.
"""

from libc.stdint cimport int32_t

from strata._native.experts.cache cimport ExpertSlots
from strata._native.experts.host_store cimport LayerStore
from strata._native.experts.stagers cimport PREFETCHED
from strata._native.runtime.executor cimport DONE, Context, Outcome, Step, address

import numpy as np

cdef double FIRST_SHARE = 1.0 / 8
cdef double MIN_SHARE = 1.0 / 1024
cdef double SHARE_FACTOR = 1.1  # After each layer, the share of the experts to prefetch grows or shrinks by this.


cdef class Staging:
    """Keeps track of one op's experts in a staging buffer."""

    def __init__(
        self, ExpertSlots slots not None, LayerStore layer_store not None, size_t buffer_address, int capacity,
        bint fills_backwards=False,
    ):
        """The buffer has places for `capacity` of the op's experts."""
        self.slots = slots
        self.layer_store = layer_store
        self.address = buffer_address
        self.capacity = capacity
        self.fills_backwards = fills_backwards
        self.keep_alive = np.full(layer_store.experts.count, -1, np.int32)
        self.place_of = <int32_t*>address(self.keep_alive, np.int32, slots.usage.num_experts)

    cdef void clear(self) noexcept nogil:
        for expert in range(self.slots.usage.num_experts if self.count else 0):
            self.place_of[expert] = -1
        self.count = 0

    cdef void upload(self, int expert, int group) noexcept nogil:
        cdef int place = self.capacity - 1 - self.count if self.fills_backwards else self.count
        self.layer_store.start_upload(expert, self.address + place * self.layer_store.expert_bytes, group)
        self.place_of[expert] = place
        self.count += 1

    cdef int room_beside(self, Staging other) noexcept nogil:
        cdef size_t own_bytes = self.layer_store.expert_bytes
        cdef size_t other_bytes = other.layer_store.expert_bytes
        if self.fills_backwards:
            return max(0, self.capacity - <int>((other.count * other_bytes + own_bytes - 1) // own_bytes))
        return min(self.capacity, <int>((other.capacity - other.count) * other_bytes // own_bytes))


cdef class PrefetchExperts(Step):
    """Starts to upload all of an op's missing experts. Ops take turns with two buffers, by `op_index`."""

    def __init__(self, Staging staging not None, int op_index):
        self.staging = staging
        self.group = PREFETCHED + op_index % 2
        self.takes_all = True

    cdef Outcome run(self, const Context* context) noexcept nogil:
        self.staging.clear()
        for expert in range(self.staging.slots.usage.num_experts):
            if self.staging.slots.table[expert] < 0 and self.staging.count < self.staging.capacity:
                self.staging.upload(expert, self.group)
        self.staging.layer_store.stagers.commit(self.group)
        return DONE

    cdef void note_routing(self) noexcept nogil:
        pass


cdef class PrefetchShare:
    """The share of an op's experts that the link carries in the time that it has before the op's routing."""

    cdef public double value

    def __init__(self):
        self.value = FIRST_SHARE


cdef class PrefetchLikelyExperts(PrefetchExperts):
    """Starts to upload only the most used missing experts. Ops take turns with two buffers, or with one's two ends."""

    cdef Staging previous
    cdef PrefetchShare share

    def __init__(self, Staging staging not None, int op_index, Staging previous, PrefetchShare share not None):
        """If the op before has the same buffer, `previous` has its experts, which the GPU has yet to compute."""
        if previous is not None and previous.fills_backwards == staging.fills_backwards:
            raise ValueError("consecutive ops must fill the staging buffer from opposite ends")
        PrefetchExperts.__init__(self, staging, op_index)
        self.takes_all = False
        self.previous = previous
        self.share = share

    cdef Outcome run(self, const Context* context) noexcept nogil:
        cdef int expert
        cdef int room = self.staging.capacity if self.previous is None else self.staging.room_beside(self.previous)
        self.staging.clear()
        for _ in range(min(room, self.num_wanted())):
            expert = self.likeliest_missing()
            if expert < 0:
                break
            self.staging.upload(expert, self.group)
        self.staging.layer_store.stagers.commit(self.group)
        return DONE

    cdef int num_wanted(self) noexcept nogil:
        return 1 + <int>(self.share.value * self.staging.slots.usage.num_experts)

    cdef int likeliest_missing(self) noexcept nogil:
        cdef const float* scores = self.staging.slots.usage.lasting_score_of
        cdef int likeliest = -1
        for expert in range(self.staging.slots.usage.num_experts):
            if self.staging.slots.table[expert] >= 0 or self.staging.place_of[expert] >= 0:
                continue
            if likeliest < 0 or scores[expert] > scores[likeliest]:
                likeliest = expert
        return likeliest

    cdef void note_routing(self) noexcept nogil:
        """Guesses that are still on their way hold up the uploads that are needed, so there should be fewer."""
        if not self.staging.slots.usage.is_learning:  # The self-test needs the same guesses in each of its runs.
            return
        if not self.staging.layer_store.stagers.has_ended(self.group):
            self.share.value = max(MIN_SHARE, self.share.value / SHARE_FACTOR)
        elif self.staging.count == self.num_wanted():
            self.share.value *= SHARE_FACTOR
