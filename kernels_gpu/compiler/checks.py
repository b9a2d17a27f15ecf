"""Puts compiled kernels through the vendors' offline compilers, for GPUs that are not at hand."""

import os
import re
import struct
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE, STDOUT

from kernels_gpu.catalog import Variant
from kernels_gpu.drivers.ptx import fit

OP_TYPE_FLOAT = 22


@dataclass(frozen=True)
class Report:
    error: str  # empty if it compiled
    spilled_bytes: int
    first_input: int = 0  # instructions, for Intel. See `_count_first_input`


def float_widths(spirv: bytes) -> set[int]:
    """Of the float types that a module declares."""
    words = struct.unpack(f"<{len(spirv) // 4}I", spirv)
    widths, at = set(), 5
    while at < len(words):
        if words[at] & 0xFFFF == OP_TYPE_FLOAT:
            widths.add(words[at + 2])
        at += words[at] >> 16
    return widths


def compile_for_intel(variant: Variant, device: str, ocloc: str = "ocloc", counts: bool = False) -> Report:
    """`device` is a name of ocloc's, such as acm-g10 (Arc A770), mtl or bmg."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.spv").write_bytes(variant.code())
        dumping = (
            {"IGC_ShaderDumpEnable": "1", "IGC_DumpToCustomDir": folder} if counts and _is_counted(variant) else {}
        )
        error, log = _run([ocloc, "compile", "-spirv_input", "-file", "kernel.spv", "-device", device], folder, dumping)
        assembly = "".join(path.read_text() for path in Path(folder).glob("*_simd16_*.asm"))
        binaries = b"".join(path.read_bytes() for path in Path(folder).glob("*.bin"))
    # New releases note spills in the binary's metadata; old ones only warn, and count registers of 32 bytes.
    noted = [int(size) for size in re.findall(rb"spill_size:\s+(\d+)", binaries)]
    warned = [32 * int(count) for count in re.findall(r"spilled around (\d+)", log)]
    return Report(error, max([0, *noted, *warned]), _count_first_input(assembly) if assembly else 0)


def assemble_for_nvidia(variant: Variant, architecture: str, ptxas: str = "ptxas") -> Report:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_bytes(fit(variant, int(architecture.removeprefix("sm_"))))
        error, log = _run([ptxas, "--verbose", f"--gpu-name={architecture}", "kernel.ptx"], folder, {})
    return Report(error, sum(int(size) for size in re.findall(r"(\d+) bytes stack frame", log)))


def _is_counted(variant: Variant) -> bool:
    return variant.name.startswith(("expand_few", "contract_few")) and not variant.constants["form"].is_float


def _count_first_input(assembly: str) -> int:
    """In a turn of a product's loop, up to the branch around the second input."""
    lines = [line for line in assembly.splitlines() if line.strip() and not line.startswith("//")]
    product = next(place for place, line in enumerate(lines) if " dp4a " in line)
    targets = set(" ".join(lines[product:]).split())
    start = max(place for place, line in enumerate(lines[:product]) if line.endswith(":") and line[:-1] in targets)
    end = next(place for place in range(product, len(lines)) if re.search(r" (goto|jmpi|while)\b", lines[place]))
    return sum(not line.endswith(":") for line in lines[start:end])


def _run(command: list[str], folder: str, settings: dict[str, str]) -> tuple[str, str]:
    done = subprocess.run(
        command, cwd=folder, env=os.environ | settings, stdout=PIPE, stderr=STDOUT, text=True, timeout=300
    )
    return (done.stdout.strip() or f"exit code {done.returncode}") if done.returncode else "", done.stdout
