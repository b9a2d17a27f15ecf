"""No launch and no batch comes near a driver's watchdog. The work is counted from the grids, and nothing is timed."""

from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.standin import Sizes, plan_tensors, write_hollow
from kernels_gpu.drivers.base import Buffer, Driver, Launch
from strata._native.backends.gpu.batches import Batches, ClearFlag
from strata._native.backends.gpu.handoff import Submit
from strata._native.experts.misses import SplitMisses
from strata.backends.gpu import watchdog
from strata.backends.gpu.context import Context
from strata.backends.gpu.frame import lower_op
from strata.backends.gpu.items import HandOff, Pause, Signal
from strata.backends.gpu.resident import Resident
from strata.backends.gpu.workspace import Mailbox, Workspace
from strata.experts.cache import CachePolicy, SlotView
from strata.experts.layout import CacheLayout
from strata.gguf.random import random_tensor
from strata.gguf.reader import ModelFile
from strata.gguf.tensor import BY_NAME, Tensor
from strata.graph.attention_head import AttentionHead, Rope
from strata.graph.builder import GraphBuilder
from strata.graph.norm import Norm
from strata.graph.ops.attention import attention
from strata.graph.ops.latent_attention import latent_attention
from strata.graph.ops.matmul import joint_matmul, lm_head, matmul
from strata.graph.ops.moe import ExpertWeights, Moe, Router, SharedExpert, moe
from strata.graph.ops.receive import receive
from strata.graph.window import Pass
from strata.models import open_model
from tests.support.devices import GPUS, blank_window, limits_for, run, stage_on

SLOW_IGPU = 2**37  # multiply-adds in a second
# These kernels make a few passes over a window's activations, or have only a small matrix in decoding.
BRIEF_KERNELS = (
    *("attention_merge", "combine", "copy_rows", "dispatch_staged", "embed", "fused_", "gated_activation", "hyper_mix"),
    *("indexer_append", "indexer_pick", "kv_append", "ngram_", "norm_quantize", "route", "skip_tasks"),
    *("dispatch_heads", "latent_append", "add_splits", "delta_prepare", "delta_finish"),
)


def hollow(*shape, kind="Q4_K"):
    quant = BY_NAME[kind]
    return Tensor("hollow", quant, shape, np.broadcast_to(np.uint8(0), (*shape[:-1], quant.bytes_for(shape[-1]))))


def attention_layer(graph, width, num_heads):
    x = receive(graph, width)
    q, k, v = joint_matmul(graph, x, hollow(128 * num_heads, width), hollow(1024, width), hollow(1024, width))
    attended = attention(graph, q, k, v, AttentionHead(128, Rope(128, 1e6, interleaved=False)), scale=1.0)
    return matmul(graph, attended, hollow(width, 128 * num_heads))


def llama_405b(_folder):
    graph = GraphBuilder()
    hidden = matmul(graph, attention_layer(graph, 16384, 128), hollow(53248, 16384))
    lm_head(graph, matmul(graph, hidden, hollow(16384, 53248)), hollow(128256, 16384))
    return graph.program()


def qwen3_480b(_folder):
    graph = GraphBuilder()
    experts = ExpertWeights(hollow(160, 2560, 6144), hollow(160, 2560, 6144), hollow(160, 6144, 2560))
    moe(graph, attention_layer(graph, 6144, 96), Router(hollow(160, 6144), top_k=8), experts)
    return graph.program()


def deepseek_v3(_folder):
    graph = GraphBuilder()
    q, kv = joint_matmul(graph, receive(graph, 1536), hollow(128 * 192, 1536), hollow(576, 1536))
    k_b, v_b = hollow(128, 512, 128, kind="Q8_0"), hollow(128, 128, 512)
    rope = Rope(64, 1e4, interleaved=True)
    latent_attention(graph, q, kv, latent_norm=Norm.weightless(512, 1e-6), rope=rope, k_b=k_b, v_b=v_b, scale=1.0)
    return graph.program()


