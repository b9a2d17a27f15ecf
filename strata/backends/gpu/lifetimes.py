"""Lets the values and the scratch of a prefill chunk share buffers wherever they are not needed at the same time."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from strata.graph.op import Value
from strata.graph.program import Program

Key = TypeVar("Key", bound=Hashable)

# An op's first launch may add up the terms of the op before, or run beside its last launch.
OVERLAPPING_OPS = 1


@dataclass(frozen=True)
class Use:
    """Says how much memory something needs, and from which op of the program to which."""

    words: int
    first_op: int
    last_op: int

    @property
    def mask(self) -> int:
        """Has a bit for each op that must leave the memory alone."""
        return (2 << self.last_op + OVERLAPPING_OPS) - (1 << self.first_op)


def lifetimes(program: Program) -> dict[Value, tuple[int, int]]:
    """Returns the indexes of each value's op and of its last reader, but not for values that outlast their pass."""
    index_of = {op: index for index, op in enumerate(program.ops)}
    spans = {}
    for op, index in index_of.items():
        if not (op.outlives_window or op.out.logit_rows_only):
            readers = program.readers(op.out)
            spans[op.out] = (index, index_of[readers[-1]] if readers else index)
    return spans


def share_buffers(uses: Mapping[Key, Use]) -> tuple[list[int], dict[Key, int]]:
    """Returns the words of each buffer, and each use's buffer. The largest use goes first, into the first free one."""
    sizes: list[int] = []
    busy_ops: list[int] = []
    buffer_of = {}
    for key, use in sorted(uses.items(), key=lambda item: -item[1].words):
        mask = use.mask
        buffer = next((index for index, busy in enumerate(busy_ops) if not busy & mask), len(sizes))
        if buffer == len(sizes):
            sizes.append(use.words)
            busy_ops.append(0)
        busy_ops[buffer] |= mask
        buffer_of[key] = buffer
    return sizes, buffer_of
