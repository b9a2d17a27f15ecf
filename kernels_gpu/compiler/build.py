"""Finds the compiled kernels that are stale, and rebuilds them in a pinned environment of their own."""

import hashlib
import json
import os
import pickle
import re
import shutil
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from kernels_gpu.catalog import Variant
from kernels_gpu.compiler.specialise import specialise

HERE = Path(__file__).parent
REQUIREMENTS = HERE / "requirements.txt"
TOOLCHAIN = (REQUIREMENTS, HERE / "target.py")
BACK_ENDS = {"ptx": HERE / "ptx.py", "spv": HERE / "spirv.py"}
MANIFEST = "manifest.json"


def fingerprint(variant: Variant) -> str:
    """Changes with whatever could change the compiled code, and not with comments in the kernel sources."""
    signature = [kind.__name__ for kind in variant.parameters.values()]
    digest = hashlib.sha256(
        f"{specialise(variant.kernel, variant.constants).digest} {signature} {variant.threads}".encode()
    )
    for path in (*TOOLCHAIN, BACK_ENDS[variant.target]):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def stale(variants: Sequence[Variant]) -> list[Variant]:
    built = _manifest(variants[0].folder)
    return [each for each in variants if built.get(each.path.name) != fingerprint(each) or not each.path.exists()]


def rebuild(variants: Sequence[Variant], environment: Path, pattern: str = "") -> None:
    """The variants share a folder, which is left with just them. Those whose files match are brought up to date."""
    folder = variants[0].folder
    folder.mkdir(parents=True, exist_ok=True)
    chosen = [variant for variant in variants if re.search(pattern, variant.path.name)]
    if wanted := stale(chosen) if chosen else []:
        python, workers = _prepare(environment), os.cpu_count() or 1
        shares = [[each for each in wanted[first::workers] if each.target == target]
                  for target in BACK_ENDS for first in range(workers)]  # fmt: skip
        with ThreadPoolExecutor(workers) as threads:
            list(threads.map(partial(_compile, python), filter(None, shares)))
    for leftover in {*folder.glob("*.xz")} - {variant.path for variant in variants}:
        leftover.unlink()
    manifest = {name: built for name, built in _manifest(folder).items() if (folder / name).exists()}
    manifest |= {variant.path.name: fingerprint(variant) for variant in wanted}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=0, sort_keys=True) + "\n")


def _manifest(folder: Path) -> dict[str, str]:
    path = folder / MANIFEST
    return dict(json.loads(path.read_text())) if path.exists() else {}


def _compile(python: Path, variants: Sequence[Variant]) -> None:
    command = [str(python), "-m", "kernels_gpu.compiler.worker", variants[0].target]
    subprocess.run(command, input=pickle.dumps(variants), check=True, cwd=HERE.parent.parent)


def _prepare(environment: Path) -> Path:
    python, installed = environment.absolute() / "bin" / "python", environment / REQUIREMENTS.name
    if not installed.exists() or installed.read_bytes() != REQUIREMENTS.read_bytes():
        base = os.environ.get("STRATA_PYTHON311") or shutil.which("python3.11")
        if base is None:
            raise SystemExit("numba-dpex needs Python 3.11. Put python3.11 on the PATH, or set STRATA_PYTHON311.")
        subprocess.run([base, "-m", "venv", environment], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-deps", "-r", REQUIREMENTS], check=True)
        shutil.copyfile(REQUIREMENTS, installed)
    return python
