"""Strata and llama.cpp on the CPU, in turns, so that a noisy machine treats both alike."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import click

from benchmarks.loopback import serving

Speeds = tuple[float, float]  # tokens a second: prefill, decode
STRATA = [sys.executable, "-m", "strata"]


def time_strata(model: Path, threads: int, prompt: int, new: int) -> tuple[Speeds, int]:
    """Also returns the peak resident memory, in bytes."""
    sizes = f"--pool-workers {threads} --prompt-tokens {prompt} --new-tokens {new + 1} --runs 1 --spec 1".split()
    with subprocess.Popen(
        [*STRATA, "bench", model, "--device", "cpu", "--json", *sizes], stdout=subprocess.PIPE
    ) as run:
        assert run.stdout is not None
        report, usage = json.load(run.stdout), os.wait4(run.pid, 0)[2]
    return (report["prefill_per_second"], report["decode_per_second"]), usage.ru_maxrss * 1024


def time_llama(llama_bench: Path, model: Path, threads: int, prompt: int, new: int) -> Speeds:
    """It decodes after a prompt too, as Strata does."""

    def speed(sizes: str) -> float:
        command = [str(llama_bench), "-m", str(model), *f"-t {threads} -r 1 -o json {sizes}".split()]
        return float(json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))[0]["avg_ts"])

    return speed(f"-p {prompt} -n 0"), speed(f"-p 0 -n {new} -d {prompt}")


def time_until_ready(model: Path) -> float:
    began = time.perf_counter()
    with serving(str(model), {"device": "cpu"}):
        return time.perf_counter() - began


@click.command(help=__doc__)
@click.argument("llama_bench", type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path))
@click.argument("model", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--threads", default=2, show_default=True)
@click.option("--prompt-tokens", default=512, show_default=True)
@click.option("--new-tokens", default=128, show_default=True)
@click.option("--rounds", default=5, show_default=True)
def main(llama_bench: Path, model: Path, threads: int, prompt_tokens: int, new_tokens: int, rounds: int) -> None:
    ready, work = time_until_ready(model), (model, threads, prompt_tokens, new_tokens)
    turns = [(*time_strata(*work), time_llama(llama_bench, *work)) for _ in range(rounds)]
    for index, phase in enumerate(("prefill", "decode")):
        ours, theirs = [turn[0][index] for turn in turns], [turn[2][index] for turn in turns]
        ratios = sorted(a / b for a, b in zip(ours, theirs, strict=True))
        spread = f"{median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        click.echo(f"{phase:8} Strata {median(ours):7.1f}   llama.cpp {median(theirs):7.1f} tokens/s   {spread}")
    peak, size = max(turn[1] for turn in turns), model.stat().st_size
    click.echo(f"ready in {ready:.1f} s; peak memory {peak / 1e6:,.0f} MB, for a file of {size / 1e6:,.0f} MB")


if __name__ == "__main__":
    main()
