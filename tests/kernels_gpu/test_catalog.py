"""Kernels and quant types register themselves, and the tuning has a usable tile for each variant."""

import subprocess
import sys
from dataclasses import replace

import pytest

from kernels_gpu.catalog import KERNELS, TARGETS, VARIANTS
from kernels_gpu.compiler.specialise import specialise
from kernels_gpu.sources.lib.rows import ROW_THREADS
from kernels_gpu.tuning import TUNINGS, WITHOUT_TF32

NEW_KERNEL = """
from kernels_gpu.language import Floats
from kernels_gpu.sources.registry import kernel

@kernel(64)
def clear(out: Floats) -> None:
    out[0] = 0.0
"""
NEW_TYPE = """
from kernels_gpu.sources.quants.base import quant_type

@quant_type("Q9_9")
def unpack(row, chunk, words, factors): ...
"""
LIST_KERNELS = """
import sys
from kernels_gpu import sources
sources.__path__.append(sys.argv[1])
from kernels_gpu.catalog import KERNELS
print(*KERNELS["ptx"])
"""


def test_a_new_file_is_all_that_a_kernel_or_a_quant_type_takes(tmp_path):
    (tmp_path / "clear.py").write_text(NEW_KERNEL)
    (tmp_path / "q9.py").write_text(NEW_TYPE)
    listed = subprocess.check_output([sys.executable, "-c", LIST_KERNELS, tmp_path], text=True).split()
    products = {f"{name}_{phase}_Q9_9" for name in ("matmul", "gate_up", "down") for phase in ("decode", "prefill")}
    assert set(listed) - set(KERNELS["ptx"]) == {"clear", "embed_Q9_9", *products}


def test_no_two_variants_share_a_file_and_the_targets_differ_only_for_tensor_cores():
    assert len({variant.path for variant in VARIANTS}) == len(VARIANTS)
    ptx, spv = (set(KERNELS[target]) for target in ("ptx", "spv"))
    with_tensor_cores = ("attention_", "indexer_scores_", "patch_attention_", "half_matmul_", "hyper_mix_product_")
    assert all(name.startswith(with_tensor_cores) or WITHOUT_TF32 in name for name in ptx ^ spv)


def test_a_variant_can_omit_only_parameters_that_it_does_not_read():
    plain, biased = (KERNELS["ptx"][f"{kernel}_decode_MXFP4"] for kernel in ("gate_up", "gate_up_biased"))
    assert biased.parameters.keys() - plain.parameters.keys() == {"biases_gate", "biases_up", "biases_experts"}
    with pytest.raises(NameError, match="biases_gate"):
        specialise(replace(biased, omitted=("biases",)))


@pytest.mark.parametrize("target", TARGETS)
def test_the_tiles_fit_what_their_kernels_assume(target):
    for name, variant in KERNELS[target].items():
        if name.startswith(("gate_up", "down")):
            assert variant.tile.inputs == TUNINGS[target]["decode" if "decode" in name else "prefill"].task_size
        if name.startswith("fused_route"):
            assert variant.threads == ROW_THREADS
