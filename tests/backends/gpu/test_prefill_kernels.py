"""The kernels that only prefill takes: a split product, a hyper-connection's mix, and the scan of the delta rule."""

import numpy as np
import pytest

from strata.backends.gpu.frame import lower_op
from strata.gguf.random import random_tensor
from strata.graph.builder import GraphBuilder
from strata.graph.ops.matmul import joint_matmul
from strata.graph.ops.receive import receive
from strata.graph.reference import Reference
from tests.backends.test_qwen_ops import compare, delta_net_program, hyper_connection
from tests.support.devices import GPUS, blank_window, limits_for, run, stage_on
from tests.support.twins import twin_driver


def check(monkeypatch, place, program, kernel):
    """Holds a chunk with two tiles of inputs and one with a part of one to the reference."""
    driver = twin_driver(monkeypatch) if place == "twins" else None
    with stage_on("sycl:cpu" if driver else place, program, limits_for(70), driver=driver) as stage:
        context = stage.frame.context(70)
        names = [item.kernel.name for op in program.ops[1:] for item in lower_op(context, op)]
        assert any(name.startswith(kernel) for name in names)
        for rows in (70, 33):
            x = np.random.default_rng(rows).standard_normal((rows, program.ops[0].out.width), np.float32)
            expected = Reference(program).run(blank_window(rows), x)
            np.testing.assert_allclose(run(stage, blank_window(rows), x), expected, atol=1e-4 * expected.std(), rtol=0)


@pytest.mark.parametrize("place", [*GPUS, "twins"])
def test_a_split_product_between_other_products(monkeypatch, place):
    rng, graph = np.random.default_rng(1), GraphBuilder()
    shapes = (("F32", 9), ("BF16", 130), ("BF16", 4), ("F32", 5))
    matrices = [random_tensor(rng, name, height, 1632) for name, height in shapes]
    biases = [random_tensor(rng, "F32", height) for _, height in shapes]
    joint_matmul(graph, receive(graph, 1632), *matrices, scale=0.5, biases=biases)
    check(monkeypatch, place, graph.program(), "split_matmul")


@pytest.mark.parametrize("place", ["cuda", "twins"])
@pytest.mark.parametrize(("num_streams", "rank"), [(4, 320), (3, 32)])
def test_the_up_product_of_a_hyper_connection_mixes_the_streams(monkeypatch, place, num_streams, rank):
    check(
        monkeypatch, place, hyper_connection(np.random.default_rng(2), "BF16", num_streams, rank), "hyper_mix_product"
    )


@pytest.mark.parametrize("place", GPUS)
def test_the_delta_rule_with_runs_that_end_around_the_leading_rows_and_a_stage(place):
    rng = np.random.default_rng(3)
    counts = [(8, 33), (9, 24), (1, 1), (16, 17), (7, 40), (2, 3)]
    compare(place, delta_net_program(rng, key_heads=2, heads=4, size=64), rng, 1e-3, counts)
