"""The logits are right wherever the experts are, also while they move. A failed transfer is a clear error."""

import mmap
import os
import shutil
import threading
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np
import psutil
import pytest

from kernels_gpu.drivers import NoMemory
from strata import Engine, StrataError
from strata._native.runtime.executor import Flag
from strata.backends.gpu.arenas import lay_out_arenas
from strata.cli.bench.model import benchmark
from strata.experts.cache import CachePolicy
from strata.experts.host_store import Storage
from strata.experts.layout import BorrowedSlots, CacheLayout
from strata.gguf.reader import ModelFile
from strata.graph.ops.moe import Moe
from strata.graph.window import Window
from strata.models import open_model
from strata.runtime.stage import Cancelled
from tests.models.test_architectures import FLAGSHIP, check, expected
from tests.support import FIXTURES, TINY
from tests.support.copy_queues import LateCopyQueue
from tests.support.devices import GPUS, limits_for, options_for, run, stage_on, strict_driver

each_gpu = pytest.mark.parametrize("gpu", GPUS)
STORES = {"resident": Storage("resident"), "mmap": Storage("mmap"), "stream": Storage("stream", num_cache_entries=9)}
LIMITS = limits_for(300, context=512)


@contextmanager
def tight_stage(gpu, store, policy, path=FLAGSHIP, seed=0, small_staging_experts=2, large_staging_experts=8):
    """Yields a stage with two slots a layer, of which one is borrowed, and a copy queue whose copies end late."""
    program, driver = open_model(ModelFile(path)).build_program(), strict_driver(gpu)
    moes, driver.copy_queue = list(program.all(Moe)), LateCopyQueue(driver, seed)
    size = moes[0].experts.expert_bytes
    small, large = (small_staging_experts * size,), (large_staging_experts * size,) * 2
    layout = CacheLayout(dict.fromkeys(moes, (5, 2)), small_staging=small, large_staging=large)
    (arena,) = lay_out_arenas(program, LIMITS, layout, driver.largest_allocation).arenas
    last_place = arena.size // size - 1  # The buffers of every chunk that is not small cover the arena's end.
    borrowed = {op: BorrowedSlots(0, (last_place - index,)) for index, op in enumerate(moes)}
    layout = replace(layout, borrowed=borrowed)
    with stage_on(gpu, program, LIMITS, driver=driver, layout=layout, policy=policy, storage=STORES[store]) as stage:
        for splitter in stage.expert_cache.splitters.values():
            splitter.upload_cost = 0.7
        yield stage


def logits_in_chunks(stage, tokens, sizes):
    ends = np.minimum(np.cumsum([0, *sizes]), len(tokens))
    spans = [(start, end) for start, end in zip(ends[:-1].tolist(), ends[1:].tolist(), strict=True) if start < end]
    return np.vstack(
        [run(stage, Window.of_sequence(tokens, range(8), end - start, start, end)) for start, end in spans]
    )


@each_gpu
@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize("share", [None, 0.5])
def test_experts_are_promoted_evicted_and_staged_under_running_requests(gpu, store, share):
    (tokens, logits), rng = expected("qwen4exp"), np.random.default_rng(1)
    with tight_stage(gpu, store, CachePolicy(share, promotion_margin=0), seed=len(store)) as stage:
        for sizes in (rng.integers(1, 9, 96), [3, 1, 70, *[1] * 22], [2, 20, *rng.integers(1, 4, 74)]):
            np.testing.assert_allclose(logits_in_chunks(stage, tokens, sizes), logits, atol=1e-3, rtol=0)
        counts = stage.counters.counts
        assert stage.expert_cache.pending_promotions.num_published > 10
    assert min(counts.values()) > 100
    assert counts["experts_hit"] + counts["experts_staged"] + counts["experts_cpu"] == 3 * 96 * 4 * 3


