"""A window is the unit of work: a batch of rows, each a token at a position of a sequence."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import groupby
from typing import Protocol, Self

from kernels_gpu.window import PAGE_SIZE
from strata.host_memory import Floats
from strata.image import ImageSpan
from strata.kv.formats import KvFormat
from strata.kv.pages import pages_for
from strata.kv.rings import pages_per_ring
from strata.kv.state import StatePart, Unit

# Windows of up to this many rows run the decode kernels, in which a row's bits do not depend on the other rows.
MAX_DECODE_ROWS = 32
SIZE_CLASSES = (1, 4, 8, 16, MAX_DECODE_ROWS, 64, 256, 1024, 2048)


class Tokens(Protocol):
    """The tokens of a sequence, of which only slices are read."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> Sequence[int]: ...


class Pass(Enum):
    """The part of a program that a window runs."""

    TARGET = auto()  # the model itself
    DRAFT = auto()  # its MTP head
    DRAFT_PREFILL = auto()  # its MTP head, only until that has appended its keys and values


@dataclass(frozen=True)
class Window:
    """A sequence's rows lie together, as a run of consecutive positions. The state holds just the positions before.

    A run may end in drafts. The sequence's next run starts after the accepted ones, and that commits them.
    """

    tokens: Sequence[int]
    sequence_ids: Sequence[int]
    positions: Sequence[int]
    outputs: Sequence[int]  # the rows that want logits
    pages: Mapping[int, Sequence[int]]  # each sequence's page table, which covers these rows too
    sequences: Mapping[int, Tokens]  # each sequence's known tokens, from position 0 on
    drafts: Mapping[int, int] = field(default_factory=dict)  # the number of drafts that end each sequence's run
    sources: Sequence[int] = ()  # for the MTP head: the row of the last window that each row follows
    wants_logits: bool = True  # Without logits, each output is the argmax and its probability.
    images: Mapping[int, Sequence[ImageSpan]] = field(default_factory=dict)  # all of each sequence's, in their order
    image_rows: Mapping[int, Floats] = field(default_factory=dict)  # They replace the embeddings from these rows on.

    @classmethod
    def of_sequence(
        cls, sequence: Sequence[int], pages: Sequence[int], outputs: int, start: int = 0, end: int | None = None
    ) -> Self:
        """Makes a window of sequence 0 from position `start` to `end`, whose last `outputs` rows want logits."""
        tokens = sequence[start:end]
        num_rows = len(tokens)
        return cls(
            tokens=tokens,
            sequence_ids=[0] * num_rows,
            positions=range(start, start + num_rows),
            outputs=range(num_rows - outputs, num_rows),
            pages={0: pages},
            sequences={0: sequence},
        )

    @property
    def forward_pass(self) -> Pass:
        if not self.sources:
            return Pass.TARGET
        return Pass.DRAFT if self.outputs else Pass.DRAFT_PREFILL

    def runs(self) -> list[range]:
        """Returns the rows of each sequence."""
        runs = []
        start = 0
        for _, rows in groupby(self.sequence_ids):
            runs.append(range(start, start + len(list(rows))))
            start = runs[-1].stop
        return runs

    def written_pages(self) -> set[int]:
        """Returns the pages of the KV cache that its rows go into."""
        rows = zip(self.sequence_ids, self.positions, strict=True)
        return {self.pages[sequence_id][position // PAGE_SIZE] for sequence_id, position in rows}

    def __len__(self) -> int:
        return len(self.tokens)


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The largest sizes that a stage is built to take."""

    rows: int  # in a window
    outputs: int  # in a window
    context: int  # the tokens of one sequence, which is also the size of the KV cache that all share
    vocab_size: int
    kv: KvFormat
    sequences: int = 1  # that run at once

    @property
    def pages(self) -> int:
        return pages_for(self.context)

    @property
    def size_classes(self) -> list[int]:
        """The row capacities that a program is lowered for."""
        return [size for size in SIZE_CLASSES if size < self.rows] + [self.rows]

    def size_class(self, rows: int) -> int:
        return next(size for size in self.size_classes if size >= rows)

    def min_rows(self, size_class: int) -> int:
        """Returns the rows of the smallest window in that size class."""
        return 1 + max((size for size in self.size_classes if size < size_class), default=0)

    def ring_pages(self, part: StatePart) -> int:
        """Returns the pages of the ring that each sequence has, for a part of a sliding layer's state."""
        return pages_per_ring(part.sliding_window, self.pages)

    def count_of(self, part: StatePart) -> int:
        """Returns how many units of that part a stage holds."""
        match part.unit:
            case Unit.PAGE:
                return self.pages
            case Unit.SEQUENCE:
                return self.sequences
            case Unit.RING_PAGE:
                return self.sequences * self.ring_pages(part)
