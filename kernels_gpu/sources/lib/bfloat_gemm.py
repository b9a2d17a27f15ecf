"""The main loop of a matrix product for prefill, for BF16 weights on tensor cores.

The weights go to local memory as they are. An input is split into two bfloat16s, whose sum has 16 of its bits, and each
takes a product. The work-group multiplies one stage while the next arrives. The warps and their sums are laid out as in
`gemm`.
"""

from kernels_gpu.language import (
    Floats,
    Ints,
    Words,
    barrier,
    cast,
    device,
    finish_copies,
    from_bits,
    load4,
    registers,
    start_copy4,
    store4,
    thread_id,
    to_bits,
    to_int64,
    unroll,
)
from kernels_gpu.sources.lib.dot import Inputs, Matrix, TileInputs, TileRows, input_row, row_address
from kernels_gpu.sources.lib.gemm import Corner, store_sums, warp_corner
from kernels_gpu.sources.lib.mma import BF16_BITS, MMA_HALVES, MMA_INPUTS, MMA_ROWS, load_lines_as_inputs, multiply_bf16
from kernels_gpu.sources.lib.tiles import BFLOAT_PITCH, STAGE_CHUNKS, GemmTile
from kernels_gpu.sources.quants.base import CHUNK_WORDS

STAGE_COLUMNS = STAGE_CHUNKS * CHUNK_WORDS
HALF_OF_LAST_BIT = 0x8000  # To add this to a float's bits rounds them to a bfloat16.


@device
def bfloat_gemm(
    results: Floats, matrix: Matrix, rows: TileRows, x: Inputs, inputs: TileInputs,
    *, tile: GemmTile, is_gathered: bool,
) -> None:  # fmt: skip
    """A stage has a line for each row of the matrix, then one for each input's high part, then one for its low part."""
    stages = cast(Words, results)
    corner = warp_corner(tile=tile)
    input_starts = registers(Ints, tile.input_passes)  # in chunks, of the inputs that this thread stages
    loaded = registers(Words, CHUNK_WORDS * tile.input_passes)
    sums = registers(Floats, tile.sums_per_thread)
    for i in unroll(tile.input_passes):
        tile_input = thread_id() // STAGE_CHUNKS + i * tile.vectors_per_pass
        input_starts[i] = input_row(inputs, tile_input, is_gathered=is_gathered) * (matrix.columns // CHUNK_WORDS)

    stage_weights(stages, matrix, rows, 0, tile=tile)
    load_inputs(loaded, x, input_starts, 0, matrix.columns, tile=tile)
    for first_column in range(0, matrix.columns, STAGE_COLUMNS):
        turn = first_column // STAGE_COLUMNS % 2
        stage = stages + turn * tile.bfloat_stage_words
        stage_inputs(stage, loaded, tile=tile)
        finish_copies()
        barrier()
        if first_column + STAGE_COLUMNS < matrix.columns:
            following = stages + (1 - turn) * tile.bfloat_stage_words
            stage_weights(following, matrix, rows, first_column + STAGE_COLUMNS, tile=tile)
            load_inputs(loaded, x, input_starts, first_column + STAGE_COLUMNS, matrix.columns, tile=tile)
        for step in tile.unroll(STAGE_COLUMNS // MMA_HALVES):
            multiply_step(sums, stage + step * MMA_HALVES // 2, corner, tile=tile)

    barrier()
    store_sums(results, sums, corner, tile=tile)
    barrier()


@device
def own_chunk(stage: Words, first_line: int) -> Words:
    """Returns where this thread stages its chunk, in a pass over the lines from `first_line` on."""
    return stage + ((first_line + thread_id() // STAGE_CHUNKS) * BFLOAT_PITCH + thread_id() % STAGE_CHUNKS * 4)


@device
def stage_weights(stage: Words, matrix: Matrix, rows: TileRows, first_column: int, *, tile: GemmTile) -> None:
    """Starts the copies. Past the end of a row its last chunk repeats, and meets inputs of zero."""
    column = min(first_column + thread_id() % STAGE_CHUNKS * CHUNK_WORDS, matrix.columns - CHUNK_WORDS)
    for i in unroll(tile.rows // tile.vectors_per_pass):
        address = row_address(matrix, rows, thread_id() // STAGE_CHUNKS + i * tile.vectors_per_pass, tile=tile)
        start_copy4(own_chunk(stage, i * tile.vectors_per_pass), cast(Words, address) + column // 2)


@device
def load_inputs(
    loaded: Words, x: Inputs, input_starts: Ints, first_column: int, num_columns: int, *, tile: GemmTile
) -> None:
    chunk = first_column // CHUNK_WORDS + thread_id() % STAGE_CHUNKS
    if chunk * CHUNK_WORDS < num_columns:
        for i in unroll(tile.input_passes):
            for half in unroll(2):
                source = x.words + CHUNK_WORDS * to_int64(input_starts[i] + chunk)
                load4(loaded + (CHUNK_WORDS * i + 4 * half), source + 4 * half)
    else:
        for i in unroll(CHUNK_WORDS * tile.input_passes):
            loaded[i] = 0


@device
def stage_inputs(stage: Words, loaded: Words, *, tile: GemmTile) -> None:
    for i in unroll(tile.input_passes):
        high_pairs = registers(Words, 4)
        low_pairs = registers(Words, 4)
        for pair in unroll(4):
            first_high, first_low = split_float(loaded[CHUNK_WORDS * i + 2 * pair])
            second_high, second_low = split_float(loaded[CHUNK_WORDS * i + 2 * pair + 1])
            high_pairs[pair] = first_high >> 16 & 0xFFFF | second_high
            low_pairs[pair] = first_low >> 16 & 0xFFFF | second_low
        store4(own_chunk(stage, tile.rows + i * tile.vectors_per_pass), high_pairs)
        store4(own_chunk(stage, tile.rows + tile.inputs + i * tile.vectors_per_pass), low_pairs)


@device
def split_float(bits: int) -> tuple[int, int]:
    """Returns two bfloat16s, each in the high half of a word. A NaN stays one, since the high part is not rounded."""
    high = bits & BF16_BITS
    return high, to_bits(from_bits(bits) - from_bits(high)) + HALF_OF_LAST_BIT & BF16_BITS


@device
def multiply_step(sums: Floats, stage: Words, corner: Corner, *, tile: GemmTile) -> None:
    """Adds the products over MMA_HALVES columns. A square's two fragments of inputs are also one fragment of rows."""
    weights = registers(Words, tile.warp_rows // 4)
    for cell in tile.unroll(tile.warp_rows // MMA_ROWS):
        square = stage + (corner.row + cell * MMA_ROWS) * BFLOAT_PITCH
        load_lines_as_inputs(weights + 4 * cell, square, pitch=BFLOAT_PITCH, is_emulated=tile.emulates_mma)
    for part in tile.unroll(2):
        for first in tile.unroll(tile.warp_inputs // MMA_HALVES):
            inputs = registers(Words, 4)
            square = stage + (tile.rows + part * tile.inputs + corner.input + first * MMA_HALVES) * BFLOAT_PITCH
            load_lines_as_inputs(inputs, square, pitch=BFLOAT_PITCH, is_emulated=tile.emulates_mma)
            for half in tile.unroll(MMA_HALVES // MMA_INPUTS):
                for cell in tile.unroll(tile.warp_rows // MMA_ROWS):
                    cell_sums = sums + 4 * ((2 * first + half) * (tile.warp_rows // MMA_ROWS) + cell)
                    multiply_bf16(cell_sums, weights + 4 * cell, inputs + 2 * half, is_emulated=tile.emulates_mma)