@each_gpu
def test_slots_that_a_prompt_has_borrowed_are_filled_at_once_after_its_first_token(gpu):
    tokens, logits = expected("qwen4exp")
    with tight_stage(gpu, "resident", CachePolicy(0)) as stage:  # which never promotes
        for start, end, num_cached in ((0, 70, 1), (70, 71, 1), (71, 72, 2), (72, 80, 2)):
            result = run(stage, Window.of_sequence(tokens, range(8), end - start, start, end))
            np.testing.assert_allclose(result, logits[start:end], atol=1e-3, rtol=0)
            assert {int((table >= 0).sum()) for table in stage.expert_cache.slot_tables.values()} == {num_cached}


@each_gpu
@pytest.mark.parametrize("store", STORES)
def test_a_long_chunk_prefetches_its_experts_also_after_a_cancelled_one(gpu, store):
    (tokens, logits), flag = expected("qwen4exp"), Flag()
    long = Window.of_sequence((tokens * 3)[:280], range(8), 280)
    flag.set()
    with tight_stage(gpu, store, CachePolicy(None, promotion_margin=0)) as stage:
        with pytest.raises(Cancelled):
            stage.run(long, cancel=flag)
        np.testing.assert_allclose(logits_in_chunks(stage, tokens[:9], [1] * 9), logits[:9], atol=1e-3, rtol=0)
        stage.counters.reset()
        np.testing.assert_allclose(run(stage, long)[:96], logits, atol=1e-3, rtol=0)
        assert stage.counters.counts["experts_cpu"] == 0 < stage.counters.counts["experts_staged"]


@each_gpu
@pytest.mark.parametrize("store", ["resident_experts", "mmap_experts", "stream_experts"])
@pytest.mark.parametrize(("share", "prefill"), [(0, 7), (0.3, 1), (1, 7), (1, 96)])
def test_every_store_and_share(gpu, store, share, prefill):
    options = {store: True, "pcie_frac": share, "prefill": prefill, "expert_cache": "25%", "stager_threads": 2}
    stats, routed = check("granitemoe", **options, **options_for(gpu))
    assert stats.experts_hit + stats.experts_staged + stats.experts_cpu == routed
    assert stats.experts_staged / (stats.experts_staged + stats.experts_cpu) == pytest.approx(share, abs=0.01)


@pytest.mark.parametrize("store", ["resident_experts", "stream_experts"])
def test_the_stores_without_a_gpu(store):
    stats, routed = check("qwen4exp", device="cpu", prefill=7, **{store: True})
    assert stats.experts_cpu == routed


def test_a_stream_whose_cache_holds_one_layer():
    tokens, logits = expected("qwen4exp")
    with stage_on(
        "portable", open_model(ModelFile(FLAGSHIP)).build_program(), LIMITS, storage=Storage("stream", 8)
    ) as stage:
        np.testing.assert_allclose(logits_in_chunks(stage, tokens, [1] * 20 + [76]), logits, atol=1e-3, rtol=0)


@each_gpu
def test_a_live_cache_follows_the_text_and_a_static_one_repeats_itself(gpu):
    def hits_and_logits(**options):
        with Engine(TINY, expert_cache="50%", prefill=1, pcie_frac=0, **options, **options_for(gpu)) as engine:
            logits = [engine.logits([9] * 40) for _ in range(2)]
            return engine.stats.experts_hit / (80 * 2 * 3), logits

    static, (first, again) = hits_and_logits(static_cache=True)
    np.testing.assert_array_equal(first, again)
    assert static < 0.7 and hits_and_logits()[0] > 0.85


@each_gpu
@pytest.mark.parametrize(("cache", "prefill"), [("auto", 7), ("auto", 96), ("25%", 1), ("100%", 96)])
def test_unified_memory_keeps_one_copy(gpu, cache, prefill):
    options = {"memory_model": "unified", "expert_cache": cache, "max_context": 128, **options_for(gpu)}
    stats, routed = check("qwen4exp", prefill=prefill, **options)
    assert stats.experts_staged == 0 and stats.experts_hit + stats.experts_cpu == routed
    assert {"auto": stats.experts_hit in (0, routed), "25%": 0 < stats.experts_hit < routed}.get(
        cache, not stats.experts_cpu
    )
    allocated = []
    for size in (cache, 0):
        with Engine(FLAGSHIP, **options | {"expert_cache": size}) as engine:
            allocated.append(engine.loaded_model.stages[0].driver.allocated)
    assert allocated[0] == allocated[1]


