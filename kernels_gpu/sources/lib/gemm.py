"""The main loop of a matrix product for prefill, on tensor cores.

The work-group stages STAGE_CHUNKS unpacked chunks of all its rows and inputs in local memory, and each warp multiplies
its rectangle from there. A cell is the 16 rows by 8 inputs of one tensor-core instruction. A thread has four of a
cell's sums, in the instruction's layout, also for the types that tensor cores do not take.

Staged vectors, which are rows or inputs, lie as [chunks, 2 halves, vectors, 4 words]. Their factors follow. All strides
are padded so that neither writers nor readers meet bank conflicts.
"""

from kernels_gpu.language import (
    WARP_SIZE,
    Bytes,
    Floats,
    Ints,
    Record,
    Words,
    barrier,
    cast,
    device,
    fma,
    from_bits,
    load2,
    load4,
    prefetch,
    registers,
    store4,
    thread_id,
    to_bits,
    to_int64,
    unroll,
)
from kernels_gpu.sources.lib.dot import (
    INPUT_FACTORS,
    INPUT_SCALE,
    INPUT_SUM,
    Inputs,
    Matrix,
    TileInputs,
    TileRows,
    add_chunk_dot,
    input_row,
    load_input_chunk,
    row_address,
)
from kernels_gpu.sources.lib.mma import (
    MMA_INPUTS,
    MMA_ROWS,
    TF32_BITS,
    can_multiply_tf32,
    multiply_int8,
    multiply_tf32,
)
from kernels_gpu.sources.lib.tiles import STAGE_CHUNKS, GemmTile, StagedTile
from kernels_gpu.sources.quants.base import (
    CHUNK_WORDS,
    NUM_FACTORS,
    OFFSET,
    SCALE,
    SECOND_SCALE,
    QuantType,
    load_table,
    unpack_chunk,
)

PREFETCH_CHUNKS = 3 * STAGE_CHUNKS  # how far ahead float inputs are prefetched
# Adding a small int to MAGIC_BITS adds it to the float MAGIC, which spares the conversion of each dot product.
MAGIC = 1.5 * 2**23
MAGIC_BITS = 0x4B400000


class Stage(Record):
    """The staged chunks, in local memory."""

    weights: Words
    inputs: Words


class Corner(Record):
    """Where a warp's rectangle starts in the tile."""

    row: int
    input: int


