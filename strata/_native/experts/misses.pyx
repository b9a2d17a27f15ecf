"""The host's steps for the experts that miss the GPU's cache.

When the GPU has routed a window in some layer, the host runs these steps in turn:

1. SplitMisses starts to upload some of the misses to the staging buffer, and queues the kernels that compute them.
2. LoadExperts reads the other misses into RAM, if experts are streamed from the file.
3. The pool computes those.
4. JoinMisses notes which side has finished first, and so adjusts the next split.

In a prefill chunk, PrefetchExperts may have sent some missing experts a layer earlier. If it has sent all, the pool has
no part.
"""

from libc.stdint cimport int32_t
from libc.string cimport memset

from cpu_experts.system cimport RELEASE, add64, now, relax
from kernels_gpu.drivers.segment cimport RUNNING, Segment
from strata._native.experts.cache cimport UsageCounts, mark_for_gpu
from strata._native.experts.host_store cimport LayerStore
from strata._native.experts.stagers cimport STAGED, Stagers
from strata._native.experts.staging cimport PrefetchExperts, Staging
from strata._native.runtime.executor cimport BAD_ROUTING, DONE, DRIVER_ERROR, Context, Outcome, Step, address

import numpy as np

# The unit of cost is the pool's time for one expert and one row.
cdef double FURTHER_ROW_COST = 0.25
cdef double MIN_UPLOAD_COST = 1e-3
cdef double MAX_UPLOAD_COST = 1e4
cdef double GPU_TAIL = 0.5  # After the last upload, the GPU computes for about so many uploads' time.

# After each layer, the estimated cost of an upload is multiplied by one of these.
cdef double GPU_WAS_LATE = 1.02
cdef double GPU_WAS_EARLY = 0.99
cdef double NOTHING_UPLOADED = 0.9999  # An estimate that is too high would otherwise never be tested again.


cpdef double pool_cost(double num_rows) noexcept nogil:
    """Returns what it costs the pool to compute one expert for so many rows."""
    return 1 + FURTHER_ROW_COST * (num_rows - 1)


cdef class MissSplitter:
    """Decides how many misses are uploaded: a given share, or so many that the GPU and the pool finish together."""

    cdef public double upload_cost
    cdef public bint is_repeatable  # The split does not depend on earlier windows, as the self-test needs.
    cdef public bint is_serial  # The pool starts only when the GPU has finished, so that both can be timed.
    cdef public double pool_seconds  # While it is serial, this adds up the pool's time,
    cdef public double hidden_seconds  # and this the part of it that the GPU's work would have hidden.
    cdef bint has_given_share
    cdef double share
    cdef double remainder  # of a miss, carried over, since to round down each time would starve a small share

    def __init__(self, share):
        self.has_given_share = share is not None
        self.share = 0.5 if share is None else share
        self.upload_cost = MAX_UPLOAD_COST

    cdef int num_uploads(
        self, const int32_t* misses, const int32_t* rows_of, int num_misses, int capacity
    ) noexcept nogil:
        """The misses are sorted by their rows, so the uploads are those that the pool would take longest over."""
        cdef int count
        if self.is_repeatable:
            return min(capacity, <int>(num_misses * self.share + 0.5))
        if self.has_given_share:
            self.remainder += self.share * num_misses
            count = min(num_misses, <int>(self.remainder + 1e-6))
            self.remainder -= count
            return min(count, capacity)
        count = self.num_balanced_uploads(misses, rows_of, num_misses, capacity)
        if num_misses and capacity and not count:
            self.scale_upload_cost(NOTHING_UPLOADED)
        return count

    cdef int num_balanced_uploads(
        self, const int32_t* misses, const int32_t* rows_of, int num_misses, int capacity
    ) noexcept nogil:
        """Moves misses from the pool to the GPU for as long as that makes the slower side finish sooner."""
        cdef double pool_time = 0
        for index in range(num_misses):
            pool_time += pool_cost(rows_of[misses[index]])
        cdef double layer_time = pool_time
        cdef double next_layer_time
        cdef int count = 0
        while count < min(num_misses, capacity):
            pool_time -= pool_cost(rows_of[misses[count]])
            next_layer_time = max(pool_time, self.upload_cost * (count + 1 + GPU_TAIL))
            if next_layer_time >= layer_time:
                break
            layer_time = next_layer_time
            count += 1
        return count

    cdef bint is_adaptive(self) noexcept nogil:
        return not (self.has_given_share or self.is_repeatable)

    cdef void scale_upload_cost(self, double factor) noexcept nogil:
        self.upload_cost = min(max(self.upload_cost * factor, MIN_UPLOAD_COST), MAX_UPLOAD_COST)


