# GEMV for Q2_0. Putting its quants in order costs as much as multiplying them, so here the inputs are permuted into the
# quants' order instead, once for all rows. Each lane then stays in one sub-block, and four share the float steps.

cdef enum:
    GROUP_SUB_BLOCKS = 4  # a group is two blocks, whose quants fill a vector
    GROUP_SIZE = GROUP_SUB_BLOCKS * SUB_BLOCK
    CHUNK_GROUPS = 32  # of an input, that are permuted at a time
    CHUNK_SIZE = CHUNK_GROUPS * GROUP_SIZE


cdef struct PermutedGroup:  # of an input
    Bytes quants[4]  # quants[i] meets bit pair i of the weights' bytes
    float scales[8]  # two lanes for each sub-block
    float offsets[8]  # what the zero point adds to each lane, before the weights' scale


cdef inline void permute_input(const Q8Block* blocks, int num_sub_blocks, PermutedGroup* groups) noexcept nogil:
    """Where half of the last group is missing, it counts as zeros."""
    cdef int group, first, lane
    cdef bint is_present
    cdef const Q8Block* block
    for group in range(ceil_div(num_sub_blocks, GROUP_SUB_BLOCKS)):
        block = &blocks[group * GROUP_SIZE // SUPER_BLOCK]
        first = group * GROUP_SUB_BLOCKS % NUM_SUB_BLOCKS
        deinterleave_bytes(&block.quants[first * SUB_BLOCK], groups[group].quants)
        for lane in range(8):
            is_present = lane < 4 or (group + 1) * GROUP_SUB_BLOCKS <= num_sub_blocks
            groups[group].scales[lane] = block.scales[first + lane // 2] if is_present else 0
            groups[group].offsets[lane] = -block.half_sums[2 * first + lane] if is_present else 0


cdef inline void accumulate_group(
    const Q2_0* front, const Q2_0* back, const PermutedGroup* group, int num_inputs, Floats* sums
) noexcept nogil:
    cdef Bytes packed = load_halves(front.quants, back.quants)
    cdef Floats unscaled, scales = splat_halves(fp16_to_float(front.scale), fp16_to_float(back.scale))
    cdef Bytes quants[4]
    cdef int i
    for i in range(4):
        quants[i] = extract_bits(packed, 2 * i, 2)
    for i in range(num_inputs):
        unscaled = fma(dot_four_vectors(quants, group.quants), load(group.scales), load(group.offsets))
        sums[i] = fma(unscaled, scales, sums[i])
        group += CHUNK_GROUPS  # the same group of the next input


cdef inline void gemv_pass_q2_0(
    const Q2_0* first_block, const WeightRows* weights, const Input* inputs, int num_inputs, float* out,
    size_t out_stride,
) noexcept nogil:
    cdef PermutedGroup groups[MAX_GEMV_INPUTS][CHUNK_GROUPS]
    cdef Floats sums[MAX_GEMV_INPUTS]
    cdef int chunk, first_column, num_sub_blocks, row, group, i, prefetch_rows = count_prefetch_rows(weights)
    cdef ptrdiff_t prefetch_offset
    cdef const Q2_0* blocks
    for chunk in range(ceil_div(weights.num_columns, CHUNK_SIZE)):
        first_column = chunk * CHUNK_SIZE
        num_sub_blocks = min(CHUNK_SIZE, weights.num_columns - first_column) // SUB_BLOCK
        for i in range(num_inputs):
            permute_input(inputs[i].quantized + first_column // SUPER_BLOCK, num_sub_blocks, groups[i])
        prefetch_offset = prefetch_rows * weights.row_bytes
        for row in range(weights.num_rows):
            blocks = <const Q2_0*>(<const char*>first_block + row * weights.row_bytes)
            if row + prefetch_rows == weights.num_rows:
                prefetch_offset = weights.next_data - <const uint8_t*>blocks
            blocks += 2 * chunk * CHUNK_GROUPS
            for i in range(num_inputs):
                sums[i] = splat(0)
            for group in range(num_sub_blocks // GROUP_SUB_BLOCKS):
                prefetch(<const char*>blocks + prefetch_offset)
                accumulate_group(blocks, blocks + 1, &groups[0][group], num_inputs, sums)
                blocks += 2
            if num_sub_blocks % GROUP_SUB_BLOCKS:
                accumulate_group(blocks, blocks, &groups[0][num_sub_blocks // GROUP_SUB_BLOCKS], num_inputs, sums)
            for i in range(num_inputs):
                out[i * out_stride + row] = reduce_sum(sums[i]) + (out[i * out_stride + row] if chunk else 0)
