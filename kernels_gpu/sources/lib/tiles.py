"""The compile-time shapes of the kernels that are tuned. `kernels_gpu.tuning` has each vendor's choice of them."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import ClassVar, Literal

from kernels_gpu.language import SUB_GROUP_SIZE, WARP_SIZE, unroll
from kernels_gpu.sources.quants.base import CHUNK_WORDS, NUM_FACTORS

STAGE_CHUNKS = 4  # chunks of each row and input that a GEMM has in local memory at one time
BFLOAT_PITCH = STAGE_CHUNKS * CHUNK_WORDS // 2 + 4  # words from one staged line of bfloat16s to the next, with padding
HEADS_PER_QUAD = 4  # attention heads that four consecutive threads score together


@dataclass(frozen=True, kw_only=True)
class _MatmulTile:
    """The part of a matrix product that one work-group computes: some rows of the matrix, times some inputs."""

    rows: int
    inputs: int
    segments: int = 1  # equal runs of the tile's rows that lie apart in the matrix, such as gate rows and up rows
    min_blocks_per_sm: int = 0  # see `catalog.Variant`
    has_short_addresses: bool = False  # see `experts.multiply_task`

    @property
    def segment_rows(self) -> int:
        return self.rows // self.segments

    @property
    def pitch(self) -> int:
        """The floats from one input's results to the next's. The padding avoids bank conflicts."""
        return self.rows + 4


@dataclass(frozen=True, kw_only=True)
class GemvTile(_MatmulTile):
    """A tile for decoding. A lane group is some threads of a sub-group, which share out the chunks of their rows."""

    is_gemv: ClassVar[Literal[True]] = True
    inputs: int = 4
    rows_per_thread: int  # they are spread evenly over the tile
    lanes: int = SUB_GROUP_SIZE  # threads in a lane group. They decide the order of a sum, and so its bits
    is_lean: bool = False  # the loops are shaped for Intel's few registers

    @property
    def lane_groups(self) -> int:
        return self.rows // self.rows_per_thread

    @property
    def threads(self) -> int:
        return self.lane_groups * self.lanes

    @property
    def log2_inputs(self) -> int:
        return self.inputs.bit_length() - 1

    @property
    def log2_lanes(self) -> int:
        return self.lanes.bit_length() - 1

    @property
    def local_floats(self) -> int:
        return self.inputs * self.pitch


@dataclass(frozen=True, kw_only=True)
class StagedTile(_MatmulTile):
    """A tile for prefill, whose rows and inputs pass through local memory."""

    is_gemv: ClassVar[Literal[False]] = False
    threads: int

    @property
    def sums_per_thread(self) -> int:
        return self.rows * self.inputs // self.threads

    @property
    def vectors_per_pass(self) -> int:
        """How many rows or inputs the work-group stages at once, with a thread for each chunk."""
        return self.threads // STAGE_CHUNKS

    @property
    def input_passes(self) -> int:
        return self.inputs // self.vectors_per_pass

    @property
    def staged_weight_words(self) -> int:
        return STAGE_CHUNKS * (CHUNK_WORDS + NUM_FACTORS) * (self.rows + 4)

    @property
    def local_floats(self) -> int:
        """The results overwrite the staged chunks at the end, so the larger of the two counts."""
        staged_input_words = STAGE_CHUNKS * (CHUNK_WORDS + 2) * (self.inputs + 4)
        return max(self.inputs * self.pitch, self.staged_weight_words + staged_input_words)


@dataclass(frozen=True, kw_only=True)
class GemmTile(StagedTile):
    """A tile for tensor cores. Each warp has a rectangle of it."""

    is_lean: ClassVar[Literal[False]] = False
    warp_rows: int
    has_bfloats: bool = False  # it is for BF16 weights, and takes `bfloat_gemm` on the cards that can run that
    avoids_tf32: bool = False  # it is for a card on which TF32 is no faster than float32
    emulates_mma: bool = False  # it multiplies with the portable twins, and not with NVIDIA's instructions

    @property
    def warp_inputs(self) -> int:
        return self.rows * self.inputs * WARP_SIZE // self.threads // self.warp_rows

    @property
    def bfloat_stage_words(self) -> int:
        return (self.rows + 2 * self.inputs) * BFLOAT_PITCH

    @property
    def local_floats(self) -> int:
        return max(super().local_floats, 2 * self.bfloat_stage_words if self.has_bfloats else 0)

    @property
    def unroll(self) -> Callable[[int], Iterable[int]]:
        """A twin's loops are not written out, as in `MmaAttentionTile`."""
        return range if self.emulates_mma else unroll


@dataclass(frozen=True, kw_only=True)
class LeanGemmTile(StagedTile):
    """A tile for dp4a. Each thread multiplies one row with `sums_per_thread` inputs."""

    is_lean: ClassVar[Literal[True]] = True

    def __post_init__(self) -> None:
        assert self.rows == self.inputs == self.vectors_per_pass, "a thread stages one chunk of a row and of an input"


MatmulTile = GemvTile | GemmTile | LeanGemmTile


