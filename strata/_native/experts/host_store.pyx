"""Gives the pool and the GPU's uploads one MoE op's experts, wherever the host keeps them.

Only the host thread passes an entry of the RAM cache to another expert, and only when nothing reads or writes it:

    The pool    It follows a load at once, and has finished before the host's next step.
    STAGED      The last load protects all experts of its routing. Earlier layers' uploads ended before that routing.
    PROMOTED    A load waits for these, and a read ahead leaves their entries alone.
    PREFETCHED  A window that prefetches from here has no loads and no reads ahead, and ends only after its uploads.
    LOADED      A load waits for its reads. If they time out, no entry changes hands until they have ended.
    READ_AHEAD  There is one at a time. A load waits for it if it needs that expert or that entry.

After a window that has ended early, the stage waits for all uploads. An expert counts as cached only if its read has
succeeded, and until then an upload takes it from the file.
"""

from cpython.ref cimport PyObject
from libc.stdint cimport int32_t, uint8_t

from cpu_experts.experts cimport ExpertLayer
from strata._native.experts.cache cimport routed_expert
from strata._native.experts.ram_cache cimport Entry, LayerCache, RamCache
from strata._native.experts.stagers cimport LOADED, PROMOTED, READ_AHEAD, Stagers, Transfer, TransferGroup
from strata._native.runtime.executor cimport BAD_ROUTING, DONE, TIMED_OUT, Outcome, address

import fcntl
import os

import numpy as np


