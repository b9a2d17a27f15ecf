"""Each vendor's tile shapes, for decode and for prefill.

A thread has 255 registers on NVIDIA, where the shapes were timed on an H100. On Intel it has 64 in a sub-group of 16,
and the shapes are those that the offline compilers take without spilling.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

from kernels_gpu.sources.lib.tiles import (
    AttentionTile,
    DeltaNetTile,
    DeltaScanTile,
    FloatAttentionTile,
    GemmTile,
    GemvTile,
    LeanGemmTile,
    MatmulTile,
    MmaAttentionTile,
    StreamTile,
)
from kernels_gpu.sources.quants import QuantType


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """The shapes for one target and one phase."""

    # By kernel. An entry such as `matmul_Q6_K` overrides that for one type, and `matmul_float` for the float types.
    matmul_tiles: Mapping[str, MatmulTile]
    combine_threads: int
    attention: AttentionTile

    @property
    def task_size(self) -> int:
        """The most pairs in one task of an expert. All tiles of `gate_up` and `down` must have so many inputs."""
        return self.matmul_tiles["gate_up"].inputs

    def tile(self, kernel: str, quant: QuantType) -> MatmulTile:
        if f"{kernel}_{quant.name}" in self.matmul_tiles:
            return self.matmul_tiles[f"{kernel}_{quant.name}"]
        if quant.is_float and f"{kernel}_float" in self.matmul_tiles:
            return self.matmul_tiles[f"{kernel}_float"]
        return self.matmul_tiles[kernel]


NVIDIA_DECODE = Tuning(
    matmul_tiles={
        "matmul": GemvTile(rows=32, inputs=8, rows_per_thread=4, min_blocks_per_sm=4),
        "matmul_float": GemvTile(rows=32, inputs=8, rows_per_thread=2),
        "fused_route": GemvTile(rows=32, inputs=8, rows_per_thread=2, min_blocks_per_sm=3),  # ptxas would aim at 4
        "fused_hyper_mix": GemvTile(rows=128, rows_per_thread=4, segments=4),
        "gate_up": GemvTile(rows=64, rows_per_thread=4, segments=2),
        "down": GemvTile(rows=32, rows_per_thread=4, lanes=8),
    },
    combine_threads=1024,
    attention=AttentionTile(threads=256, keys_per_quad=2, head_sets=1),
)

_four_warps = partial(GemmTile, inputs=64, threads=128, min_blocks_per_sm=4)
# This one is for the types that need more registers.
_eight_warps = partial(GemmTile, rows=128, inputs=64, threads=256, warp_rows=32)
_bfloats = partial(_four_warps, rows=128, warp_rows=64, has_bfloats=True, avoids_tf32=True, min_blocks_per_sm=3)

NVIDIA_PREFILL = Tuning(
    matmul_tiles={
        "matmul": _four_warps(rows=128, warp_rows=64),
        "matmul_float": _four_warps(rows=64, warp_rows=32),
        "matmul_BF16": _bfloats(),
        "hyper_mix_product": _bfloats(segments=4),
        "matmul_Q2_K": _eight_warps(),
        "gate_up": _four_warps(rows=128, warp_rows=32, segments=2),
        "gate_up_float": _eight_warps(segments=2),
        "gate_up_BF16": _bfloats(segments=2),
        "gate_up_Q2_K": _eight_warps(segments=2),
        "down": _four_warps(rows=128, warp_rows=32),
        "down_float": _eight_warps(),
        "down_BF16": _bfloats(),
        "down_Q2_K": _eight_warps(),
    },
    combine_threads=256,
    attention=AttentionTile(threads=128, keys_per_quad=4, head_sets=3),
)

WITHOUT_TF32 = "_without_tf32"  # ends the name of a variant that a GeForce loads in place of the plain one


@dataclass(frozen=True, kw_only=True)
class Generation:
    """What the kernels must know of some NVIDIA cards. A compute capability of 8.6 is written 86."""

    instructions: int  # the compute capability whose instructions they get
    shared_kib: int  # the most shared memory of a multiprocessor
    has_slow_tf32: bool = False  # a GeForce multiplies TF32 no faster than float32

    def groups_that_fit(self, shared_bytes: int) -> int:
        """Returns how many work-groups a multiprocessor has shared memory for. From 8.0 on, CUDA adds 1 KiB to each."""
        reserved_bytes = 1024 if self.instructions >= 80 else 0
        return self.shared_kib * 1024 // (shared_bytes + reserved_bytes)


GENERATIONS = {  # by compute capability. A card that is not listed takes the last one before it
    75: Generation(instructions=75, shared_kib=64),  # GTX 16, RTX 20
    80: Generation(instructions=80, shared_kib=164),  # A100
    86: Generation(instructions=80, shared_kib=100, has_slow_tf32=True),  # RTX 30
    89: Generation(instructions=80, shared_kib=100, has_slow_tf32=True),  # RTX 40
    90: Generation(instructions=90, shared_kib=228),  # H100, B200
    120: Generation(instructions=90, shared_kib=100, has_slow_tf32=True),  # RTX 50
}

_lean_gemv = partial(GemvTile, is_lean=True, has_short_addresses=True)
_lean_gemm = partial(LeanGemmTile, rows=64, inputs=64, threads=256)

INTEL_DECODE = Tuning(
    matmul_tiles={
        "matmul": _lean_gemv(rows=32, rows_per_thread=2),
        "fused_route": _lean_gemv(rows=32, rows_per_thread=2),
        "fused_hyper_mix": _lean_gemv(rows=32, rows_per_thread=1),
        "gate_up": _lean_gemv(rows=64, rows_per_thread=2, segments=2),
        "gate_up_Q3_K": _lean_gemv(rows=64, rows_per_thread=1, lanes=8, segments=2),
        "gate_up_Q6_K": _lean_gemv(rows=64, rows_per_thread=1, lanes=8, segments=2),
        "down": _lean_gemv(rows=64, rows_per_thread=2, lanes=4),
    },
    combine_threads=512,
    attention=AttentionTile(threads=64, keys_per_quad=1, head_sets=1),
)

INTEL_PREFILL = Tuning(
    matmul_tiles={
        "matmul": _lean_gemm(),
        "gate_up": _lean_gemm(segments=2),
        "gate_up_Q3_K": _lean_gemm(segments=2, has_short_addresses=True),
        "down": _lean_gemm(),
    },
    combine_threads=256,
    attention=AttentionTile(threads=256, keys_per_quad=1, head_sets=1),
)

TUNINGS = {  # by target, and then by phase
    "ptx": {"decode": NVIDIA_DECODE, "prefill": NVIDIA_PREFILL},
    "spv": {"decode": INTEL_DECODE, "prefill": INTEL_PREFILL},
}

TENSOR_CORE_TARGET = "ptx"

DELTA_NET_TILES = {  # by target
    "ptx": DeltaNetTile(conv_tokens=2, state_rows=4),
    "spv": DeltaNetTile(conv_tokens=1, state_rows=1),
}
DELTA_SCAN_TILES = {
    "ptx": DeltaScanTile(state_rows=16, sub_group_rows=2, tokens=8),
    "spv": DeltaScanTile(state_rows=32, sub_group_rows=2, tokens=8),
}

# By target. So many threads go through a stream of 2,560 entries in two steps. Neither shape has been timed.
HYPER_WRITE_TILES = {
    "ptx": StreamTile(rows=8, inputs=4, threads=160, min_blocks_per_sm=3),
    "spv": StreamTile(rows=8, inputs=2, threads=160),
}

# A wide head's query and sums overflow one warp's registers, and 16 such keys and values fill the local memory.
_wide_heads = partial(MmaAttentionTile, keys=16, shares_scores=True)

# Attention takes the first tile of a list that is large enough for its heads. These are for a prompt's dense layers.
MMA_ATTENTION_TILES = (
    MmaAttentionTile(head_size=64, keys=64, query_warps=8),
    MmaAttentionTile(head_size=128, keys=64, query_warps=8),
    MmaAttentionTile(head_size=256, keys=32, query_warps=8),
    _wide_heads(head_size=512, query_warps=4, value_warps=2),
    _wide_heads(head_size=576, latent_size=512, query_warps=4, value_warps=2),
)
FLOAT_ATTENTION_TILES = {  # by target
    "ptx": [FloatAttentionTile(value_size=size, sub_group_queries=2) for size in (128, 256, 512)],
    "spv": [
        FloatAttentionTile(value_size=128, sub_group_queries=2, has_local_sums=True),
        FloatAttentionTile(value_size=256, sub_group_queries=2, has_local_sums=True),
        FloatAttentionTile(value_size=512, sub_group_queries=1, has_local_sums=True),
    ],
}
# In decoding and in sparse layers, rows do not share their keys.
MMA_ROW_ATTENTION_TILES = (
    MmaAttentionTile(head_size=64, keys=64, value_warps=4, is_one_row=True),
    MmaAttentionTile(head_size=128, keys=64, value_warps=4, is_one_row=True),
    MmaAttentionTile(head_size=256, keys=32, value_warps=2, is_one_row=True),
    _wide_heads(head_size=512, value_warps=4, is_one_row=True),
    _wide_heads(head_size=576, latent_size=512, query_warps=2, value_warps=4, is_one_row=True),
)
# These are for a vision tower, whose heads have 64 or 72 entries.
PATCH_ATTENTION_TILES = tuple(
    MmaAttentionTile(head_size=size, keys=64, query_warps=8, min_blocks_per_sm=2) for size in (64, 80)
)


def uses_tensor_cores(target: str, key_bits: int) -> bool:
    """Tells whether attention, or its indexer, multiplies half floats there. A cache of float32 keeps its digits."""
    return target == TENSOR_CORE_TARGET and key_bits <= 16


def generation_of(capability: int) -> Generation:
    return GENERATIONS[max(known for known in GENERATIONS if known <= capability)]


def twin_tile(kernel: str, quant: QuantType) -> GemmTile:
    """Returns NVIDIA's prefill tile with emulated tensor cores, so that any SYCL device can run its logic."""
    tile = NVIDIA_PREFILL.tile(kernel, quant)
    assert isinstance(tile, GemmTile)
    return replace(tile, emulates_mma=True)
