"""What a quant type is to the kernels: a function that unpacks one chunk of a matrix row into registers.

`unpack(row, chunk, words, factors)` fills eight words. A quantized chunk is 32 weights, as signed bytes, and
weight = byte * factors[SCALE] + factors[OFFSET]. A float chunk is the bits of eight float32 weights. A type that has a
`table` gets it as a last argument.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from kernels_gpu.language import (
    Bytes,
    F,
    Floats,
    Words,
    barrier,
    constant_table,
    device,
    has_byte_permute,
    load4,
    local_array,
    registers,
    store4,
    thread_id,
)

CHUNK_WORDS = 8

# The factors of a chunk.
SCALE = 0
SECOND_SCALE = 1
OFFSET = 2
SECOND_OFFSET = 3
NUM_FACTORS = 4


@dataclass(frozen=True)
class QuantType:
    name: str  # GGUF's
    unpack: Callable[..., None]
    table: tuple[int, ...] = field(default=(), repr=False)  # the words of a look-up table
    permute_table: tuple[int, ...] = field(default=(), repr=False)  # replaces it on a target that has `byte_permute`
    permutes_without_table: bool = False  # on such a target it needs no table at all
    is_float: bool = False
    fits_tf32: bool = False  # it is a float with at most 11 significant bits, which tensor cores take exactly
    has_two_scales: bool = False  # the last 16 weights of a chunk take SECOND_SCALE and SECOND_OFFSET
    has_offset: bool = False

    @property
    def chunk_size(self) -> int:
        """The number of weights in a chunk."""
        return CHUNK_WORDS if self.is_float else 4 * CHUNK_WORDS

    @property
    def table_words(self) -> int:
        return len(self.table)

    @property
    def permute_table_words(self) -> int:
        return len(self.permute_table)


QUANT_TYPES: dict[str, QuantType] = {}


def quant_type(name: str, **properties: Any) -> Callable[[F], F]:
    """Registers the decorated unpack function as a quant type. The properties are fields of `QuantType`."""

    def register(unpack: F) -> F:
        QUANT_TYPES[name] = QuantType(name, unpack, **properties)
        return device(unpack)

    return register


@device
def load_table(*, quant: QuantType, threads: int) -> Words:
    """Copies the type's table to local memory, where a warp's scattered reads take a few cycles and not one each."""
    table = local_array(Words, quant.table_words or 4)
    if quant.permutes_without_table:
        if not has_byte_permute():
            copy_table(table, constant_table(quant.table), quant.table_words, threads=threads)
    elif quant.table:
        source = constant_table(quant.table)
        num_words = quant.table_words
        if quant.permute_table and has_byte_permute():
            source = constant_table(quant.permute_table)
            num_words = quant.permute_table_words
        copy_table(table, source, num_words, threads=threads)
    return table


@device
def copy_table(table: Words, source: Words, num_words: int, *, threads: int) -> None:
    for first in range(4 * thread_id(), num_words, 4 * threads):
        words = registers(Words, 4)
        load4(words, source + first)
        store4(table + first, words)
    barrier()


@device
def unpack_chunk(row: Bytes, chunk: int, table: Words, words: Words, factors: Floats, *, quant: QuantType) -> None:
    if quant.table:
        quant.unpack(row, chunk, words, factors, table)
    else:
        quant.unpack(row, chunk, words, factors)
