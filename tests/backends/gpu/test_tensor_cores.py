"""NVIDIA's prefill kernels, with NVIDIA's tiles, run on `sycl:cpu` with the portable twins of the tensor cores."""

from dataclasses import replace

import numpy as np
import pytest

from kernels_gpu.catalog import KERNELS
from kernels_gpu.sources import experts, matmul
from kernels_gpu.tuning import WITHOUT_TF32
from strata.gguf.random import random_tensor
from strata.graph.builder import GraphBuilder
from strata.graph.ops.moe import ExpertWeights, Router, moe
from strata.graph.ops.receive import receive
from strata.graph.reference import Reference
from tests.backends.test_quant_kernels import exact_inputs, product
from tests.support.devices import blank_window, limits_for, run, stage_on
from tests.support.twins import TWINS, twin_driver


@pytest.fixture
def driver(monkeypatch):
    return twin_driver(monkeypatch)


def test_a_twin_differs_from_nvidias_kernel_only_in_the_emulation():
    for name, twin in TWINS.items():
        original = KERNELS["ptx"][name]
        assert (twin.kernel, twin.threads) == (original.kernel, original.threads)
        if "tile" in twin.constants:
            assert twin.tile.emulates_mma
            assert twin.constants | {"tile": replace(twin.tile, emulates_mma=False)} == original.constants
        else:
            assert (twin.constants, original.constants) == ({"is_emulated": True}, {"is_emulated": False})


def with_endings(kinds):
    """Pairs each type with the ends of its variants' names."""
    return [(kind, "") for kind in kinds] + [(kind, WITHOUT_TF32) for kind in kinds if kind == "F32"]


def load_instead(monkeypatch, name, ending):
    """Does what the CUDA driver does for a GeForce."""
    monkeypatch.setitem(KERNELS["spv"], name, TWINS[name + ending])


@pytest.mark.parametrize(("kind", "ending"), with_endings(matmul.TWIN_TYPES))
def test_dense_products(driver, monkeypatch, kind, ending):
    load_instead(monkeypatch, f"matmul_prefill_{kind}", ending)
    rng = np.random.default_rng(1)
    columns = 512 if kind.endswith("_K") else 224  # The latter ends in the middle of a stage.
    matrix = random_tensor(rng, kind, 133, columns)
    with stage_on("sycl:cpu", product(matrix), limits_for(70), driver=driver) as stage:
        for rows in (33, 70):
            x = exact_inputs(rng, rows, columns)
            if kind in ("F32", "BF16"):  # These have more digits than one TF32 product takes.
                x = rng.standard_normal((rows, columns), np.float32)
            expected = x.astype(np.float64) @ matrix.floats().T
            np.testing.assert_allclose(run(stage, blank_window(rows), x), expected, atol=5e-5, rtol=0)
    assert f"matmul_twin_{kind}{ending}" in driver.launched


class Int8Experts(ExpertWeights):
    """Rounds the hidden values to int8 in blocks of 32, as the kernels do for quantized weights."""

    def apply(self, expert, x):
        gate, up, down = (stack[expert].floats().T for stack in self.matrices)
        blocks = self.activation.apply(x @ gate, x @ up).reshape(len(x), -1, 32)
        scales = np.abs(blocks).max(axis=2, keepdims=True) / 127
        return (np.rint(blocks / scales) * scales).reshape(len(x), -1) @ down


@pytest.mark.parametrize(("kind", "ending"), with_endings(experts.TWIN_TYPES))
def test_experts(driver, monkeypatch, kind, ending):
    """The tasks have from a few pairs to a full tile, so they take each of the loops that skip absent inputs."""
    for kernel in ("gate_up", "down"):
        load_instead(monkeypatch, f"{kernel}_prefill_{kind}", ending)
    rng = np.random.default_rng(2)
    make_experts = ExpertWeights if kind == "BF16" else Int8Experts
    weights = make_experts(*(random_tensor(rng, kind, 3, 256, 256) for _ in range(3)))
    graph = GraphBuilder()
    moe(graph, receive(graph, 256), Router(random_tensor(rng, "F32", 3, 256), top_k=2), weights)
    with stage_on("sycl:cpu", graph.program(), limits_for(110), driver=driver) as stage:
        for rows in (36, 60, 110):
            x = exact_inputs(rng, rows, 256)
            expected = Reference(graph.program()).run(blank_window(rows), x)
            errors = np.linalg.norm(run(stage, blank_window(rows), x) - expected, axis=1)
            errors /= np.linalg.norm(expected, axis=1)
            assert np.quantile(errors, 0.8) < 1e-5
            assert errors.max() < (1e-5 if kind == "BF16" else 0.02)  # A few hidden values round the other way.
    assert {f"gate_up_twin_{kind}{ending}", f"down_twin_{kind}{ending}"} <= driver.launched
