"""The kernels that do the work of several launches in decoding, and the launches that may run together."""

import numpy as np
import pytest

from kernels_gpu.sources.matmul_pair import PAIRED_TYPES
from strata.backends.gpu.frame import lower_op
from strata.gguf.random import random_tensor
from strata.gguf.reader import ModelFile
from strata.graph.builder import GraphBuilder
from strata.graph.ops.hyper_mix import hyper_mix
from strata.graph.ops.hyper_write import hyper_write
from strata.graph.ops.matmul import joint_matmul
from strata.graph.ops.receive import receive
from strata.graph.reference import Reference
from strata.models import open_model
from tests.backends.examples import random_norm
from tests.backends.test_qwen_ops import compare, sparse_attention
from tests.support import FIXTURES
from tests.support.devices import GPUS, blank_window, limits_for, run, stage_on, strict_driver

on_each_gpu = pytest.mark.parametrize("place", GPUS)


def check(place, program, x, kernel, tolerance):
    """Holds 32 rows to the reference, and fewer to the same bits. The program must launch the kernel."""
    expected = Reference(program).run(blank_window(32), x)
    with stage_on(place, program, limits_for(32)) as stage:
        context = stage.frame.context(32)
        assert kernel in [item.kernel.name for op in program.ops[1:] for item in lower_op(context, op)]
        together = run(stage, blank_window(32), x)
        np.testing.assert_allclose(together, expected, atol=tolerance * expected.std(), rtol=0)
        for rows in (1, 2, 3, 7, 9):
            np.testing.assert_array_equal(run(stage, blank_window(rows), x[-rows:]), together[-rows:])


@on_each_gpu
@pytest.mark.parametrize(
    ("down_type", "up_type", "num_streams", "width", "rank"),
    [("BF16", "BF16", 4, 1344, 32), ("F32", "F32", 3, 64, 320), ("F16", "F16", 1, 96, 64), ("BF16", "Q8_0", 2, 64, 96)],
)
def test_a_write_with_the_next_down_product(place, down_type, up_type, num_streams, width, rank):
    """The first write absorbs the second reading side, and the last write takes its gates from that."""
    rng, graph = np.random.default_rng(1), GraphBuilder()
    streams = receive(graph, num_streams * width)
    for _ in range(2):
        norm = random_norm(rng, width, num_streams)
        down, inject = (random_tensor(rng, down_type, rows, streams.width) for rows in (rank, num_streams))
        low_rank, gates = joint_matmul(graph, streams, down, inject, norm=norm, scale=0.75)
        mixed = hyper_mix(graph, streams, norm, low_rank, random_tensor(rng, up_type, streams.width, rank))
        streams = hyper_write(graph, streams, mixed, gates)
    x = rng.standard_normal((32, streams.width), np.float32)
    check(place, graph.program(), x, f"fused_hyper_write_decode_{down_type}", 0.03 if up_type == "Q8_0" else 1e-4)


@on_each_gpu
@pytest.mark.parametrize(("first", "second"), PAIRED_TYPES)
def test_a_pair_of_types_between_other_products(place, first, second):
    rng, graph = np.random.default_rng(2), GraphBuilder()
    types = ("F32", first, first, second, second, "F32")
    matrices = [random_tensor(rng, name, 37 + 8 * index, 1024) for index, name in enumerate(types)]
    joint_matmul(graph, receive(graph, 1024), *matrices, scale=0.5)
    codes = rng.integers(-127, 128, (32, 1024))
    codes[:, ::32] = 127  # so that int8 rounds nothing
    check(place, graph.program(), np.float32(codes / 64), f"matmul_pair_{first}_{second}", 1e-4)


@on_each_gpu
def test_one_launch_appends_half_floats_for_attention_and_its_indexer(place):
    """The other formats are in `test_qwen_ops.py`. Every block is selected, since rounded keys may rank otherwise."""
    rng = np.random.default_rng(3)
    compare(place, sparse_attention(rng, 96, top_k=100), rng, 0.01, [(9, 20), (2, 1), (1, 0)], kv="fp16")


def reversing_driver():
    """Returns a driver that runs concurrent launches in the opposite order, and counts those that it has moved."""
    driver = strict_driver("sycl:cpu")
    segment = driver.segment
    driver.num_moved = 0

    def reversed_segment(launches, awaited, capture):
        order, start = [], 0
        for index, launch in enumerate(launches):
            if not launch.is_concurrent:
                start = index
            order.insert(start, index)
            driver.num_moved += start < index
        return segment([launches[index] for index in order], order.index(awaited) if awaited >= 0 else awaited, capture)

    driver.segment = reversed_segment
    return driver


@pytest.mark.parametrize("name", ["qwen4exp", "gemma4", "deepseek2"])
def test_concurrent_launches_give_the_same_bits_in_the_opposite_order(name):
    program = open_model(ModelFile(FIXTURES / f"{name}.gguf")).build_program()

    def logits(driver):
        with stage_on("sycl:cpu", program, limits_for(40, outputs=1), driver=driver) as stage:
            return [run(stage, blank_window(rows, start, outputs=1)) for rows, start in ((40, 0), (3, 40), (1, 43))]

    driver = reversing_driver()
    np.testing.assert_array_equal(logits(driver), logits(None))
    assert driver.num_moved > 0
