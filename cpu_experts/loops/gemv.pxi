# GEMV, the decode kernel. Each sub-block is unpacked once and used from registers. The sums of one input take the same
# steps whatever the other inputs are, so its result has the same bits.

cdef enum:
    PREFETCH_BYTES = 2048  # ahead of the reads; the hardware's own prefetcher stops at every page
    CACHE_LINE = 64


cdef struct Accumulator:  # for the dot product of one row of weights with one input
    Input input  # from the present super-block on
    Floats sums[2]  # they alternate, so that no addition waits for the one before
    Floats scales  # of the present four sub-blocks, where a block is a super-block


cdef inline Floats dot_quants(Traits traits, const Unpacked* weights, const Q8Block* x, int index) noexcept nogil:
    cdef Bytes inputs = load_bytes(&x.quants[index * SUB_BLOCK])
    if traits.has_signs:
        return dot_unsigned(weights.quants, apply_signs(inputs, weights.signs))
    if traits.min_quant < 0:
        return dot_signed(weights.quants, inputs)
    return dot_unsigned(weights.quants, inputs)


cdef inline void accumulate_floats(const Unpacked* weights, int index, Accumulator* acc) noexcept nogil:
    cdef int i
    for i in range(4):
        acc.sums[i % 2] = fma(weights.values[i], load(&acc.input.values[index * SUB_BLOCK + 8 * i]), acc.sums[i % 2])


cdef inline void accumulate_small_block(
    Traits traits, const Unpacked* weights, int index, Accumulator* acc
) noexcept nogil:
    """The zero point and the offset multiply the input's sum. Each of the eight lanes adds its share of that."""
    cdef const Q8Block* x = acc.input.quantized
    cdef Floats unscaled = dot_quants(traits, weights, x, index)
    cdef Floats input_sum = splat(x.sums[index])
    if traits.zero_point:
        unscaled = fma(unscaled, splat(x.scales[index]), mul(input_sum, splat(traits.zero_point / <float>-8)))
    else:
        unscaled = mul(unscaled, splat(x.scales[index]))
    if traits.has_offsets:
        acc.sums[index % 2] = fma(mul(weights.offsets[0], splat(0.125)), input_sum, acc.sums[index % 2])
    acc.sums[index % 2] = fma(unscaled, weights.scales[0], acc.sums[index % 2])


cdef inline void accumulate_super_block(
    Traits traits, const Unpacked* weights, int index, Accumulator* acc
) noexcept nogil:
    """Four sub-blocks at a time share the work on their scales and offsets."""
    cdef const Q8Block* x = acc.input.quantized
    cdef Floats scales, offsets, input_sums
    cdef int half = index // 4
    if index % 4 == 0:
        # Lanes 0 to 3 get the scales of four sub-blocks' first 16 weights, and lanes 4 to 7 those of their last 16.
        if traits.has_half_scales:
            scales = evens_then_odds(weights.scales[half])
        else:
            scales = repeat_half(weights.scales[0], half)
        acc.scales = mul(scales, repeat_four(&x.scales[index]))
        if (traits.has_offsets or traits.zero_point) and half < scales_per_sub_block(traits):
            if traits.has_offsets:
                offsets = weights.offsets[half]
            else:
                offsets = mul(weights.scales[half], splat(-traits.zero_point))
            input_sums = load(&x.half_sums[8 * half]) if traits.has_half_scales else load(x.sums)
            acc.sums[half] = fma(offsets, input_sums, acc.sums[half])
    scales = splat_in_halves(acc.scales, index % 4)
    acc.sums[index % 2] = fma(dot_quants(traits, weights, x, index), scales, acc.sums[index % 2])


cdef inline int count_prefetch_rows(const WeightRows* weights) noexcept nogil:
    return min(weights.num_rows, ceil_div(PREFETCH_BYTES, weights.row_bytes))