@dataclass(frozen=True, kw_only=True)
class StreamTile:
    """A tile of `fused_hyper_write`. Every thread has all its rows and inputs, and some chunks of one stream."""

    rows: int  # a multiple of 4
    inputs: int
    threads: int
    min_blocks_per_sm: int = 0  # see `catalog.Variant`

    @property
    def log2_inputs(self) -> int:
        return self.inputs.bit_length() - 1

    @property
    def sub_groups(self) -> int:
        return self.threads // SUB_GROUP_SIZE

    @property
    def threads_per_input(self) -> int:
        """The threads that store one input's results."""
        return self.threads // self.inputs

    @property
    def pitch(self) -> int:
        """The sums of one input: one for each row, and that of its squares."""
        return self.rows + 1


@dataclass(frozen=True, kw_only=True)
class HalfGemmTile:
    """The variant of `half_matmul`, whose sizes are the same for all."""

    min_blocks_per_sm: ClassVar[int] = 2  # see `catalog.Variant`
    has_bfloats: bool  # its weights become half floats on their way to the tensor cores
    emulates_mma: bool

    @property
    def unroll(self) -> Callable[[int], Iterable[int]]:
        """A twin's loops are not written out, as in `MmaAttentionTile`."""
        return range if self.emulates_mma else unroll


@dataclass(frozen=True, kw_only=True)
class AttentionTile:
    """The keys and the query heads that a work-group of the attention kernel has at one time."""

    threads: int
    keys_per_quad: int  # a quad is four consecutive threads
    head_sets: int  # of HEADS_PER_QUAD query heads each

    @property
    def heads(self) -> int:
        return HEADS_PER_QUAD * self.head_sets

    @property
    def value_size(self) -> int:
        """The largest that it takes. A thread adds up four elements of the values."""
        return 4 * self.threads

    @property
    def quads(self) -> int:
        return self.threads // 4

    @property
    def keys(self) -> int:
        return self.quads * self.keys_per_quad

    @property
    def pitch(self) -> int:
        """The floats from one head's scores to the next's."""
        return self.keys + 8


@dataclass(frozen=True, kw_only=True)
class MmaAttentionTile:
    """The queries and keys that a work-group has at one time, on tensor cores. A query is one head of one row."""

    head_size: int  # the largest that it takes
    keys: int
    query_warps: int = 1  # warps that share out the queries, 16 for each
    value_warps: int = 1  # warps that have the same queries, and share out the elements of the values
    shares_scores: bool = False  # those warps share out the elements of the keys too, and add up their scores
    latent_size: int = 0  # if it has one, its values are so many first elements of the keys that it has staged
    is_one_row: bool = False  # all its queries belong to one row
    min_blocks_per_sm: int = 0  # see `catalog.Variant`
    emulates_mma: bool = False

    @property
    def threads(self) -> int:
        return WARP_SIZE * self.query_warps * self.value_warps

    @property
    def queries(self) -> int:
        return 16 * self.query_warps

    @property
    def warp_elements(self) -> int:
        """The elements of the values that one warp adds up."""
        return (self.latent_size or self.head_size) // self.value_warps

    @property
    def warp_key_elements(self) -> int:
        """The elements of the queries and keys that one warp multiplies."""
        return self.head_size // self.value_warps if self.shares_scores else self.head_size

    @property
    def staging_lanes(self) -> int:
        """The threads that stage one vector, eight elements at a time."""
        return max(8, self.threads // self.keys)

    @property
    def staging_steps(self) -> int:
        return math.ceil(self.head_size / (8 * self.staging_lanes))

    @property
    def pitch(self) -> int:
        """The words from one staged key or value to the next. The padding avoids bank conflicts."""
        return self.head_size // 2 + 4

    @property
    def unroll(self) -> Callable[[int], Iterable[int]]:
        """A twin's loops are not written out, since the OpenCL CPU device would take a minute to compile them."""
        return range if self.emulates_mma else unroll


@dataclass(frozen=True, kw_only=True)
class FloatAttentionTile:
    """The same without tensor cores. Each sub-group has some queries, and its threads share out the keys."""

    threads: ClassVar[int] = SUB_GROUP_SIZE * SUB_GROUP_SIZE
    keys: ClassVar[int] = 4 * SUB_GROUP_SIZE
    is_one_row: ClassVar[bool] = False
    value_size: int  # the largest that it takes. Keys may have any size
    sub_group_queries: int
    has_local_sums: bool = False  # its sums are in local memory, since a thread has too few registers for them

    @property
    def queries(self) -> int:
        return SUB_GROUP_SIZE * self.sub_group_queries

    @property
    def thread_elements(self) -> int:
        """The elements of each query's sums that a thread has."""
        return self.value_size // SUB_GROUP_SIZE

    @property
    def thread_sums(self) -> int:
        return self.sub_group_queries * self.thread_elements


@dataclass(frozen=True, kw_only=True)
class DeltaNetTile:
    """How much a thread of the Gated DeltaNet kernel has in its registers."""

    conv_tokens: int  # inputs of a convolution that it loads at once, so that their latencies overlap
    state_rows: int  # of its sub-group's four rows of the state. If that is not all, they take turns in each tile


@dataclass(frozen=True, kw_only=True)
class DeltaScanTile:
    """The part of a head's state matrix that a work-group of `delta_scan` has, and the tokens in one of its stages."""

    state_rows: int  # at most 64
    sub_group_rows: int  # 2 or 4
    tokens: int

    @property
    def threads(self) -> int:
        return self.state_rows // self.sub_group_rows * SUB_GROUP_SIZE

    @property
    def token_floats(self) -> int:
        """A staged token has its q and k, the values for these rows, and four floats of gates."""
        return 2 * 128 + self.state_rows + 4