cdef class LayerStore:
    """Has one op's experts in page-locked RAM, in pageable RAM, in the file's mapping, or behind a RAM cache."""

    def __init__(
        self, ExpertLayer experts not None, matrices, descriptors, Stagers stagers, size_t locked_address,
        RamCache ram_cache, int cache_index=0,
    ):
        """`matrices` are gate, up and down. `descriptors` are their open files, or -1 to read their arrays.

        `locked_address` is that of a page-locked copy in which each expert's matrices lie together, or 0.
        `cache_index` says which of the RAM cache's layers is this op's.
        """
        self.experts = experts
        self.stagers = stagers
        self.locked = <uint8_t*>locked_address
        self.keep_alive = matrices
        if not len(matrices) == len(descriptors) == NUM_MATRICES:
            raise ValueError("an expert has three matrices")
        for index in range(NUM_MATRICES):
            self.sources[index] = matrix_source(matrices[index], descriptors[index])
            self.expert_bytes += self.sources[index].size

        self.is_streamed = ram_cache is not None
        if self.is_streamed:
            if not 0 <= cache_index < ram_cache.num_layers:
                raise ValueError("the RAM cache has no such layer")
            self.ram_cache = ram_cache
            self.cache = ram_cache.layers[cache_index]
            self.cache_index = cache_index
            if stagers is None or self.cache.num_experts != experts.count or self.cache.entry_bytes < self.expert_bytes:
                raise ValueError("the RAM cache cannot hold this layer")

    @property
    def is_in_ram(self):
        """Tells for each expert whether the host has it without a read. A mapping counts as RAM."""
        return self.cache.is_cached if self.is_streamed else np.ones(self.experts.count, bool)

    @property
    def is_locked(self):
        """Tells for each expert whether the copy queue can take it without the stagers."""
        return self.cache.is_locked if self.is_streamed else np.full(self.experts.count, self.locked != NULL)

    def upload(self, int expert, size_t target, TransferGroup group):
        """Starts an upload, which `stagers.finish(group)` waits for."""
        if self.stagers is None or self.stagers.copy_queue is None or not 0 <= expert < self.experts.count:
            raise ValueError(f"cannot upload expert {expert}")
        self.start_upload(expert, target, group)

    def read(self, experts):
        """Reads these experts into the RAM cache, and returns the outcome. No window may be running."""
        chosen = np.array(experts, np.int32)
        if not self.is_streamed or not np.all((chosen >= 0) & (chosen < self.experts.count)):
            raise ValueError("cannot read these experts")
        cdef const int32_t* first = <int32_t*>address(chosen, np.int32, 0)
        cdef int num_chosen = len(chosen)
        cdef Outcome outcome
        with nogil:
            outcome = self.load(first, num_chosen)
        return outcome

    cdef void start_upload(self, int expert, size_t target, int group) noexcept nogil:
        cdef Entry copy = Entry(NULL, False)
        if self.locked:
            copy = Entry(<uint8_t*>self.locked + expert * self.expert_bytes, True)
        elif self.is_streamed and self.cache.cached[expert]:
            copy = self.cache.entry_of[expert]
        if copy.is_locked:
            self.stagers.copy_locked(target, copy.data, self.expert_bytes, group)
        else:
            self.enqueue(expert, copy.data, target, True, group)

    cdef Outcome load(self, const int32_t* chosen, int num_chosen) noexcept nogil:
        # The reads of an earlier load that timed out may still be writing to the cache.
        if self.stagers.wait(LOADED) == TIMED_OUT:
            return TIMED_OUT
        self.ram_cache.begin_load(self.cache_index)
        for index in range(num_chosen):
            self.cache.last_load_of[routed_expert(chosen[index])] = self.ram_cache.load_number

        cdef Outcome outcome = self.start_reads(chosen, num_chosen)
        cdef Outcome outcome_of_reads = self.stagers.wait(LOADED)
        if outcome_of_reads == DONE:
            return outcome
        for index in range(num_chosen):  # They keep their entries, and are read again when they are next needed.
            if chosen[index] >= 0:
                self.cache.cached[chosen[index]] = False
        return outcome_of_reads

    cdef Outcome start_reads(self, const int32_t* chosen, int num_chosen) noexcept nogil:
        cdef int expert
        cdef Outcome outcome
        for index in range(num_chosen):
            expert = chosen[index]
            if expert < 0:
                continue
            if self.ram_cache.arriving == &self.cache.cached[expert] and not self.finish_read_ahead():
                return TIMED_OUT
            if self.cache.cached[expert]:
                continue
            if not self.cache.entry_of[expert].data:
                outcome = self.take_entry(expert)
                if outcome != DONE:
                    return outcome
            self.start_read(expert, LOADED)
            self.cache.cached[expert] = True
        return DONE

    cdef Outcome take_entry(self, int expert) noexcept nogil:
        """Evicts an expert for this one, once no transfer uses the entry."""
        cdef PyObject* donor = self.ram_cache.find_donor(self.cache.entry_bytes)
        if not donor:  # The cache has fewer entries than the routing has experts.
            return BAD_ROUTING
        cdef int victim = (<LayerCache>donor).victim
        if self.ram_cache.arriving == &(<LayerCache>donor).cached[victim] and not self.finish_read_ahead():
            return TIMED_OUT
        if (<LayerCache>donor).is_being_promoted(victim) and not self.stagers.wait_for_end(PROMOTED):
            return TIMED_OUT
        (<LayerCache>donor).pass_entry(self.cache, expert)
        return DONE

    cdef void read_ahead(self) noexcept nogil:
        if self.stagers.is_staging(READ_AHEAD) or self.stagers.is_staging(LOADED):
            return
        self.finish_read_ahead()
        cdef int expert = self.ram_cache.expert_to_read_ahead(self.cache)
        if expert < 0:
            return
        cdef PyObject* donor = self.ram_cache.find_donor(self.cache.entry_bytes)
        if not donor or (<LayerCache>donor).is_being_promoted((<LayerCache>donor).victim):
            return
        (<LayerCache>donor).pass_entry(self.cache, expert)
        self.start_read(expert, READ_AHEAD)
        self.ram_cache.arriving = &self.cache.cached[expert]

    cdef bint finish_read_ahead(self) noexcept nogil:
        """Returns False after a timeout. If the read has failed, a load that needs the expert tries again."""
        if not self.ram_cache.arriving:
            return True
        if not self.stagers.wait_for_end(READ_AHEAD):
            return False
        self.ram_cache.arriving[0] = self.stagers.wait(READ_AHEAD) == DONE
        self.ram_cache.arriving = NULL
        return True

    cdef void start_read(self, int expert, int group) noexcept nogil:
        """Starts to read an expert into its entry, and points the pool there."""
        cdef const uint8_t* target = self.cache.entry_of[expert].data
        self.enqueue(expert, NULL, <size_t>target, False, group)
        for index in range(NUM_MATRICES):
            self.experts.addresses[NUM_MATRICES * expert + index] = target
            target += self.sources[index].size

    cdef void enqueue(self, int expert, const uint8_t* cached, size_t target, bint to_device, int group) noexcept nogil:
        """Each matrix is a transfer, so that three stagers share an expert. They read `cached`, unless that is NULL."""
        cdef size_t start = 0
        cdef MatrixSource* matrix
        cdef const uint8_t* source
        for index in range(NUM_MATRICES):
            matrix = &self.sources[index]
            if cached:
                source = cached + start
            elif matrix.data:
                source = matrix.data + expert * matrix.stride
            else:
                source = NULL
            self.stagers.enqueue(Transfer(
                source=source, descriptor=matrix.descriptor, is_direct=matrix.is_direct,
                offset=matrix.offset + expert * matrix.stride, size=matrix.size, target=target + start,
                to_device=to_device, group=group,
            ))
            start += matrix.size


cdef MatrixSource matrix_source(matrix, int descriptor) except *:
    cdef MatrixSource source = MatrixSource(NULL, descriptor, False, 0, matrix.data.strides[0], matrix.data[0].nbytes)
    if descriptor < 0:
        source.data = <uint8_t*><size_t>matrix.data.ctypes.data
    else:
        source.offset = matrix.location.offset
        source.is_direct = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT
    return source
