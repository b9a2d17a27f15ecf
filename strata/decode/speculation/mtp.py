"""Runs the multi-token prediction (MTP) head. Its row for a position takes the hidden state and the next token."""

import math
from collections.abc import Mapping, Sequence

from strata.kv.sequence import SequenceState
from strata.runtime.pipeline import Pipeline
from strata.runtime.runs import JoinedTokens, Run, build_window


def run_mtp(
    pipeline: Pipeline, target_runs: Sequence[Run], depths: Mapping[SequenceState, int], min_probability: float
) -> dict[SequenceState, list[int]]:
    """Appends the accepted rows of `target_runs` to the head's KV cache, and returns up to `depths` drafts for each.

    It must come straight after the window of those runs, whose hidden states it reads. Each draft after the first
    comes from the head's own last result, and the next call overwrites what those leave in its cache.
    """
    drafts: dict[SequenceState, list[int]] = {sequence: [] for sequence in depths}
    runs = [_first_run(run, wants_draft=run.sequence in depths) for run in target_runs]
    while runs:
        window = build_window(runs, wants_logits=False)
        results = pipeline.run_mtp(window).tolist()
        drafting_runs = [run for run in runs if run.num_outputs]
        runs = []
        for run, row, (token, probability) in zip(drafting_runs, window.outputs, results, strict=True):
            if not math.isfinite(probability) or probability < min_probability:
                continue
            sequence = run.sequence
            drafts[sequence].append(int(token))
            pipeline.prefetch(JoinedTokens(sequence.tokens, drafts[sequence]))
            if len(drafts[sequence]) < depths[sequence]:
                runs.append(Run(sequence, run.end, [int(token)], num_outputs=1, source_rows=[row]))
    return drafts


def _first_run(target_run: Run, wants_draft: bool) -> Run:
    """Returns the head's rows for the accepted positions of the target model's run."""
    sequence = target_run.sequence
    num_rows = sequence.num_computed - target_run.start
    next_tokens = sequence.tokens[target_run.start + 1 : sequence.num_computed + 1]
    if len(next_tokens) < num_rows:  # The request has ended without another token.
        next_tokens.append(0)
    source_rows = range(target_run.first_row, target_run.first_row + num_rows)
    return Run(sequence, target_run.start, next_tokens, num_outputs=1 if wants_draft else 0, source_rows=source_rows)