cdef class CountUsage(Step):
    """Counts the routing of a stage on the CPU, where the pool computes every expert."""

    cdef UsageCounts usage
    cdef const int32_t* chosen
    cdef int top_k
    cdef object keep_alive

    def __init__(self, UsageCounts usage not None, chosen):
        self.usage = usage
        self.keep_alive = chosen
        self.chosen = <int32_t*>address(chosen, np.int32, 1)
        self.top_k = chosen.shape[1]

    cdef Outcome run(self, const Context* context) noexcept nogil:
        add64(&context.counts.experts_cpu, context.window.num_rows * self.top_k, RELEASE)
        return DONE if self.usage.record(self.chosen, context.window.num_rows, self.top_k) else BAD_ROUTING


cdef class LoadExperts(Step):
    """Reads the experts that the pool is about to compute, and that the RAM cache lacks."""

    cdef readonly LayerStore layer_store
    cdef const int32_t* chosen
    cdef int top_k
    cdef object keep_alive

    def __init__(self, LayerStore layer_store not None, chosen):
        if not layer_store.is_streamed or layer_store.cache.usage is None:
            raise ValueError("these experts have no RAM cache that follows their use")
        self.layer_store = layer_store
        self.keep_alive = chosen
        self.chosen = <int32_t*>address(chosen, np.int32, 1)
        self.top_k = chosen.shape[1]

    cdef Outcome run(self, const Context* context) noexcept nogil:
        return self.layer_store.load(self.chosen, context.window.num_rows * self.top_k)


