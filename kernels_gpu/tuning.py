"""How each vendor's kernels divide their work.

A thread has 255 registers on NVIDIA, where the shapes were timed on an H100. On Intel it has 64 in a sub-group of 16,
and the shapes are those that the offline compilers take without spilling.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from kernels_gpu.sources.attention import Sweep
from kernels_gpu.sources.few import few
from kernels_gpu.sources.many import many
from kernels_gpu.sources.tiles import Tile

SIZES = ("few", "many")  # of windows


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """For one size of window. The tiles of `expand` and `contract` must have the same inputs, which make a batch."""

    tiles: Mapping[str, Tile]  # by kernel. An entry such as `dense_Q6_K` is for one type, and `dense_float` for floats
    gather_threads: int
    sweep: Sweep

    @property
    def batch(self) -> int:
        return self.tiles["expand"].inputs

    def tile(self, kernel: str, kind: str, is_float: bool) -> Tile:
        names = (f"{kernel}_{kind}", f"{kernel}_float" if is_float else kernel, kernel)
        return next(self.tiles[name] for name in names if name in self.tiles)


_tensor, _lean = partial(many, has_tensor_cores=True), partial(few, skips=True)

TUNINGS = {
    ("ptx", "few"): Tuning(
        tiles={
            "dense": few(32, depth=4, inputs=8),
            "dense_float": few(32, depth=2, inputs=8),
            "router": few(32, depth=2, inputs=8),
            "mixer": few(128, depth=4, inputs=4, runs=4),
            "expand": few(64, depth=4, runs=2),
            "contract": few(64, depth=2, lanes=4),
        },
        gather_threads=1024,
        sweep=Sweep(threads=256, keys_each=2, bunches=1),
    ),
    ("ptx", "many"): Tuning(
        tiles={
            "dense": _tensor(128, 64, depth=32, threads=128),
            "expand": _tensor(128, 64, depth=32, threads=128, runs=2),
            "contract": _tensor(128, 64, depth=32, threads=128),
        },
        gather_threads=256,
        sweep=Sweep(threads=128, keys_each=4, bunches=3),
    ),
    ("spv", "few"): Tuning(
        tiles={
            "dense": _lean(32, depth=2),
            "router": _lean(32, depth=2),
            "mixer": _lean(64, depth=2, runs=2),
            "expand": _lean(64, depth=2, runs=2),
            "contract": _lean(64, depth=2, lanes=4),
        },
        gather_threads=512,
        sweep=Sweep(threads=256, keys_each=1, bunches=1),
    ),
    ("spv", "many"): Tuning(
        tiles={
            "dense": many(64, 32, depth=16, threads=128),
            "expand": many(64, 32, depth=16, threads=128, runs=2),
            "contract": many(64, 32, depth=16, threads=128),
        },
        gather_threads=256,
        sweep=Sweep(threads=256, keys_each=1, bunches=1),
    ),
}
