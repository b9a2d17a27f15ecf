"""An engine whose RAM budget holds few of the experts replies as one with ample RAM does."""

import errno
import fcntl
import logging
import os

import numpy as np
import pytest

from strata import Engine
from strata._native.runtime.executor import Outcome
from strata.experts.cache import CachePolicy
from strata.plan import sizing, split, vram
from strata.plan.pools import total
from tests.experts.test_cache import tight_stage
from tests.models.test_architectures import FLAGSHIP
from tests.support import FIXTURES
from tests.support.devices import GPUS, options_for
from tests.support.faults import Faulty, drivers_of
from tests.support.replies import ids_of, together, watching_logits, words

RAM_SHARE = 0.55  # of the experts


def budget_for_few_experts(ample):
    needs = ample.loaded_model.plan.ram
    return total(needs) - int((1 - RAM_SHARE) * needs["locked experts"])


def check_ram_cache(engine, budget):
    """The cache has no more memory than the plan gives it, and experts have been read since it was filled."""
    plan, (stage,) = engine.loaded_model.plan, engine.loaded_model.stages
    store = next(iter(stage._host.layer_stores.values()))
    assert sum(block.entries.nbytes for block in store.ram_cache.blocks) <= plan.ram["streamed experts"]
    assert total(plan.ram) <= budget
    assert store.stagers.transfers_begun > 10 * plan.storage.num_cache_entries


def refuse_direct_reads(monkeypatch):
    def refusing_fcntl(descriptor, command, argument=0, real_fcntl=fcntl.fcntl):
        if command == fcntl.F_SETFL and argument & os.O_DIRECT:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        return real_fcntl(descriptor, command, argument)

    monkeypatch.setattr(fcntl, "fcntl", refusing_fcntl)


def tokens_and_logits(engine):
    prompts = [words(1, 20) * 2, words(2, 70), words(3, 5)]
    requests = [(prompt, {"max_tokens": 8, "seed": seed, "ignore_eos": True}) for seed, prompt in enumerate(prompts)]
    with watching_logits() as logits:
        return [ids_of(events) for events in together(engine, requests)], dict(logits)


@pytest.mark.parametrize("place", ["portable", *GPUS])
def test_requests_with_drafts_get_the_same_bits_with_and_without_direct_reads(place, monkeypatch, caplog):
    """The GPU and the pool round differently, so the cache is static and the share of uploads given."""
    caplog.set_level(logging.INFO)
    options = {"max_context": 128, "prefill": 48, "batch": 2, "spec": 3, "spec_min_p": 0, "conversation_cache_slots": 0}
    options |= options_for(place)
    if place in GPUS:
        options |= {"memory_model": "discrete", "expert_cache": "25%", "static_cache": True, "pcie_frac": 0.5}
    with Engine(FLAGSHIP, resident_experts=True, **options) as ample:
        expected = tokens_and_logits(ample)
        budget = budget_for_few_experts(ample)
    for is_refused in (False, True):
        if is_refused:
            refuse_direct_reads(monkeypatch)
        with Engine(FLAGSHIP, ram_budget=budget, **options) as engine:
            np.testing.assert_equal(tokens_and_logits(engine), expected)
            assert engine.stats.drafts_offered > 0 and len(expected[1]) == 3
            check_ram_cache(engine, budget)
    assert "the experts are read through the page cache" in caplog.text


@pytest.mark.parametrize("gpu", GPUS)
def test_the_self_test_passes_and_the_logits_hold_while_the_kv_cache_takes_slots(gpu, monkeypatch, caplog):
    class Capturing(Faulty):
        def __init__(self, name):
            super().__init__(name)
            self.timeout_seconds = 30

    monkeypatch.setattr(vram, "OWN_TOKENS", 64)
    monkeypatch.setattr(vram, "UNBUFFERED_TOKENS", 256)
    monkeypatch.setattr(sizing, "UNBUFFERED_TOKENS", 256)
    monkeypatch.setattr(split, "MIN_AUTO_CONTEXT", 256)
    path, tokens = FIXTURES / "qwen3moe.gguf", np.random.default_rng(0).integers(0, 200, 1000).tolist()
    options = {"kv": "f32", "max_context": 1024, "prefill": 256, "conversation_cache_slots": 0}
    with Engine(path, device="cpu", **options) as engine:
        reference = engine.logits(tokens)
        reply = list(engine.generate(tokens[:80], max_tokens=20, temperature=0, ignore_eos=True))

    options |= options_for(gpu) | {"memory_model": "discrete"}
    with drivers_of(Capturing), Engine(path, **options) as ample:  # A real driver would count memory of its own.
        plan = ample.loaded_model.plan
        large_buffers = plan.stages[0].buffers(plan.limits).large
        options["vram_budget"] = total(plan.vram) - plan.vram["expert cache"] - large_buffers // 4
    with drivers_of(Capturing), Engine(path, resident_experts=True, **options) as ample:
        budget = budget_for_few_experts(ample)
    with drivers_of(Capturing), Engine(path, ram_budget=budget, **options) as engine:
        tables = engine.loaded_model.stages[0].expert_cache.slot_tables.values()
        num_cached = sum((table >= 0).sum() for table in tables)
        np.testing.assert_allclose(engine.logits(tokens), reference, atol=1e-3, rtol=0)
        assert sum((table >= 0).sum() for table in tables) < num_cached
        assert list(engine.generate(tokens[:80], max_tokens=20, temperature=0, ignore_eos=True)) == reply
        check_ram_cache(engine, budget)
    assert "failed the self-test" not in caplog.text


@pytest.mark.parametrize("is_learning", [True, False])
def test_the_gpus_experts_depend_on_the_ram_cache_but_not_in_the_self_test(is_learning):
    """The self-test compares the bits of its runs, and each of them leaves other experts in RAM."""

    def tables_around_a_chunk(store_in_ram):
        stage.vram_pool.reset()
        assert store_in_ram.read(range(8)) == Outcome.DONE
        tables = []
        for size_class in (256, 1, 1):
            stage.vram_pool.make_room(set(), size_class)
            tables.append([table.tolist() for table in stage.expert_cache.slot_tables.values()])
        return tables

    with tight_stage("sycl:cpu", "stream", CachePolicy(promotion_margin=0)) as stage:
        for slots in stage.expert_cache.slots.values():
            slots.usage.add(np.array([[2, 5], [2, 0]], np.int32))  # The borrowed slot has the hottest expert, 2.
            slots.usage.is_learning = is_learning
        first, *_, last = stage._host.layer_stores.values()
        for one, other in zip(tables_around_a_chunk(first), tables_around_a_chunk(last), strict=True):
            assert (one != other) == is_learning
