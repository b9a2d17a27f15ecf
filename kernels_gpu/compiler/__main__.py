"""Rebuilds the kernels whose source has changed, and can check them for GPUs that are not at hand."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from os import cpu_count
from pathlib import Path

import click

from kernels_gpu.catalog import KERNELS, VARIANTS
from kernels_gpu.compiler.build import rebuild
from kernels_gpu.compiler.checks import assemble_for_nvidia, compile_for_intel


@click.command(help=__doc__)
@click.option("--environment", type=Path, default="build/kernel-compiler", show_default=True, help="Made if absent.")
@click.option("--only", default="", metavar="REGEX", help="Of the files to rebuild or check, such as few_Q4_K.ptx.")
@click.option("--check", default="", help="GPUs to compile for, such as acm-g10,mtl,bmg,sm_75. Reports spills.")
@click.option("--count", is_flag=True, help="For Intel, also report the instructions for each weight of an expert.")
@click.option("--ocloc", default="ocloc", help="Intel's offline compiler. Debian 12's knows only the A-series.")
@click.option("--ptxas", default="ptxas", help="NVIDIA's assembler.")
def main(environment: Path, only: str, check: str, count: bool, ocloc: str, ptxas: str) -> None:
    if count and all(gpu.startswith("sm_") for gpu in filter(None, check.split(","))):
        raise click.UsageError("--count needs an Intel GPU in --check, such as acm-g10.")
    rebuild(VARIANTS, environment, only)
    failed = False
    for gpu in filter(None, check.split(",")):
        if gpu.startswith("sm_"):
            target, compile_one = "ptx", partial(assemble_for_nvidia, architecture=gpu, ptxas=ptxas)
        else:
            target, compile_one = "spv", partial(compile_for_intel, device=gpu, ocloc=ocloc, counts=count)
        variants = [variant for variant in KERNELS[target].values() if re.search(only, variant.path.name)]
        with ThreadPoolExecutor(cpu_count()) as threads:
            reports = list(threads.map(compile_one, variants))
        for variant, report in zip(variants, reports, strict=True):
            if report.error or report.spilled_bytes:
                click.echo(f"{gpu}: {variant.name}: {report.error or f'spills {report.spilled_bytes} bytes'}")
            if report.first_input:
                weights = variant.constants["tile"].depth * variant.constants["form"].piece
                click.echo(f"{gpu}: {variant.name}: {report.first_input / weights:.2f} instructions a weight")
        compiled, spilling = sum(not report.error for report in reports), sum(bool(r.spilled_bytes) for r in reports)
        click.echo(f"{gpu}: {compiled} of {len(variants)} kernels compile, and {spilling} spill")
        failed |= compiled < len(variants)
    sys.exit(failed)


main()
