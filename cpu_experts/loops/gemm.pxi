# Many inputs: a panel of rows is unpacked into the first-level cache with one row in each vector lane. A step then
# multiplies four codes (or one float) of every row by the same word of an input, and no sum crosses lanes.

cdef enum:
    PANEL_VECTORS = 2
    PANEL_ROWS = PANEL_VECTORS * LANES
    PANEL_STEPS = 256
    SLICE_STEPS = SLICE // 4  # of codes; a slice of floats takes SLICE
    PANEL_SLICES = PANEL_STEPS // SLICE_STEPS
    MOST_INPUTS = 6  # in a batch. Floats need no registers beside their sums, so they have this many everywhere
    SMALL_LIMIT = 128  # what `wide_dot` calls small


cdef enum Dot:  # what a panel holds. The codes are in order of falling speed
    FLOATS
    SMALL_CODES
    UNSIGNED_CODES
    SIGNED_CODES  # these have no offsets


cdef struct Panel:  # weight = code * scale + offset
    float steps[PANEL_STEPS][PANEL_ROWS]  # floats, or words of four codes
    float scales[2 * PANEL_SLICES][PANEL_ROWS]
    float offsets[2 * PANEL_SLICES][PANEL_ROWS]
    Expanded eight[8]  # rows on their way in


cdef struct Piece:  # of a product: the part of the matrix that is in the panel, and where its results go
    const Panel* panel
    int row_count
    int first_slice
    int slices
    float* out
    size_t stride


cdef inline Dot dot_for(Traits traits) noexcept nogil:
    cdef int reach = traits.highest - traits.lowest
    if traits.is_float:
        return FLOATS
    if WIDE_DOT_IS_UNSIGNED:
        return UNSIGNED_CODES
    if reach * SLICE_STEPS // parts_of(traits) <= SMALL_LIMIT:
        return SMALL_CODES
    return UNSIGNED_CODES if reach < 128 else SIGNED_CODES


cdef inline void transpose_eight(const float* first, uint8_t lift, float* target) noexcept nogil:
    """Eight words from the same place in eight Expanded spans, with `lift` added to each of their bytes."""
    cdef Floats rows[8]
    for row in range(8):
        store_bytes(&rows[row], add_to_bytes(load_bytes(<const char*>first + row * sizeof(Expanded)), lift))
    transpose(rows, target, PANEL_ROWS)


cdef inline void pack_eight(
    Traits traits, const Expanded* rows, int slices, Panel* panel, int first_slice, int lane
) noexcept nogil:
    """One span of each of eight rows. Codes are lifted to start at 0 where that pays, and the offsets take it back."""
    cdef int lift = 0 if dot_for(traits) == SIGNED_CODES else -traits.lowest
    cdef int i, part, first_part = first_slice * parts_of(traits)
    if traits.is_float:
        for i in range(0, slices * SLICE, 8):
            transpose_eight(&rows.words[i], 0, &panel.steps[first_slice * SLICE + i][lane])
        return
    for i in range(slices):
        transpose_eight(&rows.words[i * SLICE_STEPS], lift, &panel.steps[(first_slice + i) * SLICE_STEPS][lane])
    for i in range(parts_of(traits)):
        transpose_eight(&rows.scales[8 * i], 0, &panel.scales[first_part + 8 * i][lane])
        if traits.has_offsets:
            transpose_eight(&rows.offsets[8 * i], 0, &panel.offsets[first_part + 8 * i][lane])
    if not traits.has_offsets:
        for part in range(first_part, first_part + slices * parts_of(traits)):
            store(&panel.offsets[part][lane], mul(load(&panel.scales[part][lane]), splat(-traits.bias - lift)))


cdef void pack(
    Traits traits, Expand expand, const Rows* rows, int first_row, const Piece* piece, Panel* panel
) noexcept nogil:
    """The lanes beyond the last row hold zeros or other rows."""
    cdef size_t span_bytes = rows.row_bytes * SPAN // rows.columns
    cdef const uint8_t* band = rows.data + first_row * rows.row_bytes
    cdef ptrdiff_t ahead = PANEL_ROWS * rows.row_bytes if first_row + PANEL_ROWS < rows.count else rows.then - band
    cdef const uint8_t* corner
    cdef int lane, index, done, slices, count
    if piece.row_count < PANEL_ROWS:  # leftovers could be subnormal, and slow
        memset(panel.eight, 0, sizeof(panel.eight))
    for lane in range(0, PANEL_ROWS, 8):
        count = min(8, piece.row_count - lane)
        for index in range(ceil_div(piece.slices, SPAN_SLICES)):
            done = index * SPAN_SLICES
            slices = min(SPAN_SLICES, piece.slices - done)
            corner = band + lane * rows.row_bytes + (piece.first_slice + done) // SPAN_SLICES * span_bytes
            expand(corner, rows.row_bytes, count, slices, ahead, panel.eight)
            pack_eight(traits, panel.eight, slices, panel, done, lane)


cdef inline void add_floats(const Piece* piece, const Input* inputs, int count, Wide* sums) noexcept nogil:
    cdef int step, i, vector
    cdef Wide value
    for step in range(piece.slices * SLICE):
        for i in range(count):
            value = wide_splat(inputs[i].values[piece.first_slice * SLICE + step])
            for vector in range(PANEL_VECTORS):
                sums[i * PANEL_VECTORS + vector] = wide_fma(
                    wide_load(&piece.panel.steps[step][vector * LANES]), value, sums[i * PANEL_VECTORS + vector]
                )


cdef inline WideInts add_step(Dot dot, WideInts sums, const void* weights, const int8_t* four) noexcept nogil:
    if dot == UNSIGNED_CODES:
        return wide_dot_unsigned(sums, weights, four)
    return wide_dot(sums, weights, four, dot == SMALL_CODES)