cdef class SplitMisses(Step):
    """Gives some of a layer's misses to the GPU, and leaves the others to the pool. JoinMisses must follow."""

    cdef Staging staging
    cdef UsageCounts usage
    cdef Stagers stagers
    cdef MissSplitter splitter
    cdef PrefetchExperts prefetch
    cdef Segment hits_segment
    cdef readonly Segment segment  # It computes the staged experts.
    cdef int top_k
    cdef object keep_alive

    # These two are shared with the GPU, and have an entry for each pair of a row and one of its experts.
    cdef int32_t* chosen
    cdef int32_t* staging_indexes

    # The rest describes the running window.
    cdef int32_t* misses  # the distinct experts that have missed, and were not prefetched
    cdef int32_t* rows_of  # for each of those: how many rows have missed it
    cdef int num_uploads  # of those
    cdef int num_staged_pairs
    cdef int num_pool_pairs
    cdef bint is_submitted
    cdef double gpu_seconds  # These two are set only while the splitter is serial.
    cdef double pool_start

    def __init__(
        self, Staging staging not None, MissSplitter splitter not None, PrefetchExperts prefetch,
        Segment hits_segment not None, Segment segment, chosen, staging_indexes,
    ):
        """`prefetch` is the earlier step, if any, that has begun to upload missing experts to `staging`."""
        if (segment is None and staging.capacity) or (prefetch is not None and prefetch.staging is not staging):
            raise ValueError("the staging buffer, its kernels and its prefetch do not belong together")
        self.staging = staging
        self.usage = staging.slots.usage
        self.stagers = staging.layer_store.stagers
        self.splitter = splitter
        self.prefetch = prefetch
        self.hits_segment = hits_segment
        self.segment = segment
        self.top_k = chosen.shape[1]
        self.chosen = <int32_t*>address(chosen, np.int32, 1)
        self.staging_indexes = <int32_t*>address(staging_indexes, np.int32, chosen.size)

        by_expert = np.zeros((2, self.usage.num_experts), np.int32)
        self.keep_alive = (by_expert, chosen, staging_indexes)
        self.misses = <int32_t*>address(by_expert[0], np.int32, 1)
        self.rows_of = <int32_t*>address(by_expert[1], np.int32, 1)

    cdef Outcome run(self, const Context* context) noexcept nogil:
        cdef int num_pairs = context.window.num_rows * self.top_k
        cdef double start = now() if self.splitter.is_serial else 0
        cdef bint has_pool = self.prefetch is None or not self.prefetch.takes_all
        if not self.usage.record(self.chosen, context.window.num_rows, self.top_k):
            return BAD_ROUTING
        if self.prefetch is None:
            self.staging.clear()
        else:
            self.prefetch.note_routing()
        if has_pool:
            self.start_uploads(self.collect_misses(num_pairs))
        self.mark_staged_pairs(num_pairs)
        if self.num_pool_pairs and not has_pool:
            return BAD_ROUTING
        add64(&context.counts.experts_hit, num_pairs - self.num_staged_pairs - self.num_pool_pairs, RELEASE)
        add64(&context.counts.experts_staged, self.num_staged_pairs, RELEASE)
        add64(&context.counts.experts_cpu, self.num_pool_pairs, RELEASE)

        self.is_submitted = False
        if self.splitter.is_serial:
            return self.submit_and_time(start)
        if self.is_staging():
            return DONE  # To submit would mean to wait for the stagers, so the pool does its part first.
        return self.submit()

    cdef int collect_misses(self, int num_pairs) noexcept nogil:
        """Fills `misses`, with the expert that has the most rows first, and returns their number."""
        cdef int expert
        cdef int num_misses = 0
        memset(self.rows_of, 0, sizeof(int32_t) * self.usage.num_experts)
        for pair in range(num_pairs):
            expert = self.chosen[pair]
            if expert < 0 or self.staging.place_of[expert] >= 0:
                continue
            if self.rows_of[expert] == 0:
                self.misses[num_misses] = expert
                num_misses += 1
            self.rows_of[expert] += 1
        sort_descending(self.misses, num_misses, self.rows_of)
        return num_misses

    cdef void start_uploads(self, int num_misses) noexcept nogil:
        cdef int room = self.staging.capacity - self.staging.count
        self.num_uploads = self.splitter.num_uploads(self.misses, self.rows_of, num_misses, room)
        for index in range(self.num_uploads):
            self.staging.upload(self.misses[index], STAGED)
        if self.num_uploads:
            self.stagers.commit(STAGED)

    cdef void mark_staged_pairs(self, int num_pairs) noexcept nogil:
        """Tells the GPU where to find each staged expert, and the pool to skip it."""
        cdef int expert
        self.num_staged_pairs = 0
        self.num_pool_pairs = 0
        for pair in range(num_pairs):
            expert = self.chosen[pair]
            self.staging_indexes[pair] = self.staging.place_of[expert] if expert >= 0 else -1
            if self.staging_indexes[pair] >= 0:
                self.chosen[pair] = mark_for_gpu(expert)
                self.num_staged_pairs += 1
            elif expert >= 0:
                self.num_pool_pairs += 1

    cdef bint is_staging(self) noexcept nogil:
        if self.prefetch is not None and self.stagers.is_staging(self.prefetch.group):
            return True
        return self.stagers.is_staging(STAGED)

    cdef Outcome submit(self) noexcept nogil:
        """Launches the staged experts' kernels, which start when the uploads have ended."""
        cdef Outcome outcome = DONE
        self.is_submitted = True
        # A prefetch is waited for even if no row needs it, since its memory is about to be used again.
        if self.prefetch is not None:
            outcome = self.stagers.order_kernels_after(self.prefetch.group)
        if outcome == DONE and self.num_uploads:
            outcome = self.stagers.order_kernels_after(STAGED)
        if outcome == DONE and self.num_staged_pairs and not self.segment.submit():
            return DRIVER_ERROR
        return outcome

    cdef Outcome submit_and_time(self, double start) noexcept nogil:
        """Waits for the GPU's part of the layer. If that fails, the wait for the next segment reports it."""
        cdef Outcome outcome = self.submit()
        cdef unsigned spins = 0
        if outcome != DONE:
            return outcome
        while self.is_gpu_running() and now() - start <= self.stagers.timeout_seconds:
            relax(spins)
            spins += 1
        self.pool_start = now()
        self.gpu_seconds = self.pool_start - start
        return DONE

    cdef bint is_gpu_running(self) noexcept nogil:
        if not self.is_submitted:
            return self.is_staging()
        if self.num_staged_pairs:
            return self.segment.poll_end() == RUNNING
        return self.hits_segment.poll_end() == RUNNING

    cdef Outcome join(self) noexcept nogil:
        cdef double pool_seconds
        if self.splitter.is_serial:
            if self.num_pool_pairs:
                pool_seconds = now() - self.pool_start
                self.splitter.pool_seconds += pool_seconds
                self.splitter.hidden_seconds += min(pool_seconds, self.gpu_seconds)
        elif self.num_uploads and self.splitter.is_adaptive():
            self.splitter.scale_upload_cost(GPU_WAS_LATE if self.is_gpu_running() else GPU_WAS_EARLY)
        return DONE if self.is_submitted else self.submit()


cdef class JoinMisses(Step):
    """Notes whether the GPU or the pool has finished first, and launches what had to wait for the stagers."""

    cdef SplitMisses split

    def __init__(self, SplitMisses split not None):
        self.split = split

    @property
    def segment(self):
        return self.split.segment

    cdef Outcome run(self, const Context* context) noexcept nogil:
        return self.split.join()


cdef void sort_descending(int32_t* items, int count, const int32_t* key_of) noexcept nogil:
    """This is an insertion sort, which is stable, and quick for the few misses of a decode window."""
    cdef int32_t item
    cdef int position
    for index in range(1, count):
        item = items[index]
        position = index
        while position and key_of[items[position - 1]] < key_of[item]:
            items[position] = items[position - 1]
            position -= 1
        items[position] = item
