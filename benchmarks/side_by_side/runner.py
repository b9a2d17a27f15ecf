"""Runs the setups: for each, first Strata and then the peer, never both at once."""

import shlex
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import click

from benchmarks.loopback import Server
from benchmarks.side_by_side import disk, results
from benchmarks.side_by_side.budget import Budget, estimate
from benchmarks.side_by_side.engines import Engine
from benchmarks.side_by_side.machine import Gpu
from benchmarks.side_by_side.report import format_value
from benchmarks.side_by_side.results import Figure, Measurement, RowResult, Run
from benchmarks.side_by_side.rows import Row, Setup
from benchmarks.side_by_side.standins import Standins
from benchmarks.side_by_side.workloads import Session, warm_up
from benchmarks.standin import projector_path

COLD_START_SECONDS = 20  # a first start may wait for the disk, and for the driver to compile kernels
FAILURES = (click.ClickException, OSError)  # the errors of `requests` are OSErrors


@dataclass
class Runner:
    """Fills in `run`, and saves it to `out` after every measurement. A failure is recorded, and the run goes on."""

    strata: Engine
    peer: Engine
    standins: Standins
    budget: Budget
    gpu: Gpu | None
    run: Run
    out: Path

    def run_setup(self, setup: Setup) -> None:
        engines = (self.strata, self.peer)
        rows = self.budget.rows_that_fit(setup, engines)
        for row in setup.rows:
            if row not in rows:
                self.run.skipped.append(setup.name_of(row))
                self._say(f"{setup.name_of(row)}: SKIPPED, for lack of time")
        model = self.standins.path(setup)
        model_bytes = model.stat().st_size if model.exists() else 0
        row_results = {
            row: RowResult(setup.name_of(row), setup.label, model_bytes, is_alone=not self.peer.takes(row))
            for row in rows
        }
        self.run.rows += row_results.values()
        began = time.monotonic()

        measured: dict[Row, Measurement] = {}
        for row, measurement in self._measure(self.strata, setup, rows):
            row_results[row].strata = measurement
            self._report(self.strata.name, setup.name_of(row), measurement)
            if not measurement.error:
                measured[row] = measurement
        self._add_forecasts(setup, measured)

        rows_for_peer = list(filter(self.peer.takes, measured))
        num_complete = len(measured) - len(rows_for_peer)
        for row, measurement in self._measure(self.peer, setup, rows_for_peer):
            row_results[row].peer = measurement
            self._report(self.peer.name, setup.name_of(row), measurement)
            if not measurement.error:
                num_complete += 1

        if num_complete == len(rows):  # a failure says nothing about the machine's speed
            self.budget.record(estimate(setup, rows, engines), time.monotonic() - began)
        results.save(self.run, self.out)

    def _add_forecasts(self, setup: Setup, measured: dict[Row, Measurement]) -> None:
        """Puts beside each decode speed what `strata plan` expects with the same flags. A failure costs only that."""
        seconds = self.budget.time_limit(self.strata.forecast_seconds)
        forecast = cache(partial(self.strata.forecast, self.standins.path(setup), seconds=seconds))
        key = "drafted_per_second" if setup.uses_mtp else "decode_per_second"
        for row, measurement in measured.items():
            for figure in measurement.figures:
                if figure.depth is None:
                    continue
                try:
                    measurement.expected = forecast(self._with_projector(setup, measurement.flags), figure.depth)
                except FAILURES as error:
                    measurement.forecast_error = str(error)
                    self._say(f"{setup.name_of(row)}: NO FORECAST: {error}")
                    return
                if measurement.expected:
                    figure.forecast = measurement.expected[key]

    def _measure(self, engine: Engine, setup: Setup, rows: Sequence[Row]) -> Iterator[tuple[Row, Measurement]]:
        """Measures the rows, with one server for all that have the same flags."""
        rows_by_flags: dict[str, list[Row]] = {}
        for row in rows:
            rows_by_flags.setdefault(engine.flags(setup, row), []).append(row)
        for flags, pending in rows_by_flags.items():
            while pending:
                yield from self._serve(engine, setup, flags, pending)

    def _serve(self, engine: Engine, setup: Setup, flags: str, pending: list[Row]) -> Iterator[tuple[Row, Measurement]]:
        """Starts a server, and takes rows from `pending` until one fails, which may leave the server stuck."""
        with ExitStack() as stack:
            began = time.monotonic()
            try:
                server = self._start(stack, engine, setup, flags)
            except FAILURES as error:
                while pending:
                    yield pending.pop(0), Measurement(flags, error=str(error))
                return
            start_seconds = time.monotonic() - began
            while pending:
                row = pending.pop(0)
                measurement = Measurement(flags, start_seconds=round(start_seconds, 1))
                self._run_row(engine, server, setup, row, measurement)
                yield row, measurement
                if measurement.error:
                    return

    def _start(self, stack: ExitStack, engine: Engine, setup: Setup, flags: str) -> Server:
        model = self.standins.path(setup)
        if not model.exists():
            raise FileNotFoundError(f"The stand-in {model} is missing.")
        if self.budget.remaining <= 0:
            raise TimeoutError("The run's time is up.")
        flags = self._with_projector(setup, flags)
        self._say(f"{setup.name}: starting {engine.name} with {flags}")
        if self.gpu:
            stack.enter_context(self.gpu.watching())
        if setup.ram_budget:
            stack.enter_context(disk.dropping_pages(model))
        cold_start_seconds = setup.start_seconds + COLD_START_SECONDS
        server = stack.enter_context(engine.start(model, flags, self.budget.time_limit(cold_start_seconds)))
        try:
            warm_up(self._session(engine, server, setup, cold_start_seconds), setup.warm_up_tokens)
        except FAILURES as error:
            raise click.ClickException(f"The warm-up failed: {error}\n{server.log_tail()}") from error
        return server

    def _with_projector(self, setup: Setup, flags: str) -> str:
        if setup.uses_projector and "--no-mmproj" not in flags.split():  # Both engines have these two flags.
            return f"{flags} --mmproj {shlex.quote(str(projector_path(self.standins.path(setup))))}"
        return flags

    def _run_row(self, engine: Engine, server: Server, setup: Setup, row: Row, into: Measurement) -> None:
        session = self._session(engine, server, setup, engine.estimated_seconds(row))
        began = time.monotonic()
        try:
            if setup.ram_budget:
                figures, into.disk_bytes = _run_from_disk(row, session, server, setup.ram_budget)
            else:
                figures = row.workload(session)
            into.drafts_offered = sum(timing.drafts_offered for timing in session.timings)
            into.drafts_accepted = sum(timing.drafts_accepted for timing in session.timings)
            _check_drafts(
                setup, into.drafts_offered, has_decoded=any(timing.new_tokens > 1 for timing in session.timings)
            )
            if self.gpu:
                into.peak_vram_mib = self.gpu.peak_mib()
            into.figures = figures
        except FAILURES as error:
            into.error = f"{error}\n{server.log_tail()}"
        into.seconds = round(time.monotonic() - began, 1)

    def _session(self, engine: Engine, server: Server, setup: Setup, estimated_seconds: float) -> Session:
        deadline = time.monotonic() + self.budget.time_limit(estimated_seconds)
        return Session(server.url, self.standins.ring, deadline, self.standins.shrink, engine.route_for_ids(setup))

    def _report(self, engine_name: str, row_name: str, measurement: Measurement) -> None:
        results.save(self.run, self.out)
        outcome = f"FAILED: {measurement.error}" if measurement.error else _in_words(measurement.figures)
        self._say(f"{row_name}, {engine_name}: {outcome}")

    def _say(self, text: str) -> None:
        click.echo(f"[{self.budget.elapsed:4.0f} s] {text}")


def _run_from_disk(row: Row, session: Session, server: Server, ram_budget: int) -> tuple[list[Figure], int]:
    """Returns the row's figures, and the bytes that it has read from the disk."""
    before = disk.Usage.of(server.process)
    figures = row.workload(session)
    try:
        return figures, disk.check_reads(before, disk.Usage.of(server.process), ram_budget)
    except click.ClickException as error:
        raise click.ClickException(f"{error.message} So this does not count: {_in_words(figures)}") from error


def _in_words(figures: Sequence[Figure]) -> str:
    return "; ".join(f"{figure.label} {format_value(figure.value, figure.unit)} {figure.unit}" for figure in figures)


def _check_drafts(setup: Setup, num_drafts: int, has_decoded: bool) -> None:
    """A row's label must be true of both engines."""
    if setup.uses_mtp and has_decoded and not num_drafts:
        raise click.ClickException("The server offered no drafts in a row with MTP.")
    if num_drafts and not setup.uses_mtp:
        raise click.ClickException(f"The server offered {num_drafts} drafts in a row without drafts.")
