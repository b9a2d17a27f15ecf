"""Puts compiled kernels through the vendors' offline compilers, for GPUs that are not at hand."""

import re
import struct
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from kernels_gpu.catalog import Variant
from kernels_gpu.drivers.ptx import fit

OP_TYPE_FLOAT = 22


@dataclass(frozen=True)
class Report:
    error: str  # empty if it compiled
    spilled_bytes: int


def float_widths(spirv: bytes) -> set[int]:
    """Of the float types that a module declares."""
    words = struct.unpack(f"<{len(spirv) // 4}I", spirv)
    widths, at = set(), 5
    while at < len(words):
        if words[at] & 0xFFFF == OP_TYPE_FLOAT:
            widths.add(words[at + 2])
        at += words[at] >> 16
    return widths


def compile_for_intel(variant: Variant, device: str, ocloc: str = "ocloc") -> Report:
    """`device` is a name of ocloc's, such as acm-g10 (Arc A770), mtl or bmg."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.spv").write_bytes(variant.code())
        error, log = _run([ocloc, "compile", "-spirv_input", "-file", "kernel.spv", "-device", device], folder)
        binaries = b"".join(path.read_bytes() for path in Path(folder).glob("*.bin"))
    # New releases note spills in the binary's metadata; old ones only warn, and count registers of 32 bytes.
    noted = [int(size) for size in re.findall(rb"spill_size:\s+(\d+)", binaries)]
    warned = [32 * int(count) for count in re.findall(r"spilled around (\d+)", log)]
    return Report(error, max([0, *noted, *warned]))


def assemble_for_nvidia(variant: Variant, architecture: str, ptxas: str = "ptxas") -> Report:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_bytes(fit(variant, int(architecture.removeprefix("sm_"))))
        error, log = _run([ptxas, "--verbose", f"--gpu-name={architecture}", "kernel.ptx"], folder)
    return Report(error, sum(int(size) for size in re.findall(r"(\d+) bytes stack frame", log)))


def _run(command: list[str], folder: str) -> tuple[str, str]:
    done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=300)
    return (done.stdout.strip() or f"exit code {done.returncode}") if done.returncode else "", done.stdout
