"""The device memory that an op's kernels need between them, and nowhere after."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from kernels_gpu.drivers.base import Buffer
from kernels_gpu.sources.lib.operand import QUANT_BLOCK

WORD = 4  # the bytes of an int or a float


@dataclass(frozen=True)
class OperandBuffers:
    """Holds activations in both forms that matrices read: as floats, and as int8 codes with scales."""

    values: Buffer
    codes: Buffer
    scales: Buffer


@dataclass(frozen=True)
class ScratchNeeds:
    """A lowering declares these sizes, in words, and the memory plan counts them."""

    buffers: Mapping[str, int] = field(default_factory=dict)  # Later ops use the same memory.
    arrivals: int = 0  # Work-groups count themselves in these to find the last one, which resets the count.
    counters: int = 0  # These belong to the op alone, and are zero when a window begins.


@dataclass(frozen=True)
class Scratch:
    """Holds just the buffers that an op has declared, so that it cannot use one whose size nobody has counted."""

    buffers: Mapping[str, Buffer]
    counters: Buffer | None

    def __getitem__(self, name: str) -> Buffer:
        return self.buffers[name]

    def operand(self, name: str) -> OperandBuffers:
        return OperandBuffers(self[f"{name} values"], self[f"{name} codes"], self[f"{name} scales"])


def operand_words(name: str, num_values: int) -> dict[str, int]:
    """Returns the sizes of the buffers that `Scratch.operand` gives under this name."""
    return {
        f"{name} values": num_values,
        f"{name} codes": ceil_div(num_values, WORD),
        f"{name} scales": 2 * ceil_div(num_values, QUANT_BLOCK),
    }


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)
