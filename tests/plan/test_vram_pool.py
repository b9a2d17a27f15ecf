"""A card's VRAM as one pool, for the stand-ins' real sizes: default contexts, and who may lie where."""

from functools import cache
from itertools import pairwise

import pytest

from benchmarks.standin import plan_tensors, sizes_of, write_hollow
from strata.backends.gpu.workspace import prefill_buffer_sizes
from strata.experts.profile import Ranking
from strata.gguf.reader import ModelFile
from strata.graph.ops.moe import Moe
from strata.kv.pages import pages_for
from strata.models import attach_head, open_model
from strata.options import Options
from strata.plan.hardware import GIB, MIB, Gpu, Hardware
from strata.plan.planner import make_plan
from strata.plan.pools import total

H100 = Gpu("H100", 78 * GIB, overhead=520 * MIB, code_bytes=216 * MIB)
RTX_4060 = Gpu("RTX 4060", int(7.0 * GIB), overhead=300 * MIB, code_bytes=216 * MIB)
IGPU = Gpu("iGPU", 28 * GIB, is_integrated=True)


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    """The files have real headers and sizes, and a hole for their data."""
    folder = tmp_path_factory.mktemp("hollow")

    @cache
    def model(name):
        sizes = sizes_of(name, ring=16)
        write_hollow(folder / name, sizes, plan_tensors(sizes))
        opened = open_model(ModelFile(folder / name))
        if name == "flash-next":
            attach_head(opened, None)
        return opened

    @cache
    def plan(name, gpu, ram=60 * GIB, **options):
        ranking = Ranking.unknown(48, next(model(name).build_program().all(Moe)).experts.count)
        return make_plan(model(name), Hardware(ram, [gpu]), Options.resolve(**options).plan, ranking)

    yield plan
    for path in folder.iterdir():
        path.unlink()


def test_the_flagship_gets_its_whole_context_on_12_gib_at_no_cost_to_a_short_request(plan):
    default = plan("flash-next", H100, vram_budget="12GiB")
    short = plan("flash-next", H100, vram_budget="12GiB", max_context=16384)
    assert default.limits.context == 262144
    assert (default.chunk_rows, default.limits.sequences) == (short.chunk_rows, short.limits.sequences) == (4096, 4)
    assert default.num_slots > 0.99 * short.num_slots
    assert 11.99 * GIB < total(default.vram) == total(default.full_vram) <= 12 * GIB
    assert min(default.vram.values()) > 0 and min(default.full_vram.values()) >= 0
    assert default.vram["expert cache"] - default.full_vram["expert cache"] > 6.5 * GIB


@pytest.mark.parametrize(
    ("gpu", "ram", "options"),
    [
        (RTX_4060, 28 * GIB, {}),
        (RTX_4060, 28 * GIB, {"static_cache": True}),
        (IGPU, 28 * GIB, {}),
        (IGPU, 13 * GIB, {}),
    ],
    ids=["8 GB", "static", "unified", "small unified"],
)
def test_an_agent_fits_by_default(plan, gpu, ram, options):
    assert plan("qwen3-30b", gpu, ram, **options).limits.context >= 32768


def test_on_8_gib_the_flagship_gets_the_largest_chunks_and_a_long_context_still_gets_large_ones(plan):
    result = plan("flash-next", H100, vram_budget="8GiB")
    (stage,) = result.stages
    assert result.chunk_rows == 4096 and total(result.vram) <= 8 * GIB
    occupancy = stage.occupancy(result.limits)
    assert occupancy.fits(4096, [pages_for(30_000)]) and occupancy.fits(2048, [pages_for(55_000)])


@pytest.mark.parametrize("mib", range(1700, 3300, 190))
def test_the_defaults_fit_a_card_that_holds_only_some_layers(plan, mib):
    result = plan("flash-next", Gpu("small", mib * MIB))
    assert result.stages[0].gpu and total(result.stages[0].full_vram) < mib * MIB


def test_a_static_cache_shares_nothing(plan):
    static = plan("flash-next", H100, vram_budget="12GiB", static_cache=True)
    assert static.vram == static.full_vram
    assert static.stages[0].occupancy(static.limits).num_reserved_pages == static.limits.pages


def test_more_vram_never_gives_a_shorter_context(plan):
    plans = [plan("qwen3-30b", H100, vram_budget=f"{gib}GiB") for gib in (4, 12, 23, 30, 78)]
    contexts = [result.limits.context for result in plans]
    assert contexts == sorted(contexts) and contexts[0] < contexts[-1] == 262144
    assert [result.num_slots == result.num_experts for result in plans] == [False, False, True, True, True]
    assert not plans[-1].host_moes


def test_a_default_context_gives_way_to_a_static_cache_of_a_given_size(plan):
    result = plan("qwen3-30b", RTX_4060, static_cache=True, expert_cache=1200)
    assert result.num_slots == 1200 and 4096 <= result.limits.context < 32768


@pytest.mark.parametrize(("name", "budget"), [("flash-next", "12GiB"), ("qwen3-30b", "23GiB")])
def test_nothing_that_is_in_use_at_one_time_overlaps(plan, name, budget):
    result = plan(name, H100, vram_budget=budget)
    (stage,) = result.stages
    arenas = stage.arenas.arenas
    occupancy = stage.occupancy(result.limits)
    assert len(arenas) > 1 and max(arena.size for arena in arenas) <= H100.largest_allocation

    for size_class, sizes in prefill_buffer_sizes(stage.program, result.limits, stage.layout).items():
        # The sequence has as many pages as this size class allows, but for a hole in the middle.
        num_pages = max(count for count in range(result.limits.pages + 1) if occupancy.fits(size_class, [count - 1]))
        occupancy.taken_pages = set(range(num_pages)) - set(range(100, 300))
        spans = [
            (index, page * arena.page_bytes, arena.page_bytes)
            for index, arena in enumerate(arenas)
            for page in occupancy.taken_pages
        ]
        spans += [(*place, size) for place, size in zip(stage.arenas.buffers[size_class], sizes, strict=True)]
        by_pages, by_buffers = occupancy.covered_by_pages(), occupancy.covered_by_buffers(size_class)
        usable = [
            (slots.arena, place * op.experts.expert_bytes, op.experts.expert_bytes)
            for op, slots in stage.layout.borrowed.items()
            for place, is_covered in zip(slots.places, by_pages[op] | by_buffers[op], strict=True)
            if not is_covered
        ]
        spans = sorted(spans + usable)
        assert num_pages > 1500 and (usable or name == "qwen3-30b")
        assert all(start >= 0 and start + size <= arenas[arena].size for arena, start, size in spans)
        assert all(a[0] != b[0] or a[1] + a[2] <= b[1] for a, b in pairwise(spans))
        occupancy.taken_pages = set()


def test_every_layer_loses_slots_alike_as_the_context_grows(plan):
    result = plan("flash-next", H100, vram_budget="12GiB")
    occupancy = result.stages[0].occupancy(result.limits)
    occupancy.taken_pages.update(range(result.limits.pages // 2))
    lost = [covered.mean() for covered in occupancy.covered_by_pages().values()]
    assert len(lost) == 49 and 0.4 < min(lost) <= max(lost) < 0.6