@pytest.mark.parametrize(
    ("options", "drains"),
    [
        ({}, 0),
        ({"window_sync": True}, 3),
        ({"memory_model": "unified"}, 3),
        ({"memory_model": "unified", "window_sync": False}, 0),
    ],
)
def test_the_queues_are_drained_before_each_window_if_need_be(options, drains, monkeypatch):
    with Engine(TINY, expert_cache="50%", prefill=1, **options, **options_for("sycl:cpu")) as engine:
        driver, calls = engine.loaded_model.stages[0].driver, []
        monkeypatch.setattr(driver, "synchronize", lambda drain=driver.synchronize: calls.append(drain()))
        engine.logits([1, 2, 3])
        assert len(calls) == drains


def test_a_card_too_small_for_the_dense_weights_shares_the_layers():
    def layers_at(budget):
        try:
            with Engine(FLAGSHIP, vram_budget=budget, **options) as engine:
                return len(engine.loaded_model.plan.initial_experts)
        except StrataError:
            return 0

    options = {"max_context": 128, "prefill": 8, **options_for("sycl:cpu")}
    low, high = 2**22, 2**24
    while high - low > 2**15:
        middle = (low + high) // 2
        low, high = (low, middle) if layers_at(middle) >= 4 else (middle, high)  # The MTP head is a fifth.
    assert 0 < layers_at(low) < 4
    stats, routed = check("qwen4exp", vram_budget=low, **options)
    assert 0 < stats.experts_hit < routed


@pytest.mark.parametrize(("device", "share"), [("portable", 0), ("sycl:cpu", 0), ("sycl:cpu", 1)])
def test_a_failed_read_is_an_error_and_the_next_request_is_right(tmp_path, device, share):
    (tokens, logits), path = expected("granitemoe"), shutil.copy(TINY, tmp_path)
    program = open_model(ModelFile(path)).build_program()
    layout = CacheLayout(dict.fromkeys(program.all(Moe), ()), small_staging=(2**20,))
    with stage_on(
        device, program, LIMITS, layout=layout, policy=CachePolicy(share), storage=Storage("stream", 8)
    ) as stage:
        with reads_failing(path), pytest.raises(StrataError, match=r"layer 0 .*error in reading the model's file"):
            logits_in_chunks(stage, tokens, [8])
        np.testing.assert_allclose(logits_in_chunks(stage, tokens, [8] * 12), logits, atol=1e-3, rtol=0)


@contextmanager
def reads_failing(path):
    """Puts an empty file behind its descriptors, which leaves its mapping whole."""
    kept = {file.fd: os.dup(file.fd) for file in psutil.Process().open_files() if file.path == str(path)}
    with open(os.devnull) as empty:
        for descriptor in kept:
            os.dup2(empty.fileno(), descriptor)
    yield
    for descriptor, copy in kept.items():
        os.dup2(copy, descriptor)
        os.close(copy)


@pytest.mark.parametrize("store", ["resident", "mmap"])
@pytest.mark.parametrize("share", [0, 1], ids=["promoted", "staged"])
def test_a_refused_copy_is_an_error_and_never_a_wrong_token(store, share):
    tokens, logits = expected("granitemoe")
    with tight_stage("sycl:cpu", store, CachePolicy(share, promotion_margin=0), TINY) as stage:
        stage.driver.copy_queue.refuses = True
        with pytest.raises(StrataError, match="a copy to it failed"):
            logits_in_chunks(stage, tokens, [1] * 96)
        stage.driver.copy_queue.refuses = False
        with suppress(StrataError):  # for a promotion that was still to fail
            logits_in_chunks(stage, tokens[:1], [1])
        np.testing.assert_allclose(logits_in_chunks(stage, tokens[:30], [1] * 30), logits[:30], atol=1e-3, rtol=0)


