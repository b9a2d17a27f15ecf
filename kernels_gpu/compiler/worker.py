"""Runs in the compiler's own environment: `worker.py TARGET`, with pickled variants on stdin."""

import lzma
import pickle
import sys
import time

from kernels_gpu.catalog import Variant
from kernels_gpu.compiler.target import Target


def open_target(suffix: str) -> Target:
    """Each target changes Numba's global state as it is imported, so a process has only one."""
    if suffix == "ptx":
        from kernels_gpu.compiler.ptx import Ptx

        return Ptx()
    from kernels_gpu.compiler.spirv import Spirv

    return Spirv()


def main(suffix: str) -> None:
    target = open_target(suffix)
    variants: list[Variant] = pickle.load(sys.stdin.buffer)
    for variant in variants:
        began, code = time.perf_counter(), target.compile(variant)
        variant.path.write_bytes(lzma.compress(code))
        print(f"{variant.name}.{suffix}: {len(code):,} bytes in {time.perf_counter() - began:.1f} s", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
