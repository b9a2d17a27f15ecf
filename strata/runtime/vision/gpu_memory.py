"""The memory that a vision tower has on a GPU while a slice runs. It is one block, which is borrowed."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernels_gpu.drivers.base import ALIGNMENT, Buffer
from strata.backends.gpu.resident import Resident
from strata.backends.gpu.scratch import WORD, ceil_div
from strata.backends.gpu.workspace import Allocate, Workspace
from strata.gguf.tensor import Tensor
from strata.graph.patches import ImageArray
from strata.graph.program import Program
from strata.graph.window import Limits
from strata.kv.snapshots import Bytes
from strata.models.vision_tower import Layer
from strata.runtime.gpu_stage import GpuStage
from strata.runtime.vision.progress import ImageProgress

MAX_CHUNKS_PER_STEP = 16
SMALL_TABLE_BYTES = ALIGNMENT  # for a chunk's record, or a layer's RoPE frequencies


class Region:
    """Hands out the parts of a buffer, one after the other."""

    def __init__(self, buffer: Buffer) -> None:
        self._buffer = buffer
        self.used = 0

    def take(self, size: int, on_host: bool = False) -> Buffer:
        part = Buffer(self._buffer.address + self.used, size, on_host)
        self.used += aligned(size)
        if self.used > self._buffer.size:
            raise ValueError(f"a region of {self._buffer.size} bytes cannot hold {self.used}")
        return part


@dataclass(frozen=True)
class Footprint:
    """Says how many bytes each part of the block has."""

    hidden: int
    other: int  # The image's other arrays take turns here.
    weights: tuple[int, int]  # of the even layers, and of the odd ones
    workspace: int

    @property
    def sizes(self) -> list[int]:
        records = MAX_CHUNKS_PER_STEP * SMALL_TABLE_BYTES
        return [self.hidden, self.other, self.workspace, *self.weights, records, records]

    @property
    def nbytes(self) -> int:
        return sum(map(aligned, self.sizes))


class TowerMemory:
    """Divides the block. There is room for the weights of two layers, and for the records of two steps."""

    def __init__(self, block: Buffer, footprint: Footprint) -> None:
        self._hidden, self._other, self.workspace, *parts = map(Region(block).take, footprint.sizes)
        self.weights = parts[:2]
        self.records = parts[2:]

    def array(self, array: ImageArray) -> Buffer:
        return self._hidden if array == ImageArray.HIDDEN else self._other


class LayerWeights(Resident):
    """Places one layer's weights in a buffer as its lowerings ask for them, and lists the uploads that are due."""

    def __init__(self, stage: GpuStage, layer: Layer, room: Buffer, cache: Buffer) -> None:
        ops = tuple(op for sweep in layer for op in sweep.program.ops)
        super().__init__(stage.driver, Program(ops), stage.limits, stage.arenas)
        self.state = {op: {"cache": cache} for op in ops}
        self.uploads: list[tuple[Buffer, Bytes]] = []
        self._region = Region(room)

    def _store(self, *arrays: NDArray[Any]) -> Buffer:
        (array,) = arrays  # No op of a tower joins tensors.
        buffer = self._region.take(array.nbytes)
        self.uploads.append((buffer, array.reshape(-1).view(np.uint8)))
        return buffer

    def _upload_matrices(self, *matrices: Tensor) -> Buffer:
        """The file's pages must stay mapped, since nothing has been copied yet."""
        return self._store(*(matrix.data for matrix in matrices))


def measure_image(image: ImageProgress) -> tuple[int, int]:
    """Returns the sizes of a footprint's `hidden` and `other`."""
    sizes = {array: len(memory) for array, memory in image.arrays.items()}
    return sizes.pop(ImageArray.HIDDEN), max(sizes.values())


def measure_weights(layers: list[Layer]) -> tuple[int, int]:
    def layer_bytes(layer: Layer) -> int:
        weights = {weight for sweep in layer for weight in sweep.program.dense_weights()}
        sizes = [weight.nbytes if len(weight.shape) > 1 else WORD * weight.columns for weight in weights]
        return SMALL_TABLE_BYTES + sum(map(aligned, sizes))

    return max(map(layer_bytes, layers[0::2])), max(map(layer_bytes, layers[1::2]))


def sweep_workspace(allocate: Allocate, program: Program, limits: Limits) -> Workspace:
    """A sweep has too few ops for packing to save memory."""
    return Workspace(allocate, program, limits, staging=(), may_pack=False)


def measure_workspace(layers: list[Layer], limits: Limits) -> int:
    def sweep_bytes(program: Program) -> int:
        workspace = sweep_workspace(lambda size, on_host: Buffer(0, size, on_host), program, limits)
        return sum(aligned(buffer.size) for buffer in workspace.buffers)

    return max(sweep_bytes(sweep.program) for layer in layers for sweep in layer)


def aligned(size: int) -> int:
    return ceil_div(size, ALIGNMENT) * ALIGNMENT
