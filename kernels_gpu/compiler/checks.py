"""Puts compiled kernels through the vendors' offline compilers, for GPUs that are not at hand."""

import os
import re
import shutil
import struct
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE, STDOUT

from kernels_gpu.catalog import Variant
from kernels_gpu.drivers.cuda.ptx import fit
from kernels_gpu.tuning import generation_of

SPIRV_HEADER_WORDS = 5
OP_TYPE_FLOAT = 22


@dataclass(frozen=True)
class Report:
    """What an offline compiler made of one kernel."""

    error: str  # empty if it compiled
    spilled_bytes: int
    shared_bytes: int = 0  # of a work-group, for NVIDIA
    # These two are for Intel, and describe the `_gemv_loop` of the quantized experts' kernels.
    loop_instructions: int = 0
    loop_loads: tuple[int, ...] = ()


def float_widths(spirv: bytes) -> set[int]:
    """Returns the widths, in bits, of the float types that a SPIR-V module declares."""
    words = struct.unpack(f"<{len(spirv) // 4}I", spirv)
    widths = set()
    position = SPIRV_HEADER_WORDS
    while position < len(words):
        num_words, opcode = divmod(words[position], 1 << 16)
        if opcode == OP_TYPE_FLOAT:
            widths.add(words[position + 2])
        position += num_words
    return widths


def compile_for_intel(variant: Variant, device: str, ocloc: str = "ocloc") -> Report:
    """Compiles a kernel for a device that ocloc knows, such as acm-g10 (Arc A770), mtl or bmg."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.spv").write_bytes(variant.code())
        command = [ocloc, "compile", "-spirv_input", "-file", "kernel.spv", "-device", device]
        error, _ = _run(command, folder, {"IGC_ShaderDumpEnable": "1", "IGC_DumpToCustomDir": folder})
        attempts = [path.read_text() for path in Path(folder).glob(f"*_simd{variant.sub_group_size}_*.asm")]
    if error or not attempts:
        return Report(error or "ocloc has written no assembly", spilled_bytes=0)
    # Only the assembly tells of every spill: old releases warn of large ones alone. After a large one the compiler
    # tries again with other settings, and keeps the better result.
    assembly = min(attempts, key=_spilled_bytes)
    if not _is_quantized_expert_gemv(variant):
        return Report("", _spilled_bytes(assembly))
    loop = _gemv_loop(assembly)
    return Report("", _spilled_bytes(assembly), loop_instructions=len(loop), loop_loads=_load_widths(loop))


def assemble_for_nvidia(variant: Variant, architecture: str, ptxas: str = "ptxas") -> Report:
    """Assembles a kernel, as the driver would load it, for an architecture such as sm_75."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_bytes(fit(variant, generation_of(int(architecture.removeprefix("sm_")))))
        error, log = _run([ptxas, "--verbose", f"--gpu-name={architecture}", "kernel.ptx"], folder, {})
    spilled_bytes = sum(int(size) for size in re.findall(r"(\d+) bytes stack frame", log))
    return Report(error, spilled_bytes, shared_bytes=sum(int(size) for size in re.findall(r"(\d+) bytes smem", log)))


def instructions_per_weight(variant: Variant, report: Report) -> float:
    weights_per_iteration: int = variant.constants["tile"].rows_per_thread * variant.constants["quant"].chunk_size
    return report.loop_instructions / weights_per_iteration


def _is_quantized_expert_gemv(variant: Variant) -> bool:
    return variant.name.startswith(("gate_up_decode", "down_decode")) and not variant.constants["quant"].is_float


def _spilled_bytes(assembly: str) -> int:
    return sum(int(size) for size in re.findall(r"^//\.spill size (\d+)", assembly, re.MULTILINE))


def _gemv_loop(assembly: str) -> list[str]:
    """Returns one iteration of a GEMV's loop for one token: from the loop's label to the branch around the second."""
    lines = [line for line in assembly.splitlines() if line.strip() and not line.startswith("//")]
    first_dot = next(index for index, line in enumerate(lines) if " dp4a " in line)
    later_words = set(" ".join(lines[first_dot:]).split())  # a loop's label is the target of a later jump
    start = max(index for index in range(first_dot) if lines[index].endswith(":") and lines[index][:-1] in later_words)
    end = next(index for index in range(first_dot, len(lines)) if re.search(r" (goto|jmpi|while)\b", lines[index]))
    return [line for line in lines[start:end] if not line.endswith(":")]


def _load_widths(instructions: list[str]) -> tuple[int, ...]:
    """Returns the bytes that a thread gets from each load of device memory, the widest first."""
    loads = re.findall(r" load\.ugm\.d(\d+)(?:u32)?(?:x(\d+))?\.", "\n".join(instructions))
    return tuple(sorted((int(bits) // 8 * int(count or 1) for bits, count in loads), reverse=True))


def _run(command: list[str], folder: str, settings: dict[str, str]) -> tuple[str, str]:
    """Returns the command's error, which is empty if it succeeded, and its output."""
    command = [os.path.abspath(shutil.which(command[0]) or command[0]), *command[1:]]  # It runs in another folder.
    process = subprocess.run(
        command,
        cwd=folder,
        env=os.environ | settings,
        stdout=PIPE,
        stderr=STDOUT,
        text=True,
        timeout=300,
    )
    if process.returncode == 0:
        return "", process.stdout
    return process.stdout.strip() or f"exit code {process.returncode}", process.stdout
