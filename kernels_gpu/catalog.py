"""Every kernel that is compiled, and where its code lies."""

import lzma
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from kernels_gpu.language import parameters
from kernels_gpu.sources import append, attention, best, indexer, matmul, recurrent, routing, rows, streams
from kernels_gpu.sources.common import ROW_THREADS
from kernels_gpu.sources.formats import FORMATS
from kernels_gpu.sources.tiles import Tile
from kernels_gpu.tuning import SIZES, TUNINGS

COMPILED = Path(__file__).parent / "compiled"
TARGETS = ("spv", "ptx")
CACHE_BITS = ((32, 32), (16, 16), (8, 8), (8, 4), (4, 4))  # of keys and of values
FUSED_TYPES = ("F32", "F16", "BF16", "Q8_0")  # that a hyper-connection usually has. Others cost two more launches


@dataclass(frozen=True, eq=False)
class Variant:
    """A kernel with its compile-time constants, for one target."""

    name: str
    target: str
    kernel: Callable[..., None]
    threads: int  # in a group
    constants: Mapping[str, Any] = field(default_factory=dict)
    folder: Path = COMPILED

    @cached_property
    def parameters(self) -> dict[str, type]:
        return parameters(self.kernel)

    @property
    def tile(self) -> Tile:
        """Of a matrix product."""
        tile: Tile = self.constants["tile"]
        return tile

    @property
    def residents(self) -> int:
        """Groups that a multiprocessor must have the registers for, or 0 to leave that to the assembler."""
        return self.tile.residents if "tile" in self.constants else 0

    @property
    def path(self) -> Path:
        return self.folder / f"{self.name}.{self.target}.xz"

    def code(self) -> bytes:
        return lzma.decompress(self.path.read_bytes())


def _variants(target: str) -> Iterator[Variant]:
    def variant(kernel: Callable[..., None], threads: int, /, *suffixes: object, **constants: Any) -> Variant:
        return Variant("_".join(map(str, (kernel.__name__, *suffixes))), target, kernel, threads, constants)

    def product(kernel: Callable[..., None], size: str, kind: str) -> Variant:
        tile = TUNINGS[target, size].tile(kernel.__name__, kind, FORMATS[kind].is_float)
        return variant(kernel, tile.threads, size, kind, form=FORMATS[kind], tile=tile)

    for kernel in (rows.begin, rows.publish, rows.prepare, rows.activate, routing.route, routing.admit, best.best):
        yield variant(kernel, ROW_THREADS)
    yield from (variant(kernel, ROW_THREADS) for kernel in (streams.mix, streams.ngram_gate, streams.ngram_convolve))
    for keys, values in CACHE_BITS:
        yield variant(append.append, append.THREADS, keys, values, key_bits=keys, value_bits=values)
    for bits in (16, 32):
        yield variant(indexer.pool, indexer.POOL_THREADS, bits, bits=bits)
        yield variant(indexer.select, indexer.THREADS, bits, bits=bits)
    yield from (variant(rows.embed, ROW_THREADS, kind, form=form) for kind, form in FORMATS.items())
    yield from (product(streams.mixer, "few", kind) for kind in FUSED_TYPES)
    yield from (product(routing.router, "few", kind) for kind, form in FORMATS.items() if form.is_float)
    for size in SIZES:
        threads, sweep = TUNINGS[target, size].gather_threads, TUNINGS[target, size].sweep
        yield variant(rows.gather, threads, size, threads=threads)
        yield variant(recurrent.delta_net, recurrent.THREADS, size, pace=TUNINGS[target, size].pace)
        for keys, values in CACHE_BITS:
            yield variant(
                attention.attend, sweep.threads, size, keys, values, key_bits=keys, value_bits=values, sweep=sweep
            )
        for kind in FORMATS:
            yield from (product(each, size, kind) for each in (matmul.dense, matmul.expand, matmul.contract))


KERNELS = {target: {variant.name: variant for variant in _variants(target)} for target in TARGETS}
VARIANTS = [variant for own in KERNELS.values() for variant in own.values()]
