"""Adds up a trace of `strata bench --timeline` by kernel, for each window. Where launches overlap, the first counts."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TextIO

import click

from strata.cli.bench.timeline import KERNELS, WINDOWS, TraceEvent


@dataclass
class Total:
    """Holds one kernel's share of a window, in microseconds."""

    launches: int = 0
    running: float = 0
    idle_before: float = 0


def windows(events: Sequence[TraceEvent]) -> list[tuple[TraceEvent, list[TraceEvent]]]:
    """Returns each window with its launches, which follow it in the trace."""
    tracks = {(event["pid"], event["tid"]): event["args"]["name"] for event in events if event["name"] == "thread_name"}
    found: list[tuple[TraceEvent, list[TraceEvent]]] = []
    for event in events:
        track = tracks[event["pid"], event["tid"]] if event["ph"] == "X" else ""
        if track == WINDOWS:
            found.append((event, []))
        elif track.startswith(KERNELS):
            found[-1][1].append(event)
    return found


def totals_by_kernel(launches: Sequence[TraceEvent]) -> dict[str, Total]:
    totals: dict[str, Total] = defaultdict(Total)
    busy_until = min((launch["ts"] for launch in launches), default=math.inf)
    for launch in launches:
        start, end = launch["ts"], launch["ts"] + launch["dur"]
        total = totals[launch["name"]]
        total.launches += 1
        total.running += max(0, end - max(start, busy_until))
        total.idle_before += max(0, start - busy_until)
        busy_until = max(busy_until, end)
    return totals


@click.command(help=__doc__)
@click.argument("file", type=click.File())
def main(file: TextIO) -> None:
    for window, launches in windows(json.load(file)["traceEvents"]):
        click.echo(f"\n{window['name']}: {window['dur']:,.0f} µs")
        click.echo(f"  {'Kernel':40}{'Launches':>9}{'Running, µs':>13}{'Idle before':>13}")
        totals = totals_by_kernel(launches)
        for name, total in sorted(totals.items(), key=lambda item: -item[1].running - item[1].idle_before):
            click.echo(f"  {name:40}{total.launches:9}{total.running:13,.0f}{total.idle_before:13,.0f}")


if __name__ == "__main__":
    main()
