"""Builds the Cython extensions. Everything else about the package is in pyproject.toml.

STRATA_BUILD_CHECKS=1 turns Cython's bounds checks back on. STRATA_SANITIZE=address or thread is for scripts/sanitize.
"""

import os
import platform
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

PACKAGES = ("cpu_experts", "kernels_gpu", "strata")
X86 = platform.machine() in ("x86_64", "AMD64")

# Without contraction a sum has the same bits in every loop shape; kernels ask for FMA by name.
FLAGS = ["-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-Wno-psabi"]
# The shared loops become one quant type's kernel only by inlining, so `cdef inline` must mean it.
FLAGS += ["-DCYTHON_INLINE=inline __attribute__((always_inline))"]
if sanitizer := os.environ.get("STRATA_SANITIZE"):
    FLAGS += [f"-fsanitize={sanitizer}", "-O1", "-g1", "-fno-omit-frame-pointer"]
    # With ASan's checks inlined, the kernels take minutes each to compile. And Cython has no inner scopes to check.
    FLAGS += ["--param=asan-instrumentation-with-call-threshold=0", "-fno-sanitize-address-use-after-scope"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
# A module named NAME_<key> is built for that instruction set, and imported only after CPUID has been asked.
ISA_FLAGS = {"avx2": AVX2, "avx512": [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"]}
# The portable primitives are loops over lanes, which GCC vectorizes well only if it has not unrolled them first.
# With AVX2, a slice's steps are too long for GCC to unroll unasked, and their loop would copy registers about.
MODULE_FLAGS = {
    "kernels_portable": ["--param=max-completely-peel-times=7"],
    "kernels_avx2": ["--param=max-completely-peeled-insns=800"],
}


def extensions() -> list[Extension]:
    found = []
    for source in sorted(path for package in PACKAGES for path in Path(package).rglob("*.pyx")):
        isa_flags = ISA_FLAGS.get(source.stem.rpartition("_")[2], [])
        if X86 or not isa_flags:
            name = ".".join(source.with_suffix("").parts)
            flags = FLAGS + isa_flags + MODULE_FLAGS.get(source.stem, [])
            found.append(Extension(name, [str(source)], extra_compile_args=flags, libraries=["m"]))
    return found


checked = os.environ.get("STRATA_BUILD_CHECKS") == "1"
directives = {
    "language_level": 3,
    "boundscheck": checked,
    "initializedcheck": checked,
    "wraparound": False,
    "cdivision": True,
    "infer_types": True,
    "auto_pickle": False,
}
setup(
    ext_modules=cythonize(
        extensions(), compiler_directives=directives, build_dir="build/checked" if checked else "build/cython"
    ),
    options={"build_ext": {"parallel": os.cpu_count() or 1}},
)