cdef inline void add_codes(
    Dot dot, int parts, const Piece* piece, const Input* inputs, int count, Wide* sums
) noexcept nogil:
    cdef const Panel* panel = piece.panel
    cdef int part, step, i, vector, cell, steps = SLICE_STEPS // parts
    cdef size_t at, span_index
    cdef const Span* span
    cdef WideInts dots[PANEL_INPUTS * PANEL_VECTORS]
    cdef Wide scale, input_sum
    for part in range(piece.slices * parts):
        span_index = <unsigned>(piece.first_slice * parts + part) // (SPAN_SLICES * parts)
        at = <unsigned>(piece.first_slice * parts + part) % (SPAN_SLICES * parts)
        for cell in range(count * PANEL_VECTORS):
            dots[cell] = wide_zero()
        for step in range(steps):
            for i in range(count):
                for vector in range(PANEL_VECTORS):
                    dots[i * PANEL_VECTORS + vector] = add_step(
                        dot,
                        dots[i * PANEL_VECTORS + vector],
                        &panel.steps[part * steps][vector * LANES] + step * PANEL_ROWS,
                        &inputs[i].spans[span_index].codes[4 * at * steps] + 4 * step,
                    )
        for i in range(count):
            span = &inputs[i].spans[span_index]
            input_sum = wide_splat(span.half_sums[at] if parts == 2 else span.sums[at])
            for vector in range(PANEL_VECTORS):
                cell = i * PANEL_VECTORS + vector
                scale = wide_mul(wide_load(&panel.scales[part][vector * LANES]), wide_splat(span.scales[at // parts]))
                sums[cell] = wide_fma(wide_finish(dots[cell], dot == SMALL_CODES), scale, sums[cell])
                if dot != SIGNED_CODES:
                    sums[cell] = wide_fma(wide_load(&panel.offsets[part][vector * LANES]), input_sum, sums[cell])


cdef inline void add_batch(
    Dot dot, int parts, const Piece* piece, const Input* inputs, int count, float* results
) noexcept nogil:
    """`dot`, `parts` and `count` are constants at each call."""
    cdef Wide sums[MOST_INPUTS * PANEL_VECTORS]
    cdef int cell
    for cell in range(count * PANEL_VECTORS):
        sums[cell] = wide_splat(0)
    if dot == FLOATS:
        add_floats(piece, inputs, count, sums)
    else:
        add_codes(dot, parts, piece, inputs, count, sums)
    for cell in range(count * PANEL_VECTORS):
        wide_store(results + cell * LANES, sums[cell])


cdef void deliver(const Piece* piece, const float* results, float* target) noexcept nogil:
    """A row's first piece overwrites, and the others add."""
    cdef int row
    if piece.row_count < PANEL_ROWS:
        for row in range(piece.row_count):
            target[row] = results[row] + (target[row] if piece.first_slice else 0)
    else:
        for row in range(0, PANEL_ROWS, 8):
            store(target + row, add(load(results + row), load(target + row) if piece.first_slice else splat(0)))


cdef inline void add_inputs(Dot dot, int parts, const Piece* piece, const Input* inputs, int count) noexcept nogil:
    """An expert has few inputs even in a prompt, so the last batch is a half one where that is enough."""
    cdef Input some[MOST_INPUTS]
    cdef float results[MOST_INPUTS][PANEL_ROWS]
    cdef int batch, start, i, size = MOST_INPUTS if dot == FLOATS else PANEL_INPUTS
    for batch in range(ceil_div(count, size)):
        start = batch * size
        for i in range(size):
            some[i] = inputs[min(start + i, count - 1)]
        if count - start > size // 2:
            add_batch(dot, parts, piece, some, size, results[0])
        else:
            add_batch(dot, parts, piece, some, size // 2, results[0])
        for i in range(min(size, count - start)):
            deliver(piece, results[i], piece.out + (start + i) * piece.stride)


cdef void add_piece(Traits traits, const Piece* piece, const Input* inputs, int count) noexcept nogil:
    """Turns the traits into constants. No type with signed codes is split."""
    cdef Dot dot = dot_for(traits)
    if dot == FLOATS:
        add_inputs(FLOATS, 1, piece, inputs, count)
    elif dot == SIGNED_CODES:
        add_inputs(SIGNED_CODES, 1, piece, inputs, count)
    elif dot == SMALL_CODES and traits.is_split:
        add_inputs(SMALL_CODES, 2, piece, inputs, count)
    elif dot == SMALL_CODES:
        add_inputs(SMALL_CODES, 1, piece, inputs, count)
    elif traits.is_split:
        add_inputs(UNSIGNED_CODES, 2, piece, inputs, count)
    else:
        add_inputs(UNSIGNED_CODES, 1, piece, inputs, count)


cdef void multiply_many(
    Traits traits, Expand expand, const Rows* rows,
    const Input* inputs, int input_count, float* out, size_t stride, Panel* panel,
) noexcept nogil:
    cdef int most = PANEL_STEPS // SLICE if traits.is_float else PANEL_SLICES
    cdef int band, row, index, row_slices = rows.columns // SLICE
    cdef Piece piece
    for band in range(ceil_div(rows.count, PANEL_ROWS)):
        row = band * PANEL_ROWS
        for index in range(ceil_div(row_slices, most)):
            piece = Piece(
                panel, min(PANEL_ROWS, rows.count - row), index * most, min(most, row_slices - index * most),
                out + row, stride,
            )
            pack(traits, expand, rows, row, &piece, panel)
            add_piece(traits, &piece, inputs, input_count)