def test_a_stuck_promotion_stalls_no_window_and_a_wait_for_it_is_bounded():
    tokens, logits = expected("granitemoe")
    with tight_stage("sycl:cpu", "resident", CachePolicy(0, promotion_margin=0), TINY) as stage:
        stage.driver.copy_queue.is_stuck, stage.expert_cache.stagers.timeout_seconds = True, 0.05
        np.testing.assert_allclose(logits_in_chunks(stage, tokens[:20], [1] * 20), logits[:20], atol=1e-3, rtol=0)
        with pytest.raises(StrataError, match="between two windows: no answer"):
            logits_in_chunks(stage, tokens, [96])
        stage.driver.copy_queue.is_stuck = False


@pytest.mark.parametrize("allocations", [0, 1, 5, 30, 50])
def test_a_failed_allocation_is_one_message(allocations, monkeypatch):
    driver, left = strict_driver("sycl:cpu"), iter(range(allocations))

    def allocate(size, on_host, real=driver.raw_allocate):
        if next(left, None) is None:
            raise NoMemory("The card cannot allocate that.")
        return real(size, on_host)

    monkeypatch.setattr(driver, "raw_allocate", allocate)
    monkeypatch.setattr("strata.startup.devices.open_driver", lambda _: driver)
    with pytest.raises(StrataError, match=r"(?s)cannot allocate that.*--vram-budget.*--device cpu"):
        Engine(FIXTURES / "qwen3moe.gguf", device="sycl:cpu", expert_cache="50%")
    assert "strata-stager" not in {thread.name for thread in threading.enumerate()}


def test_ram_that_the_system_refuses_is_one_message(monkeypatch):
    monkeypatch.setattr("strata.experts.host_store.lazy_zeros", lambda *_, **__: mmap.mmap(-1, 2**62))
    with pytest.raises(StrataError, match="refuses Strata more RAM"):
        Engine(TINY, device="cpu", resident_experts=True)


def test_bench_tells_hits_staged_and_cpu_experts_apart_and_times_the_overlap():
    with Engine(
        TINY, expert_cache="25%", static_cache=True, pcie_frac=0.5, spec=1, **options_for("sycl:cpu")
    ) as engine:
        report = benchmark(engine, prompt_tokens=4, new_tokens=20, runs=1)
    assert 0 < report.hit_rate == pytest.approx(1 - report.staged_rate - report.cpu_rate)
    assert 0 < report.staged_rate == pytest.approx(report.cpu_rate, abs=0.02)
    assert 0 < report.pool_hidden <= 1


@each_gpu
@pytest.mark.parametrize(("room", "num_buffers"), [(3, 1), (8, 1), (4, 2)])
def test_a_shorter_chunk_prefetches_likely_experts_beside_those_of_the_layer_before(
    gpu, room, num_buffers, monkeypatch
):
    """The copy queue ruins a target at once, so a prefetch over experts that are still needed would show."""
    staging = CacheLayout.staging
    monkeypatch.setattr(CacheLayout, "staging", lambda *arguments: staging(*arguments)[:1] * num_buffers)
    (tokens, logits), flag = expected("qwen4exp"), Flag()
    chunk = Window.of_sequence(tokens, range(8), 96)
    flag.set()
    with tight_stage(gpu, "resident", CachePolicy(None), small_staging_experts=room, large_staging_experts=4) as stage:
        share = stage.expert_cache.prefetch_shares[256]
        with pytest.raises(Cancelled):
            stage.run(chunk, cancel=flag)
        for share.value, stage.expert_cache.splitters[256].upload_cost in ((0.1, 0.01), (0.5, 0.01), (0.2, 1e4)):
            stage.counters.reset()
            np.testing.assert_allclose(run(stage, chunk), logits, atol=1e-3, rtol=0)
        counts = stage.counters.counts
    assert counts["experts_staged"] > 0 < counts["experts_cpu"]  # At that cost, only guesses are uploaded.