cdef inline void prefetch_sub_block(Traits traits, size_t block_bytes, const char* start, int index) noexcept nogil:
    """Prefetches those cache lines of a super-block that begin in this sub-block's share of its bytes."""
    cdef int line, size = block_bytes * (NUM_SUB_BLOCKS // traits.num_sub_blocks)
    cdef int divisor = CACHE_LINE * NUM_SUB_BLOCKS
    for line in range(ceil_div(index * size, divisor), ceil_div((index + 1) * size, divisor)):
        prefetch(start + CACHE_LINE * line)


cdef inline bint has_next(Traits traits, int index, int num_left) noexcept nogil:
    """Tells whether the super-block goes on after `index`, in a form that is a constant wherever the type allows."""
    return (index + 1) % traits.num_sub_blocks != 0 or (index + 1 < NUM_SUB_BLOCKS and index + 1 < num_left)


cdef inline bint gemv_sub_block(
    const Block* blocks, int index, int num_left, ptrdiff_t prefetch_offset, Unpacked* weights, Accumulator* accs,
    int num_inputs,
) noexcept nogil:
    """Adds sub-block `index` of the super-block at `blocks`. Returns whether another follows.

    `num_left` counts the sub-blocks from `blocks` to the end of the row.
    """
    cdef Traits traits = traits_of(blocks)
    cdef int i
    prefetch_sub_block(traits, sizeof(Block), <const char*>blocks + prefetch_offset, index)
    unpack(&blocks[index // traits.num_sub_blocks], index % traits.num_sub_blocks, weights)
    for i in range(num_inputs):
        if traits.is_float:
            accumulate_floats(weights, index, &accs[i])
        elif traits.num_sub_blocks < NUM_SUB_BLOCKS:
            accumulate_small_block(traits, weights, index, &accs[i])
        else:
            accumulate_super_block(traits, weights, index, &accs[i])
    return has_next(traits, index, num_left)


cdef inline void gemv_super_block(
    const Block* blocks, const Predecoded* predecoded, int num_left, ptrdiff_t prefetch_offset, Accumulator* accs,
    int num_inputs,
) noexcept nogil:
    cdef Unpacked weights = begin_unpacking(predecoded)
    cdef int index = 0
    if UNROLL:  # by hand, because compilers give up on a body this long, and every shift and lane depends on the index
        _ = (
            gemv_sub_block(blocks, 0, num_left, prefetch_offset, &weights, accs, num_inputs)
            and gemv_sub_block(blocks, 1, num_left, prefetch_offset, &weights, accs, num_inputs)
            and gemv_sub_block(blocks, 2, num_left, prefetch_offset, &weights, accs, num_inputs)
            and gemv_sub_block(blocks, 3, num_left, prefetch_offset, &weights, accs, num_inputs)
            and gemv_sub_block(blocks, 4, num_left, prefetch_offset, &weights, accs, num_inputs)
            and gemv_sub_block(blocks, 5, num_left, prefetch_offset, &weights, accs, num_inputs)
            and gemv_sub_block(blocks, 6, num_left, prefetch_offset, &weights, accs, num_inputs)
            and gemv_sub_block(blocks, 7, num_left, prefetch_offset, &weights, accs, num_inputs)
        )
    else:
        while gemv_sub_block(blocks, index, num_left, prefetch_offset, &weights, accs, num_inputs):
            index += 1


cdef inline void gemv_pass_generic(
    const Block* first_block, const WeightRows* weights, const Input* inputs, int num_inputs, float* out,
    size_t out_stride,
) noexcept nogil:
    cdef Traits traits = traits_of(first_block)
    cdef int row, i, num_left, prefetch_rows = count_prefetch_rows(weights)
    cdef ptrdiff_t prefetch_offset = prefetch_rows * weights.row_bytes
    cdef const Block* blocks
    cdef const Block* last_block = <const Block*>(<const char*>first_block + weights.num_rows * weights.row_bytes) - 1
    cdef Predecoded predecoded[2]
    cdef Predecoded* current = &predecoded[0]
    cdef Predecoded* upcoming = &predecoded[1]
    cdef Accumulator accs[MAX_GEMV_INPUTS]
    predecode(first_block, current)
    for row in range(weights.num_rows):
        blocks = <const Block*>(<const char*>first_block + row * weights.row_bytes)
        if row + prefetch_rows == weights.num_rows:
            prefetch_offset = weights.next_data - <const uint8_t*>blocks
        for i in range(num_inputs):
            accs[i].input = inputs[i]
            accs[i].sums[0] = accs[i].sums[1] = accs[i].scales = splat(0)
        num_left = weights.num_columns // SUB_BLOCK
        while num_left > 0:
            predecode(blocks + (blocks != last_block), upcoming)  # without a branch, and never past the end
            gemv_super_block(blocks, current, num_left, prefetch_offset, accs, num_inputs)
            current, upcoming = upcoming, current
            num_left -= NUM_SUB_BLOCKS
            blocks += NUM_SUB_BLOCKS // traits.num_sub_blocks
            for i in range(num_inputs):
                accs[i].input.values += SUPER_BLOCK
                accs[i].input.quantized += 1
        for i in range(num_inputs):
            out[i * out_stride + row] = reduce_sum(add(accs[i].sums[0], accs[i].sums[1]))


cdef inline void gemv_pass(
    const Block* blocks, const WeightRows* weights, const Input* inputs, int num_inputs, float* out, size_t out_stride
) noexcept nogil:
    """Reads the weights once, for up to MAX_GEMV_INPUTS inputs."""
    if Block is Q2_0:
        gemv_pass_q2_0(blocks, weights, inputs, num_inputs, out, out_stride)
    else:
        gemv_pass_generic(blocks, weights, inputs, num_inputs, out, out_stride)


cdef inline void gemv(
    const Block* blocks, const WeightRows* weights, const Input* inputs, int num_inputs, float* out, size_t out_stride
) noexcept nogil:
    """A constant number of inputs keeps the sums in registers."""
    if not UNROLL:
        gemv_pass(blocks, weights, inputs, num_inputs, out, out_stride)
    elif num_inputs == 1:
        gemv_pass(blocks, weights, inputs, 1, out, out_stride)
    elif num_inputs == 2:
        gemv_pass(blocks, weights, inputs, 2, out, out_stride)
    elif num_inputs == 3:
        gemv_pass(blocks, weights, inputs, 3, out, out_stride)
    elif num_inputs == MAX_GEMV_INPUTS:
        gemv_pass(blocks, weights, inputs, MAX_GEMV_INPUTS, out, out_stride)
