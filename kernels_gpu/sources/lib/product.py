"""What every kernel with a matrix product uses: the product of one tile, and the variants to compile."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from kernels_gpu.language import Floats, device
from kernels_gpu.sources.lib.bfloat_gemm import bfloat_gemm
from kernels_gpu.sources.lib.dot import Inputs, Matrix, TileInputs, TileRows
from kernels_gpu.sources.lib.gemm import gemm
from kernels_gpu.sources.lib.gemv import gemv
from kernels_gpu.sources.lib.lean_gemm import lean_gemm
from kernels_gpu.sources.lib.mma import can_multiply_tf32
from kernels_gpu.sources.lib.tiles import GemmTile, MatmulTile
from kernels_gpu.sources.quants import QUANT_TYPES, QuantType
from kernels_gpu.sources.registry import Specialization, Specializations
from kernels_gpu.tuning import TUNINGS, WITHOUT_TF32, twin_tile


@device
def multiply_tile(
    results: Floats, matrix: Matrix, rows: TileRows, x: Inputs, inputs: TileInputs, log2_splits: int,
    *, quant: QuantType, tile: MatmulTile, is_gathered: bool,
) -> None:  # fmt: skip
    """Fills `results[input * tile.pitch + row]`, in `tile.local_floats` of local memory. Only a GEMV has splits."""
    if tile.is_gemv:
        gemv(results, matrix, rows, x, inputs, log2_splits, quant=quant, tile=tile, is_gathered=is_gathered)
    elif tile.is_lean:
        lean_gemm(results, matrix, rows, x, inputs, quant=quant, tile=tile, is_gathered=is_gathered)
    elif not tile.has_bfloats:
        gemm(results, matrix, rows, x, inputs, quant=quant, tile=tile, is_gathered=is_gathered)
    elif can_multiply_tf32(is_emulated=tile.emulates_mma):  # The same cards multiply bfloat16s.
        bfloat_gemm(results, matrix, rows, x, inputs, tile=tile, is_gathered=is_gathered)
    else:
        gemm(results, matrix, rows, x, inputs, quant=quant, tile=tile, is_gathered=is_gathered)


def for_each_type(
    kernel: str,
    phases: Iterable[str] = ("decode", "prefill"),
    types: Iterable[str] = QUANT_TYPES,
    twin_types: Iterable[str] = (),
) -> Specializations:
    """Specializes a kernel for each phase and quant type, with the tiles that the tuning has under the name `kernel`.

    For `twin_types` it adds NVIDIA's prefill variants with emulated tensor cores, compiled to SPIR-V.
    """

    def specializations(target: str) -> Iterator[Specialization]:
        for phase in phases:
            for name in types:
                yield from _with_tile(f"{phase}_{name}", name, TUNINGS[target][phase].tile(kernel, QUANT_TYPES[name]))
        if target == "spv":
            for name in twin_types:
                for twin in _with_tile(f"twin_{name}", name, twin_tile(kernel, QUANT_TYPES[name])):
                    yield replace(twin, is_twin=True)

    return specializations


def _with_tile(suffix: str, type_name: str, tile: MatmulTile) -> Iterator[Specialization]:
    """A product of floats on tensor cores has a second variant, for the cards that gain nothing from TF32."""
    quant = QUANT_TYPES[type_name]
    yield Specialization(suffix, tile.threads, {"quant": quant, "tile": tile})
    if quant.is_float and isinstance(tile, GemmTile) and not tile.avoids_tf32:
        constants = {"quant": quant, "tile": replace(tile, avoids_tf32=True)}
        yield Specialization(suffix + WITHOUT_TF32, tile.threads, constants)