def flagship(folder):
    """The file has the real header for four layers, and a hole for its data."""
    sizes, path = Sizes(layers=4, vocab=2048, ring=16, ple_rows=32), folder / "flagship.gguf"
    write_hollow(path, sizes, plan_tensors(sizes))
    return open_model(ModelFile(path)).build_program()


@pytest.fixture(scope="module", params=[llama_405b, qwen3_480b, deepseek_v3, flagship])
def program(request, tmp_path_factory):
    return request.param(tmp_path_factory.mktemp("hollow"))


def context_on_paper(program, rows, target="spv"):
    """Returns the context of an iGPU that has half of the experts. None of its memory exists."""

    def allocate(size, on_host=False):
        return Buffer(0, size, on_host)

    vast = allocate(2**40)
    limits = limits_for(rows, "fp16", context=2**18)
    driver = SimpleNamespace(allocate=allocate, store=lambda *arrays: allocate(sum(each.nbytes for each in arrays)))
    halves = {op: op.experts.count // 2 for op in program.all(Moe)}
    return Context(
        target=target,
        is_integrated=True,
        program=program,
        limits=limits,
        capacity=rows,
        forward_pass=Pass.TARGET,
        resident=Resident(driver, program, limits, SimpleNamespace(part=lambda op, name: (vast, 2**20))),
        workspace=Workspace(allocate, program, limits, staging=(vast.size,)),
        mailbox=Mailbox(allocate, program, limits),
        slot_views={op: SlotView(half, vast, half, None, 0, can_miss=True) for op, half in halves.items()},
        host_slot_tables=vast,
        prefetches_experts=False,
    )


def paced_items(context):
    pacer = watchdog.Pacer(context)
    return [item for op in context.ops for item in pacer.pace(lower_op(context, op))]


def multiply_adds(launch, context):
    """Counts what the launch's grid does if every work-group is busy. It does not look at `Launch.work`."""
    name, arguments, rows = launch.kernel.name, launch.arguments, context.capacity
    tile = launch.kernel.constants.get("tile")
    if name.startswith("matmul_pair"):
        log2_splits = min(arguments["first_log2_splits"], arguments["second_log2_splits"])
        return launch.groups * (tile.rows >> log2_splits) * min(rows, tile.inputs) * arguments["first_matrix_columns"]
    if name.startswith(("matmul", "gate_up", "down")):
        columns = arguments["width" if name.startswith("gate_up") else "matrix_columns"]
        return launch.groups * (tile.rows >> arguments.get("log2_splits", 0)) * min(rows, tile.inputs) * columns
    if name.startswith("attention_tiled"):
        keys_left = context.limits.context // arguments["division_max_splits"] - arguments["division_span_start"]
        keys = min(keys_left, arguments["division_span_length"])
        return (
            launch.groups * tile.queries * keys * (arguments["layer_heads_size"] + arguments["layer_heads_value_size"])
        )
    if name.startswith(("attention_decode", "attention_prefill")):
        keys = arguments["mask_num_blocks"] * arguments["mask_block_size"] or context.limits.context
        per_key = arguments["heads_size"] + arguments["heads_value_size"]
        return launch.groups // arguments["splits_limit"] * tile.heads * keys * per_key
    if name.startswith(("indexer_scores", "indexer_select")):
        query_width = arguments["indexer_num_heads"] * arguments["indexer_head_size"]
        return arguments["scores_num_rows"] * arguments["scores_pitch"] * query_width
    if name == "delta_net":
        return launch.groups * min(rows, arguments["max_rows"]) * 4 * arguments["layer_head_size"] ** 2
    if name == "delta_scan":
        return arguments["layer_num_heads"] * rows * 4 * arguments["layer_head_size"] ** 2
    if name.startswith("split_matmul"):
        return launch.groups * tile.rows * tile.inputs * arguments["matrix_columns"] // arguments["num_splits"]
    assert name.startswith(BRIEF_KERNELS), f"{name} is new: count its work, or list it as brief"
    return 0


@pytest.mark.parametrize("rows", [1, 32, 256, 4096])
def test_no_batch_takes_a_slow_igpu_more_than_a_second_and_no_wait_nears_the_timeout(program, rows):
    context = context_on_paper(program, rows)
    segments, waits = [[]], [0]
    for item in paced_items(context):
        match item:
            case Launch():
                segments[-1].append(item)
                waits[-1] += multiply_adds(item, context)
            case Signal():
                waits.append(0)
            case HandOff():  # The hits have been counted as if they had all pairs, so the staged add nothing to a wait.
                segments += [item.staged, []]
            case Pause():
                segments.append([])

    for segment in segments:
        batches = list(watchdog.batches(context, segment))
        assert [index for batch in batches for index in batch] == list(range(len(segment)))
        for batch in batches:
            assert sum(multiply_adds(segment[index], context) for index in batch) <= SLOW_IGPU
    assert 0 < max(waits) <= SLOW_IGPU * Driver.timeout_seconds / 2


def test_nvidia_gets_no_further_pauses_or_batches(program):
    context = context_on_paper(program, 4096, target="ptx")
    items = paced_items(context)
    launches = [item for item in items if isinstance(item, Launch)]
    assert len(items) == sum(1 for op in context.ops for _ in lower_op(context, op))
    assert list(watchdog.batches(context, launches)) == [range(len(launches))]
    assert max(launch.work for launch in launches) <= 2**40


def small_program():
    rng, graph = np.random.default_rng(0), GraphBuilder()
    x = receive(graph, 64)
    bias = random_tensor(rng, "F32", 288)
    hidden = matmul(graph, x, random_tensor(rng, "Q8_0", 288, 64), bias=bias)
    hidden = matmul(graph, hidden, random_tensor(rng, "Q8_0", 64, 288), residual=x)
    routed, shared = (ExpertWeights(*(random_tensor(rng, "Q8_0", count, 64, 64) for _ in range(3))) for count in (6, 1))
    router = Router(random_tensor(rng, "Q8_0", 6, 64), top_k=3)
    mixed = moe(graph, hidden, router, routed, shared=SharedExpert(shared, None))
    matmul(graph, mixed, random_tensor(rng, "Q8_0", 288, 64))
    return graph.program()


@pytest.mark.parametrize("place", GPUS)
def test_divided_work_gives_the_same_bits(place, monkeypatch):
    """The limits are lowered until each launch has one tile of rows or one task. Half of the experts are uploaded."""
    program = small_program()
    (op,) = program.all(Moe)
    staging = (3 * op.experts.expert_bytes,)
    layout = CacheLayout({op: range(3)}, small_staging=staging, large_staging=staging)
    counts = (70, 150) if place == "sycl:cpu" else (5, 70, 150, 1)  # It builds kernels slowly.
    inputs = [np.random.default_rng(rows).standard_normal((rows, 64), np.float32) for rows in counts]

    def results_and_steps():
        with stage_on(place, program, limits_for(150), layout=layout, policy=CachePolicy(upload_share=1)) as stage:
            results = [run(stage, blank_window(len(x)), x) for x in inputs]
            kernels = {item.kernel.name for item in lower_op(stage.frame.context(150), op) if isinstance(item, Launch)}
            return np.concatenate(results), stage.frame.lower(150), kernels

    whole, *_ = results_and_steps()
    for name in ("TENSOR_CORE_WORK", "DISCRETE_WORK", "INTEGRATED_WORK"):
        monkeypatch.setattr(watchdog, name, 2**17)
    divided, steps, kernels = results_and_steps()
    np.testing.assert_array_equal(divided, whole)
    assert "skip_tasks" in kernels
    if place != "cuda":
        assert sum(isinstance(step, ClearFlag) for step in steps) > 1
        for kind in (Submit, SplitMisses):
            assert any(isinstance(step, kind) and isinstance(step.segment, Batches) for step in steps)
