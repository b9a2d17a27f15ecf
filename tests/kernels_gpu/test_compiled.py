"""The checked-in kernels: up to date, and fit for GPUs that are not at hand."""

import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from importlib import metadata

import pytest

from kernels_gpu.catalog import COMPILED, KERNELS, VARIANTS
from kernels_gpu.compiler.build import MANIFEST, stale
from kernels_gpu.compiler.checks import assemble_for_nvidia, compile_for_intel, float_widths
from kernels_gpu.drivers.cuda.ptx import fit
from kernels_gpu.tuning import GENERATIONS, generation_of
from tests.kernels_gpu.echo_kernel import ECHO

COMMON_TYPES = ("BF16", "Q8_0", "Q4_K", "IQ2_S")
each_part = pytest.mark.parametrize("part", ["common", "rarer"])


def part_of(variant):
    """Most variants differ from others only in their quant type, their KV format or a bias."""
    quant = variant.constants.get("quant")
    is_rarer_type = quant is not None and quant.name not in COMMON_TYPES
    is_rarer_format = variant.constants.get("key_bits", 16) != 16
    return "rarer" if is_rarer_type or is_rarer_format or variant.name.endswith("_biased") else "common"


def check_all(target, part, check):
    variants = {name: variant for name, variant in KERNELS[target].items() if part_of(variant) == part}
    assert variants
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        return dict(zip(variants, threads.map(check, variants.values()), strict=True))


def errors(reports):
    return {name: report.error for name, report in reports.items() if report.error}


@pytest.fixture(scope="module")
def for_a770():
    """Returns a function that compiles a variant, once."""
    if not shutil.which("ocloc"):
        pytest.skip("there is no ocloc; Debian's intel-opencl-icd has it")
    report_of = cache(lambda name: compile_for_intel(KERNELS["spv"][name], "acm-g10"))
    return lambda variant: report_of(variant.name)


@pytest.fixture(scope="module")
def ptxas():
    try:
        return str(metadata.distribution("nvidia-cuda-nvcc-cu12").locate_file("nvidia/cuda_nvcc/bin/ptxas"))
    except metadata.PackageNotFoundError:
        pytest.skip("there is no ptxas of CUDA 12.0; Strata's `test` extra installs it")


def test_no_kernel_is_stale_or_left_over():
    assert [variant.name for variant in stale(VARIANTS)] == [], "Run python -m kernels_gpu.compiler"
    expected = {variant.path for variant in VARIANTS}
    assert set(COMPILED.iterdir()) == expected | {COMPILED / MANIFEST}


def test_the_tests_own_kernel_is_not_stale():
    assert stale(list(ECHO.values())) == [], "Run python -m tests.kernels_gpu.echo_kernel"


def test_another_constant_makes_a_kernel_stale():
    assert stale([replace(KERNELS["ptx"]["embed_Q8_0"], constants=KERNELS["ptx"]["embed_Q4_0"].constants)])


def test_no_kernel_uses_float64():
    assert set().union(*(float_widths(variant.code()) for variant in KERNELS["spv"].values())) == {16, 32}
    assert [name for name, variant in KERNELS["ptx"].items() if b".f64" in variant.code()] == []


@each_part
def test_every_kernel_compiles_for_the_arc_a770_and_none_spills(for_a770, part):
    reports = check_all("spv", part, for_a770)
    assert errors(reports) == {}
    assert {name: report.spilled_bytes for name, report in reports.items() if report.spilled_bytes} == {}


@pytest.mark.usefixtures("for_a770")
def test_a_spill_is_noticed():
    """A twin has NVIDIA's tile, which takes more registers than Intel has."""
    (twin,) = (variant for variant in VARIANTS if variant.name == "matmul_twin_Q8_0")
    assert compile_for_intel(twin, "acm-g10").spilled_bytes > 0


def test_a_type_that_is_harder_to_unpack_counts_more_instructions(for_a770):
    plain, hard = (for_a770(KERNELS["spv"][f"gate_up_decode_{quant}"]) for quant in ("Q8_0", "Q3_K"))
    assert 16 < plain.loop_instructions < hard.loop_instructions


@each_part
@pytest.mark.parametrize("kernel", ["gate_up", "down"])
def test_decoding_on_intel_loads_16_bytes_at_a_time(for_a770, kernel, part):
    """A chunk's codes take so many whole loads. Narrower ones are for its scales, and for what straddles a word."""
    wide_loads = {"Q8_0": 2, "Q6_K": 4, "Q5_K": 5, "Q4_K": 3, "Q3_K": 4, "Q2_K": 2}
    wide_loads |= dict.fromkeys(("Q5_1", "Q5_0", "Q4_1", "Q4_0", "IQ4_NL", "IQ4_XS", "MXFP4"), 1)
    for quant, expected in wide_loads.items():
        variant = KERNELS["spv"][f"{kernel}_decode_{quant}"]
        if part_of(variant) == part:
            rows, loads = variant.tile.rows_per_thread, for_a770(variant).loop_loads
            assert loads.count(16) == expected * rows + 2, variant.name  # Two are the input's.
            assert len(loads) - loads.count(16) <= 5 * rows + 1, variant.name


@each_part
def test_every_kernel_assembles_with_cuda_12_0_for_the_oldest_card(ptxas, part):
    assert errors(check_all("ptx", part, lambda variant: assemble_for_nvidia(variant, "sm_75", ptxas))) == {}


def register_cap(name, capability):
    return int(re.search(rb"\.minnctapersm (\d+)", fit(KERNELS["ptx"][name], generation_of(capability)))[1])


@pytest.mark.parametrize(("capability", "shared_kib"), [(75, 64), (86, 100), (89, 100)])
@pytest.mark.parametrize("name", ["gate_up_prefill_IQ2_S", "down_prefill_Q4_K", "matmul_prefill_BF16"])
def test_a_geforce_keeps_registers_only_for_the_groups_that_fit(ptxas, name, capability, shared_kib):
    report = assemble_for_nvidia(KERNELS["ptx"][name], f"sm_{capability}", ptxas)
    assert (report.error, report.spilled_bytes) == ("", 0)
    group_bytes = report.shared_bytes + (1024 if capability > 75 else 0)
    assert register_cap(name, capability) == min(4, shared_kib * 1024 // group_bytes)


def test_an_rtx_50_has_room_for_two_groups_and_an_h100_for_all_four():
    assert [register_cap("matmul_prefill_IQ2_S", capability) for capability in (90, 100, 120, 121)] == [4, 4, 2, 2]


@pytest.mark.parametrize("kernel", ["matmul", "gate_up", "down"])
@pytest.mark.parametrize("quant", ["F32", "F16", "BF16"])
def test_only_a_card_with_fast_tf32_gets_it(kernel, quant):
    name = f"{kernel}_prefill_{quant}"
    for capability in GENERATIONS:
        code = fit(KERNELS["ptx"][name], generation_of(capability))
        assert f".entry {name}(".encode() in code
        assert (b".tf32." in code) == (capability in (80, 90) and quant != "BF16")
        assert (b".bf16." in code) == (capability >= 80 and quant == "BF16")
