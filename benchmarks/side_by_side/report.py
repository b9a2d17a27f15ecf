"""Makes the tables of saved runs. A ratio or a share always comes from one run, and no measured row is left out."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import click

from benchmarks import chart
from benchmarks.side_by_side.engines import LlamaServer
from benchmarks.side_by_side.results import TOKENS, TOKENS_PER_SECOND, Figure, Measurement, RowResult, Run
from benchmarks.side_by_side.rows import SHARES

Cells = list[str]


def render(runs: Sequence[Run]) -> str:
    """Returns the tables in Markdown, with a description of each run below them."""
    peer_names = {run.peer_name for run in runs} or {LlamaServer.name}
    if len(peer_names) > 1:
        raise click.ClickException(f"These runs have different peers: {', '.join(sorted(peer_names))}.")
    blocks = [
        _table(runs, ["Strata", peer_names.pop(), "Ratio", "Peak VRAM, MiB"], _compared),
        _table(runs, ["Strata alone"], _alone),
        _table(runs, ["Strata", "Forecast", "Its error", "Launches in a token"], _forecasts),
        *(list(_describe(run, number)) for number, run in enumerate(runs, 1)),
    ]
    return "\n\n".join("\n".join(lines) for lines in blocks if lines) + "\n"


def page_with(page: str, runs: Sequence[Run]) -> str:
    """Returns the page with the table of these runs between its markers."""
    if any(run.is_trial or run.peer_name != LlamaServer.name for run in runs):
        raise click.ClickException("The docs take only full-size runs beside llama.cpp.")
    before, _, after = chart.split_page(page)
    table = render(runs) if runs else ""
    return f"{before}{chart.BEGIN}\n{table}{chart.END}{after}"


def update_docs(runs: Sequence[Run], page_path: Path, chart_path: Path) -> None:
    page = page_with(page_path.read_text(), runs)
    page_path.write_text(page)
    chart_path.write_text(chart.draw(page))


def format_value(value: float, unit: str) -> str:
    if value >= 100 or unit == TOKENS:
        return f"{value:,.0f}"
    if value >= 10:
        return f"{value:.1f}"
    return f"{value:.2f}"


def failure_of(row: RowResult, peer_name: str) -> str | None:
    """Says why a row has no ratio, or no figure if it is Strata's alone. It returns None if all went well."""
    sides = [("Strata", row.strata)] if row.is_alone else [("Strata", row.strata), (peer_name, row.peer)]
    for name, measurement in sides:
        if measurement is None:
            return f"the run ended before {name} had its turn"
        if measurement.error:
            return f"{name} failed: {measurement.error.splitlines()[0].rstrip(':.')}"
    return None


def _table(runs: Sequence[Run], value_columns: Cells, rows_of: Callable[[Run], Iterator[Cells]]) -> list[str]:
    """Returns the lines of a table, and none if it has no rows. Of a setup's workload, it has the last run."""
    latest = {
        (setup, workload): [setup, workload, *values, str(number)]
        for number, run in enumerate(runs, 1)
        for setup, workload, *values in rows_of(run)
    }
    if not latest:
        return []
    table = sorted(latest.values(), key=lambda cells: cells[0])
    columns = ["Stand-in, VRAM", "Workload", *value_columns, "Run"]
    heading, *body = (f"| {' | '.join(cells)} |" for cells in [columns, *table])
    return [heading, "|---" * len(columns) + "|", *body]


def _compared(run: Run) -> Iterator[Cells]:
    for row in run.rows:
        if not (row.strata and row.peer) or row.strata.error or row.peer.error:
            continue
        for ours, theirs in zip(row.strata.figures, row.peer.figures, strict=True):
            values = [format_value(ours.value, ours.unit), format_value(theirs.value, theirs.unit)]
            yield [row.setup, _workload(ours), *values, _ratio(ours, theirs), _vram(row.strata, row.peer)]


def _alone(run: Run) -> Iterator[Cells]:
    """Yields the rows that have no peer, and the shares."""
    measured = {row.name: (row, row.strata.figures) for row in run.rows if row.strata and row.strata.figures}
    for row, figures in measured.values():
        if row.is_alone:
            yield from ([row.setup, _workload(figure), format_value(figure.value, figure.unit)] for figure in figures)
    for share in SHARES:
        if share.row in measured and share.base_row in measured:
            row, (figure,) = measured[share.row]
            _, (base,) = measured[share.base_row]
            yield [row.setup, share.label, share.format.format(figure.value / base.value)]


def _forecasts(run: Run) -> Iterator[Cells]:
    for row in run.rows:
        if not (row.strata and row.strata.expected):
            continue
        launches = row.strata.expected["launches"]
        for figure in row.strata.figures:
            if figure.forecast:
                values = [format_value(figure.value, figure.unit), format_value(figure.forecast, figure.unit)]
                error = f"{figure.forecast / figure.value - 1:+.0%}"
                yield [row.setup, figure.label, *values, error, f"{launches:,}" if launches else ""]


def _workload(figure: Figure) -> str:
    return figure.label if figure.unit in (TOKENS_PER_SECOND, TOKENS) else f"{figure.label}, in seconds"


def _ratio(ours: Figure, theirs: Figure) -> str:
    """Above 1, Strata is the better. The range is that of the single requests, which had the same prompts."""

    def advantage(our_value: float, their_value: float) -> float:
        if ours.unit == TOKENS_PER_SECOND:
            return our_value / their_value
        return their_value / our_value

    ratio = advantage(ours.value, theirs.value)
    text = f"{ratio:.2f}×"
    if ratio < 1:
        text = f"**{text}**"
    per_request = sorted(map(advantage, ours.samples, theirs.samples))
    if len(per_request) > 1:
        text += f" ({per_request[0]:.2f} to {per_request[-1]:.2f})"
    return text


def _vram(ours: Measurement, theirs: Measurement) -> str:
    if ours.peak_vram_mib is None or theirs.peak_vram_mib is None:
        return ""
    return f"{ours.peak_vram_mib:,}; {theirs.peak_vram_mib:,}"


def _describe(run: Run, number: int) -> Iterator[str]:
    machine = run.machine
    kind = "A trial, whose figures mean nothing. " if run.is_trial else ""
    yield f"**Run {number}**, {run.started}. {kind}Strata {run.strata_version}; {run.peer_name} {run.peer_version}."
    yield f"{machine.gpu or 'No NVIDIA GPU'}; {machine.num_cpus} CPUs ({machine.cpu}); {machine.ram_gib} GiB of RAM."
    for row in run.rows:
        failure = failure_of(row, run.peer_name)
        if failure:
            yield f"`{row.name}` has no {'figure' if row.is_alone else 'ratio'}, since {failure}."
        if row.strata and row.strata.figures and row.strata.disk_bytes:
            yield f"`{row.name}` read {row.strata.disk_bytes / 1e9:,.1f} GB from the disk in {row.strata.seconds:g} s."
        if row.strata and row.strata.forecast_error:
            yield f"`{row.name}` has no forecast: {row.strata.forecast_error.splitlines()[0]}"
    if run.skipped:
        yield f"There was no time for {', '.join(f'`{name}`' for name in run.skipped)}."
