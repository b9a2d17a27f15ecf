"""The side-by-side command treats both engines alike, survives their failures, and reports what it saved."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from benchmarks import chart, loopback
from benchmarks.client import Ring, Timing
from benchmarks.side_by_side import __main__ as command
from benchmarks.side_by_side import budget, disk, results, standins, workloads
from benchmarks.side_by_side.engines import THIS_CHECKOUT, LlamaServer, Strata
from benchmarks.side_by_side.report import page_with, render, update_docs
from benchmarks.side_by_side.results import Figure, Machine, Measurement, RowResult, Run
from benchmarks.side_by_side.rows import SETUPS, select
from benchmarks.standin import MODELS, Sizes
from benchmarks.standin.sizes import IMAGE_TOKEN


class FakeStrata(LlamaServer):
    def takes(self, row):
        return True

    def flags(self, setup, row):
        return super().flags(setup, row) + " --spec-type draft-mtp" * setup.uses_mtp

    def forecast(self, model, flags, depth, seconds):
        if "--no-plan" in flags:
            raise click.ClickException("strata plan failed")
        return {"decode_per_second": 40, "drafted_per_second": 60, "launches": depth}


@pytest.fixture
def fakes(tmp_path, monkeypatch):
    """Runs the command with a fake server for each engine, and returns its result and the saved run."""
    program = tmp_path / "llama-server"
    program.write_text(f'#!/bin/sh\nexec {sys.executable} -S {Path(__file__).with_name("fake_llama_server.py")} "$@"\n')
    program.chmod(0o755)
    for model in MODELS:
        (tmp_path / f"standin-{model}-trial.gguf").touch()
    for prefix in ("", "mmproj-"):
        (tmp_path / f"{prefix}standin-flash-next-images-trial.gguf").touch()
    monkeypatch.setattr(command, "Strata", lambda checkout, flags: FakeStrata(program, flags))
    monkeypatch.setattr(loopback, "POLL_SECONDS", 0.02)

    def run(*flags):
        out = tmp_path / "out.json"
        common = ["run", "--peer", program, "--models", tmp_path, "--out", out, "--trial"]
        result = CliRunner().invoke(command.main, list(map(str, [*common, *flags])), catch_exceptions=False)
        return result, results.load(out)

    return run


def test_every_row_runs_and_both_engines_get_the_same_requests(fakes, tmp_path):
    rows = {setup.name_of(row): row for setup in SETUPS for row in setup.rows if not row.is_alone}
    records = "--strata-flags", f"--record {tmp_path}/ours", "--peer-flags", f"--record {tmp_path}/theirs"
    result, run = fakes("--rows", ",".join(rows), *records)
    assert result.exit_code == 0, result.output
    assert [row.name for row in run.rows] == list(rows)
    assert all(row.strata.figures and row.peer.figures for row in run.rows) and run.peer_version == "7 (fake)"
    ours, theirs = ((tmp_path / name).read_text().splitlines() for name in ("ours", "theirs"))
    assert sorted(line for line in ours if "start" not in json.loads(line)) == sorted(
        line for line in theirs if "start" not in json.loads(line)
    )
    num_with_own_flags = sum(row.llama_flags is not None for row in rows.values())
    num_setups = len(select(list(rows)))
    assert sum("start" in json.loads(line) for line in theirs) == num_setups + num_with_own_flags
    text = render([run])
    assert "| Qwen3-30B, all resident | decode after 32,000 | 50.0 | 40.0 | -20% | 2,000 | 1 |" in text
    assert "| Flash-Next, 12 GiB, MTP | decode, sampled | 50.0 | 60.0 | +20% | 32 | 1 |" in text


def test_only_a_row_that_decodes_must_have_drafts(fakes, monkeypatch):
    monkeypatch.delattr(FakeStrata, "flags")  # Its own would make the fake server offer drafts.
    _, run = fakes("--rows", "flash-8g")
    prefill, decode = (row.strata for row in run.rows)
    assert prefill.figures and "offered no drafts" in decode.error


def test_a_table_has_the_last_run_of_a_workload():
    text = render([saved_run("s", [111], [1]), saved_run("s", [222], [1])])
    assert "| 222 |" in text and "| 111 |" not in text


def test_a_row_of_strata_alone_spares_llama_server_and_survives_a_failed_forecast(fakes, tmp_path):
    flags = "--strata-flags", "--no-plan", "--peer-flags", f"--record {tmp_path}/theirs"
    result, run = fakes("--rows", "flash-8g,flash-resident-mtp/*-client*", *flags)
    assert result.exit_code == 0 and not (tmp_path / "theirs").exists(), result.output
    one, four = (row.strata.figures[0].value for row in run.rows[2:])
    assert f"| 4 clients against 1 | {four / one:.2f}× | 1 |" in result.output
    assert "| Flash-Next, 8 GiB, MTP | prefill of 4,096 | 1,000 | 1 |" in result.output
    assert "`flash-8g/decode` has no forecast: strata plan failed" in result.output


@pytest.mark.parametrize("fault", ["none", "reread"])
def test_a_row_with_a_ram_budget_has_a_figure_only_if_its_reads_reach_the_disk(fakes, tmp_path, fault):
    if not disk.is_on_disk(tmp_path):
        pytest.skip("The temporary folder is not on a disk.")
    (tmp_path / "standin-flash-next-trial.gguf").write_bytes(os.urandom(2**22))  # which leaves it in the page cache
    result, run = fakes("--rows", "flash-12g-disk", "--disk", tmp_path, "--strata-flags", f"--fault {fault}")
    measurement = run.rows[0].strata
    if fault == "none":
        assert result.exit_code == 0 and measurement.figures and measurement.disk_bytes >= 2**21
    else:
        assert result.exit_code == 1 and not measurement.figures and "came from the disk" in measurement.error


def test_ram_is_no_disk_and_a_server_may_not_exceed_its_budget(tmp_path):
    flags = ["--peer", THIS_CHECKOUT, "--rows", "flash-12g-disk", "--out", tmp_path / "out.json", "--disk", "/dev/shm"]
    result = CliRunner().invoke(command.main, ["run", *map(str, flags), "--trial"])
    assert result.exit_code == 2 and "Give another --disk" in result.output
    with pytest.raises(click.ClickException, match="more than its budget"):
        disk.check_reads(disk.Usage(0, 0, 0), disk.Usage(100, 100, 2**31), ram_budget=2**30)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("miscount", "WRONG OUTPUT"),
        ("cache", "prefilled 1 tokens of a fresh prompt"),
        ("drafts", "drafts in a row without drafts"),
        ("crash", "Connection aborted"),
    ],
)
def test_a_failed_row_has_no_ratio_and_the_next_one_runs(fakes, fault, message):
    result, run = fakes("--rows", "30b-resident/prefill,30b-resident/decode", "--peer-flags", f"--fault {fault}")
    failed, passed = run.rows
    assert result.exit_code == 1 and message in failed.peer.error and not failed.peer.figures and passed.peer.figures
    assert "| prefill" not in render([run]) and "`30b-resident/prefill` has no ratio" in render([run])


def test_each_image_is_new_and_an_engine_that_makes_fewer_rows_gets_no_ratio(fakes, tmp_path):
    flags = "--strata-flags", f"--record {tmp_path}/ours", "--peer-flags", "--fault shrink"
    result, run = fakes("--rows", "images-cpu/image", *flags)
    images = [line for line in (tmp_path / "ours").read_text().splitlines() if "image_url" in line]
    assert len(set(images)) == 4 and len(run.rows[0].strata.figures[0].samples) == 3
    assert result.exit_code == 1 and "40 rows of a fresh image, not 80" in run.rows[0].peer.error


def test_a_hang_is_given_up_under_a_budget(fakes, monkeypatch):
    monkeypatch.setattr(budget, "HANG_MARGIN_SECONDS", 0)
    _, run = fakes("--rows", "30b-resident/prefill,35b-8g/decode", "--budget", 500, "--peer-flags", "--fault hang")
    assert "timed out" in run.rows[0].peer.error and run.rows[1].peer.figures


def test_the_peer_is_spared_a_row_that_strata_failed(fakes):
    result, run = fakes("--rows", "35b-8g", "--strata-flags", "--fault start")
    assert result.exit_code == 1 and len(run.rows) == 2
    assert all("out of memory" in row.strata.error and row.peer is None for row in run.rows)


def test_a_row_that_does_not_fit_the_budget_runs_on_neither_engine(fakes):
    result, run = fakes("--rows", "flash-131k,30b-resident/long,30b-resident/prefill", "--budget", 30)
    assert result.exit_code == 0 and [row.name for row in run.rows] == ["30b-resident/prefill"]
    assert run.skipped == ["flash-131k/long", "30b-resident/long"]


def test_saved_results_are_not_overwritten(fakes):
    _, first = fakes("--rows", "35b-8g/decode")
    result, second = fakes("--rows", "35b-8g/long")
    assert result.exit_code == 2 and second == first


def test_an_unknown_row_is_refused():
    with pytest.raises(click.UsageError, match="No row matches 'flash-12g/none'"):
        select(["flash-12g/none"])


def test_two_checkouts_of_strata_count_through_a_stand_in_that_the_command_writes(tmp_path):
    small = "--device cpu --pool-workers 1 --max-context 256"
    flags = ["--peer", THIS_CHECKOUT, "--models", tmp_path, "--out", tmp_path / "out.json", "--trial"]
    flags += ["--rows", "35b-8g/decode", "--strata-flags", small, "--peer-flags", small]
    result = CliRunner().invoke(command.main, ["run", *map(str, flags)])
    (tmp_path / "standin-qwen3.5-35b-trial.gguf").unlink()
    assert result.exit_code == 0 and "| Strata | Baseline |" in result.output, result.output
    assert result.output.count("| Qwen3.5-35B, 8 GiB | decode |") == 2  # beside the peer, and beside the forecast


def test_stand_ins_that_do_not_fit_together_take_turns_and_only_the_runs_own_are_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(standins, "ProcessPoolExecutor", lambda count, context: ThreadPoolExecutor(count))
    monkeypatch.setattr(standins, "write_standin", lambda path, model, **sizes: path.write_text(str(sizes)))
    (tmp_path / "standin-qwen3-8b.gguf").write_text("the user's")
    setups = select(["8b-resident", "oss-12g", "flash-12g"])
    seen = [
        {path.stem.removeprefix("standin-"): path.read_text() for path in tmp_path.iterdir()}
        for _ in standins.Standins(tmp_path, tmp_path / "disk", is_trial=False).provide(setups)
    ]
    first = {"qwen3-8b": "the user's", "gpt-oss-120b-24-layers": "{'layers': 24}"}
    assert seen == [first, first, {"qwen3-8b": "the user's", "flash-next": "{}"}]


class Recorder(workloads.Session):
    """Keeps each request with its reply, and answers as a server with a perfect prefix cache would."""

    def __init__(self):
        super().__init__("", Ring(Sizes.ring), deadline=0)
        self.conversations = []

    def ask(self, prompt, num_new, sampling, cache_prompt):
        num_cached = 0
        if cache_prompt:
            num_cached = max((common_length(prompt, known) for known in self.conversations), default=0)
        self.conversations.append(prompt + self.ring.ids(prompt[-1] + 1, num_new))
        self.timings.append(Timing(prompt[0], len(prompt) - num_cached, 1, 1, 1, 0, 0))
        return self.timings[-1]

    def show(self, png, num_rows):
        self.conversations.append([IMAGE_TOKEN] * (num_rows + workloads.TOKENS_AROUND_IMAGE + 1))


def common_length(left, right):
    return next((at for at, (a, b) in enumerate(zip(left, right, strict=False)) if a != b), min(len(left), len(right)))


def test_the_agent_needs_32100_tokens_prefilled_and_fits_its_context():
    session = Recorder()
    _, prefilled = workloads.agent(session)
    assert prefilled.samples == [32_100] and len(session.conversations) == 24
    assert max(map(len, session.conversations)) < 32_768


@pytest.mark.parametrize("setup", SETUPS, ids=lambda setup: setup.name)
def test_no_row_repeats_itself_where_context_drafts_are_on_or_exceeds_the_peers_context(setup):
    for row in setup.rows:
        session = Recorder()
        row.workload(session)
        on_ring = [[token for token in tokens if token >= 1024] for tokens in session.conversations]
        repeats = any(len(set(tokens)) < len(tokens) for tokens in on_ring)
        flags = Strata(THIS_CHECKOUT, "").flags(setup, row)
        assert not repeats or "--suffix-draft 0" in flags or "--spec 1" in flags
        if row.is_alone:
            continue
        peer_flags = LlamaServer(Path(), "").flags(setup, row).split()
        assert max(map(len, session.conversations)) < int(peer_flags[peer_flags.index("-c") + 1])


def saved_run(unit, ours, theirs, is_trial=False):
    sides = [Measurement("", [Figure("work", unit, samples)], peak_vram_mib=12_000) for samples in (ours, theirs)]
    machine = Machine("Xeon", 16, 128, "H100", "Linux")
    return Run("today", machine, "abc", "llama.cpp", "def", is_trial, [RowResult("a/b", "Model", 1, *sides)])


def test_merged_runs_keep_their_own_ratios_and_a_loss_stands_out(tmp_path):
    runs = [saved_run("tokens/s", [100, 300], [100, 100]), saved_run("s", [4], [1])]
    page, svg = tmp_path / "page.md", tmp_path / "chart.svg"
    page.write_text(f"before\n{chart.BEGIN}\nstale\n{chart.END}\nafter\n")
    update_docs(runs, page, svg)
    text = page.read_text()
    assert "| Model | work | 200 | 100 | 2.00× (1.00 to 3.00) | 12,000; 12,000 | 1 |" in text
    assert "| Model | work, in seconds | 4.00 | 1.00 | **0.25×** | 12,000; 12,000 | 2 |" in text
    assert text.startswith("before\n") and text.endswith("\nafter\n") and "stale" not in text
    assert [bar.ratio for bar in chart.rows(text)] == [2, 0.25] and svg.read_text().count(chart.ORANGE) == 1


def test_a_trial_stays_out_of_the_docs():
    with pytest.raises(click.ClickException, match="only full-size runs"):
        page_with(chart.PAGE.read_text(), [saved_run("s", [1], [1], is_trial=True)])


def test_the_published_table_is_that_of_the_saved_runs():
    runs = [results.load(path) for path in sorted(command.PUBLISHED.glob("*.json"))]
    page = chart.PAGE.read_text()
    assert page == page_with(page, runs), "Run python -m benchmarks.side_by_side report --docs"
