"""The float types. A chunk is eight weights, and has no factors."""

from kernels_gpu.language import Bytes, Floats, Words, cast, from_half, load4, registers, to_bits, unroll
from kernels_gpu.sources.quants.base import quant_type


@quant_type("F32", is_float=True)
def unpack_f32(row: Bytes, chunk: int, words: Words, factors: Floats) -> None:
    load4(words, cast(Words, row) + 8 * chunk)
    load4(words + 4, cast(Words, row) + 8 * chunk + 4)


@quant_type("F16", is_float=True, fits_tf32=True)
def unpack_f16(row: Bytes, chunk: int, words: Words, factors: Floats) -> None:
    pairs = registers(Words, 4)
    load4(pairs, cast(Words, row) + 4 * chunk)
    for i in unroll(8):
        words[i] = to_bits(from_half(pairs[i // 2] >> i % 2 * 16))


@quant_type("BF16", is_float=True, fits_tf32=True)
def unpack_bf16(row: Bytes, chunk: int, words: Words, factors: Floats) -> None:
    pairs = registers(Words, 4)
    load4(pairs, cast(Words, row) + 4 * chunk)
    for i in unroll(4):
        words[2 * i] = pairs[i] << 16
        words[2 * i + 1] = pairs[i] & 0xFFFF0000
