"""How each vendor's kernels divide their work.

A thread has 255 registers on NVIDIA, where the shapes were timed on an H100. On Intel it has 64 in a sub-group of 16,
and the shapes for few rows are those that the offline compilers take without spilling.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from kernels_gpu.sources.attention import Sweep
from kernels_gpu.sources.few import few
from kernels_gpu.sources.many import many
from kernels_gpu.sources.recurrent import Pace
from kernels_gpu.sources.tiles import Tile

SIZES = ("few", "many")  # of windows


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """For one size of window. The tiles of `expand` and `contract` must have the same inputs, which make a batch."""

    tiles: Mapping[str, Tile]  # by kernel. An entry such as `dense_Q6_K` is for one type, and `dense_float` for floats
    gather_threads: int
    sweep: Sweep
    pace: Pace

    @property
    def batch(self) -> int:
        return self.tiles["expand"].inputs

    def tile(self, kernel: str, kind: str, is_float: bool) -> Tile:
        names = (f"{kernel}_{kind}", f"{kernel}_float" if is_float else kernel, kernel)
        return next(self.tiles[name] for name in names if name in self.tiles)


_tensor, _lean = partial(many, threads=128, residents=4, has_tensor_cores=True), partial(few, is_lean=True)
_roomy = partial(many, 128, 64, depth=32, threads=256, has_tensor_cores=True)  # for types that need more registers

TUNINGS = {
    ("ptx", "few"): Tuning(
        tiles={
            "dense": few(32, depth=4, inputs=8, residents=4),
            "dense_float": few(32, depth=2, inputs=8),
            "router": few(32, depth=2, inputs=8),
            "mixer": few(128, depth=4, inputs=4, runs=4),
            "expand": few(64, depth=4, runs=2),
            "contract": few(32, depth=4, lanes=8),
        },
        gather_threads=1024,
        sweep=Sweep(threads=256, keys_each=2, bunches=1),
        pace=Pace(loaded=2, rows=4),
    ),
    ("ptx", "many"): Tuning(
        tiles={
            "dense": _tensor(128, 64, depth=64),
            "dense_float": _tensor(64, 64, depth=32),
            "expand": _tensor(128, 64, depth=32, runs=2),
            "contract": _tensor(128, 64, depth=32),
            "dense_Q2_K": _roomy(),
            **dict.fromkeys(("expand_float", "expand_Q2_K"), _roomy(runs=2)),
            **dict.fromkeys(("contract_float", "contract_Q2_K"), _roomy()),
        },
        gather_threads=256,
        sweep=Sweep(threads=128, keys_each=4, bunches=3),
        pace=Pace(loaded=16, rows=4),
    ),
    ("spv", "few"): Tuning(
        tiles={
            "dense": _lean(32, depth=2),
            "router": _lean(32, depth=2),
            "mixer": _lean(32, depth=1),
            "expand": _lean(64, depth=2, runs=2),
            "expand_Q3_K": _lean(64, depth=1, lanes=8, runs=2),
            "contract": _lean(64, depth=2, lanes=4),
        },
        gather_threads=512,
        sweep=Sweep(threads=64, keys_each=1, bunches=1),
        pace=Pace(loaded=1, rows=1),
    ),
    ("spv", "many"): Tuning(
        tiles={
            "dense": many(64, 32, depth=16, threads=128),
            "expand": many(64, 32, depth=16, threads=128, runs=2),
            "contract": many(64, 32, depth=16, threads=128),
        },
        gather_threads=256,
        sweep=Sweep(threads=256, keys_each=1, bunches=1),
        pace=Pace(loaded=2, rows=2),
    ),
}
