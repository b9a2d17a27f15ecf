"""The summary of a trace gives each microsecond of a window's launches to one kernel."""

import json

from click.testing import CliRunner

from benchmarks import timeline


def test_overlapping_launches_count_once_and_a_gap_counts_for_the_next(tmp_path):
    tracks = ["windows", "host thread", "kernels", "kernels, beside"]
    slices = [
        (0, "target", 0, 40),
        (1, "launching", 0, 3),
        (2, "route", 5, 10),
        (3, "shared", 8, 9),
        (2, "route", 20, 4),
    ]
    events = [{"ph": "X", "pid": 1, "tid": tid, "name": name, "ts": ts, "dur": dur} for tid, name, ts, dur in slices]
    events += [
        {"ph": "M", "pid": 1, "tid": tid, "name": "thread_name", "args": {"name": name}}
        for tid, name in enumerate(tracks)
    ]
    path = tmp_path / "trace.json"
    path.write_text(json.dumps({"traceEvents": events}))
    title, _, *rows = CliRunner().invoke(timeline.main, [str(path)]).output.strip().splitlines()
    assert title == "target: 40 µs"
    assert [row.split() for row in rows] == [["route", "2", "14", "3"], ["shared", "1", "2", "0"]]
