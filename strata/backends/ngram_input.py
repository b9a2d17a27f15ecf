"""The n-gram table's rows depend on token ids alone, so their reads begin before the window does."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from strata._native.backends.cpu.backend import Backend
from strata._native.backends.cpu.ngram import Hasher, LookUp
from strata._native.gguf.row_source import RowSource
from strata._native.runtime.executor import Step
from strata.gguf.tensor import Tensor
from strata.graph.ops.ngram_rows import NgramRows
from strata.graph.window import Tokens, Window


class NgramInput:
    """Works out which rows of the table a stage's window needs, and prefetches them."""

    def __init__(self, op: NgramRows, tables: Mapping[Tensor, RowSource], capacity: int) -> None:
        self._op = op
        self._table = tables[op.table]
        self._hasher = Hasher(op.hash)
        self._row_ids = np.zeros((capacity, len(op.hash.sizes)), np.int64)

    def expect(self, sequence: Tokens) -> None:
        """Prefetches for a token that was just sampled or drafted, so that the disk works until its window."""
        self._table.prefetch(self._hasher.rows(sequence, len(sequence) - 1, len(sequence))[0])

    def begin(self, window: Window) -> None:
        """Prefetches for the window, and for a prompt's next chunk, which the disk reads while this one is computed."""
        next_chunks = []
        for run in window.runs():
            sequence = window.sequences[window.sequence_ids[run.start]]
            start = window.positions[run.start]
            row_ids = self._hasher.rows(sequence, start, min(len(sequence), start + 2 * len(run)))
            self._row_ids[run.start : run.stop] = row_ids[: len(run)]
            next_chunks.append(row_ids[len(run) :])
        self._table.prefetch(np.concatenate([self._row_ids[: len(window)], *next_chunks], axis=None))

    def step(self, backend: Backend, out: NDArray[np.float32]) -> Step:
        """Returns the step that waits for the rows and dequantizes them into `out`."""
        return LookUp(backend, self._table, self._op.table.type.name, self._row_ids, out)