@device
def gemm(
    results: Floats, matrix: Matrix, rows: TileRows, x: Inputs, inputs: TileInputs,
    *, quant: QuantType, tile: GemmTile, is_gathered: bool,
) -> None:  # fmt: skip
    table = load_table(quant=quant, threads=tile.threads)
    stage = Stage(weights=cast(Words, results), inputs=cast(Words, results) + tile.staged_weight_words)
    num_chunks = matrix.columns // quant.chunk_size
    warp = thread_id() // WARP_SIZE
    corner = Corner(
        row=warp % (tile.rows // tile.warp_rows) * tile.warp_rows,
        input=warp // (tile.rows // tile.warp_rows) * tile.warp_inputs,
    )
    input_starts = registers(Ints, tile.input_passes)  # in chunks, of the inputs that this thread stages
    sums = registers(Floats, tile.sums_per_thread)
    for i in unroll(tile.input_passes):
        tile_input = thread_id() // STAGE_CHUNKS + i * tile.vectors_per_pass
        input_starts[i] = input_row(inputs, tile_input, is_gathered=is_gathered) * num_chunks

    for first_chunk in range(0, num_chunks, STAGE_CHUNKS):
        fill_stage(stage, matrix, rows, table, x, input_starts, first_chunk, num_chunks, quant=quant, tile=tile)
        barrier()
        # Tensor cores round every sum of floats downwards, so they get only the short sums of one stage.
        stage_sums = registers(Floats, tile.sums_per_thread) if quant.is_float else sums
        multiply_stage(
            stage_sums, stage, min(STAGE_CHUNKS, num_chunks - first_chunk), corner, inputs.count,
            quant=quant, tile=tile, skips_absent=is_gathered,
        )  # fmt: skip
        if quant.is_float:
            for i in unroll(tile.sums_per_thread):
                sums[i] += stage_sums[i]
        barrier()

    store_sums(results, sums, corner, tile=tile)
    barrier()


@device
def warp_corner(*, tile: GemmTile) -> Corner:
    warp = thread_id() // WARP_SIZE
    return Corner(
        row=warp % (tile.rows // tile.warp_rows) * tile.warp_rows,
        input=warp // (tile.rows // tile.warp_rows) * tile.warp_inputs,
    )


@device
def staged_words(staged: Words, chunk: int, vector: int, *, num_vectors: int) -> Words:
    """Returns the first half of a vector's chunk. The second half is 4 * `num_vectors` words further."""
    return staged + 4 * vector + chunk * (CHUNK_WORDS * num_vectors + 8)


@device
def staged_row_factors(staged: Words, chunk: int, row: int, *, tile: StagedTile) -> Floats:
    after_words = STAGE_CHUNKS * CHUNK_WORDS * (tile.rows + 4)
    return cast(Floats, staged) + (after_words + NUM_FACTORS * (chunk * (tile.rows + 2) + row))


@device
def staged_input_factor(staged: Words, chunk: int, tile_input: int, factor: int, *, tile: StagedTile) -> Floats:
    """An input's two factors lie apart, since a warp reads two adjacent floats faster than four."""
    after_words = STAGE_CHUNKS * CHUNK_WORDS * (tile.inputs + 4)
    return cast(Floats, staged) + (after_words + (INPUT_FACTORS * chunk + factor) * (tile.inputs + 4) + tile_input)


@device
def fill_stage(
    stage: Stage, matrix: Matrix, rows: TileRows, table: Words, x: Inputs, input_starts: Ints,
    first_chunk: int, num_chunks: int, *, quant: QuantType, tile: GemmTile,
) -> None:  # fmt: skip
    """A thread stages one chunk of a few rows and inputs. It unpacks the rows while the inputs' loads are in flight."""
    first_vector = thread_id() // STAGE_CHUNKS
    chunk = min(first_chunk + thread_id() % STAGE_CHUNKS, num_chunks - 1)
    words = registers(Words, CHUNK_WORDS * tile.input_passes)
    factors = registers(Floats, INPUT_FACTORS * tile.input_passes)
    for i in unroll(tile.input_passes):
        load_input_chunk(words + CHUNK_WORDS * i, factors + INPUT_FACTORS * i, x, input_starts[i] + chunk, quant=quant)
        if quant.is_float:  # its stages are too short to hide the memory's latency
            prefetch(x.words + CHUNK_WORDS * to_int64(input_starts[i] + min(chunk + PREFETCH_CHUNKS, num_chunks - 1)))
    for i in unroll(tile.rows // tile.vectors_per_pass):
        tile_row = first_vector + i * tile.vectors_per_pass
        address = row_address(matrix, rows, tile_row, tile=tile)
        stage_row(stage.weights, tile_row, address, chunk, table, quant=quant, tile=tile)
    for i in unroll(tile.input_passes):
        tile_input = first_vector + i * tile.vectors_per_pass
        stage_input(
            stage.inputs, tile_input, words + CHUNK_WORDS * i, factors + INPUT_FACTORS * i, quant=quant, tile=tile
        )


@device
def stage_words(staged: Words, vector: int, words: Words, *, num_vectors: int) -> None:
    target = staged_words(staged, thread_id() % STAGE_CHUNKS, vector, num_vectors=num_vectors)
    for half in unroll(2):
        store4(target + 4 * num_vectors * half, words + 4 * half)


@device
def stage_row(
    staged: Words, tile_row: int, address: Bytes, chunk: int, table: Words, *, quant: QuantType, tile: StagedTile
) -> None:
    words = registers(Words, CHUNK_WORDS)
    factors = registers(Floats, NUM_FACTORS)
    unpack_chunk(address, chunk, table, words, factors, quant=quant)
    stage_words(staged, tile_row, words, num_vectors=tile.rows)
    if not quant.is_float:
        store4(staged_row_factors(staged, thread_id() % STAGE_CHUNKS, tile_row, tile=tile), factors)


@device
def stage_input(
    staged: Words, tile_input: int, words: Words, factors: Floats, *, quant: QuantType, tile: StagedTile
) -> None:
    chunk = thread_id() % STAGE_CHUNKS
    stage_words(staged, tile_input, words, num_vectors=tile.inputs)
    if not quant.is_float:
        staged_input_factor(staged, chunk, tile_input, INPUT_SCALE, tile=tile)[0] = factors[INPUT_SCALE]
    if quant.has_offset:
        staged_input_factor(staged, chunk, tile_input, INPUT_SUM, tile=tile)[0] = factors[INPUT_SUM]


@device
def multiply_stage(
    sums: Floats, stage: Stage, num_chunks: int, corner: Corner, num_inputs: int,
    *, quant: QuantType, tile: GemmTile, skips_absent: bool,
) -> None:  # fmt: skip
    """An expert seldom fills its tile. So with `skips_absent` there is a loop for each multiple of 16 inputs."""
    if skips_absent:
        num_absent = max(0, corner.input + tile.warp_inputs - num_inputs)
        for skipped in unroll(tile.warp_inputs // 16):
            if num_absent // 16 == skipped:
                for chunk in range(num_chunks):
                    multiply_chunk(
                        sums, stage, chunk, corner, quant=quant, tile=tile, num_inputs=tile.warp_inputs - 16 * skipped
                    )
    else:
        for chunk in range(num_chunks):
            multiply_chunk(sums, stage, chunk, corner, quant=quant, tile=tile, num_inputs=tile.warp_inputs)


@device
def multiply_chunk(
    sums: Floats, stage: Stage, chunk: int, corner: Corner, *, quant: QuantType, tile: GemmTile, num_inputs: int
) -> None:
    """Adds one chunk to the cells of this warp's first `num_inputs` inputs. A thread has every eighth row."""
    first_row = corner.row + thread_id() % WARP_SIZE // 4
    staged_row = staged_words(stage.weights, chunk, first_row, num_vectors=tile.rows)
    staged_factors = staged_row_factors(stage.weights, chunk, first_row, tile=tile)
    fragments = registers(Words, 2 * (tile.warp_rows // 8))
    factors = registers(Floats, NUM_FACTORS * (tile.warp_rows // 8))
    for i in unroll(tile.warp_rows // 8):
        for half in unroll(2):
            fragments[2 * i + half] = (staged_row + thread_id() % 4)[4 * (8 * i + tile.rows * half)]
        load4(factors + NUM_FACTORS * i, staged_factors + NUM_FACTORS * 8 * i)
    for column in unroll(num_inputs // MMA_INPUTS):
        for cell in unroll(tile.warp_rows // MMA_ROWS):
            multiply_cell(
                sums + 4 * (column * tile.warp_rows // MMA_ROWS + cell),
                staged_row + 4 * MMA_ROWS * cell, fragments + 4 * cell, factors + 2 * NUM_FACTORS * cell,
                stage.inputs, chunk, corner.input + MMA_INPUTS * column, quant=quant, tile=tile,
            )  # fmt: skip


@device
def multiply_cell(
    sums: Floats, staged_row: Words, row_fragment: Words, factors: Floats,
    staged_inputs: Words, chunk: int, first_input: int, *, quant: QuantType, tile: GemmTile,
) -> None:  # fmt: skip
    """Loads the fragment of a cell's inputs, and multiplies in the fastest way that the type and the card allow."""
    quad_lane = thread_id() % 4
    input_fragment = registers(Words, 2)
    input_factors = registers(Floats, 2 * INPUT_FACTORS)  # of the two inputs that this thread has sums of
    staged_cell = staged_words(staged_inputs, chunk, first_input, num_vectors=tile.inputs)
    for half in unroll(2):
        input_fragment[half] = (staged_cell + thread_id() % WARP_SIZE)[4 * tile.inputs * half]
    for factor in unroll(INPUT_FACTORS):
        pair = registers(Floats, 2)
        load2(pair, staged_input_factor(staged_inputs, chunk, first_input + 2 * quad_lane, factor, tile=tile))
        for i in unroll(2):
            input_factors[INPUT_FACTORS * i + factor] = pair[i]

    staged_input = staged_cell + 8 * quad_lane
    if quant.has_two_scales and quant.has_offset:
        multiply_without_mma(sums, staged_row, factors, staged_input, input_factors, quant=quant, tile=tile)
    elif not quant.is_float:
        multiply_codes(
            sums, row_fragment, factors, input_fragment, input_factors, quant=quant, is_emulated=tile.emulates_mma
        )
    elif tile.avoids_tf32:
        multiply_without_mma(sums, staged_row, factors, staged_input, input_factors, quant=quant, tile=tile)
    elif can_multiply_tf32(is_emulated=tile.emulates_mma):
        multiply_floats(sums, row_fragment, input_fragment, quant=quant, is_emulated=tile.emulates_mma)
    else:
        multiply_without_mma(sums, staged_row, factors, staged_input, input_factors, quant=quant, tile=tile)


@device
def multiply_codes(
    sums: Floats, rows: Words, factors: Floats, inputs: Words, input_factors: Floats,
    *, quant: QuantType, is_emulated: bool,
) -> None:  # fmt: skip
    """Multiplies a cell on the int8 tensor cores. No scale has so many digits that MAGIC times it would be rounded."""
    for half in unroll(2 if quant.has_two_scales else 1):
        dots = registers(Ints, 4)
        for i in unroll(4):
            dots[i] = MAGIC_BITS
        multiply_int8(
            dots, rows + half, inputs + half, depth=16 if quant.has_two_scales else 32, is_emulated=is_emulated
        )
        for i in unroll(4):
            scale = factors[NUM_FACTORS * (i // 2) + (SECOND_SCALE if half else SCALE)]
            scaled_dot = fma(from_bits(dots[i]), scale, -MAGIC * scale)
            sums[i] = fma(scaled_dot, input_factors[INPUT_FACTORS * (i % 2) + INPUT_SCALE], sums[i])
    if quant.has_offset:
        for i in unroll(4):
            offset = factors[NUM_FACTORS * (i // 2) + OFFSET]
            sums[i] = fma(offset, input_factors[INPUT_FACTORS * (i % 2) + INPUT_SUM], sums[i])


@device
def multiply_floats(sums: Floats, rows: Words, inputs: Words, *, quant: QuantType, is_emulated: bool) -> None:
    """Multiplies a cell on the TF32 tensor cores. A float32 is too long for them, so it goes in two parts."""
    inputs_high = registers(Words, 2)
    inputs_low = registers(Words, 2)
    split_tf32(inputs_high, inputs_low, inputs, count=2)
    multiply_tf32(sums, rows, inputs_low, is_emulated=is_emulated)
    if quant.fits_tf32:
        multiply_tf32(sums, rows, inputs_high, is_emulated=is_emulated)
    else:
        rows_high = registers(Words, 4)
        rows_low = registers(Words, 4)
        split_tf32(rows_high, rows_low, rows, count=4)
        multiply_tf32(sums, rows_low, inputs_high, is_emulated=is_emulated)
        multiply_tf32(sums, rows_high, inputs_high, is_emulated=is_emulated)


@device
def split_tf32(high: Words, low: Words, floats: Words, *, count: int) -> None:
    for i in unroll(count):
        high[i] = floats[i] & TF32_BITS
        low[i] = to_bits(from_bits(floats[i]) - from_bits(high[i]))


@device
def multiply_without_mma(
    sums: Floats, staged_row: Words, factors: Floats, staged_input: Words, input_factors: Floats,
    *, quant: QuantType, tile: GemmTile,
) -> None:  # fmt: skip
    """Multiplies this thread's two rows of a cell with its two inputs, starting from the staged first of each."""
    weights = registers(Words, CHUNK_WORDS)
    inputs = registers(Words, CHUNK_WORDS)
    for row in unroll(2):
        for half in unroll(2):
            load4(weights + 4 * half, staged_row + 4 * (8 * row + tile.rows * half))
        for i in unroll(2):
            for half in unroll(2):
                load4(inputs + 4 * half, staged_input + 4 * (i + tile.inputs * half))
            sums[2 * row + i] = add_chunk_dot(
                sums[2 * row + i], weights, factors + NUM_FACTORS * row, inputs, input_factors + INPUT_FACTORS * i,
                quant=quant,
            )  # fmt: skip


@device
def store_sums(results: Floats, sums: Floats, corner: Corner, *, tile: GemmTile) -> None:
    """Writes this thread's sums from the layout of the cells to [inputs, rows]."""
    first = results + ((corner.input + thread_id() % 4 * 2) * tile.pitch + corner.row + thread_id() % WARP_SIZE // 4)
    for column in unroll(tile.warp_inputs // MMA_INPUTS):
        for i in unroll(tile.warp_rows // 4):
            first[(MMA_INPUTS * column + i % 2) * tile.pitch + i // 2 * 8] = sums[column * tile.warp_rows // 4 + i]
