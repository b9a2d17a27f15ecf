"""What is compared: each setup's stand-in, the flags of both engines, and its rows, in the order of priority."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import click

from benchmarks.side_by_side import workloads
from benchmarks.side_by_side.workloads import Workload

# Strata keeps nothing of a prompt with `cache_prompt: false`. These spare llama-server the same work.
NO_PREFIX_CACHE = "--cache-ram 0 --ctx-checkpoints 0"
FRESH_PROMPTS = f"-ngl 99 -np 1 {NO_PREFIX_CACHE}"
CACHED_PROMPTS = "-ngl 99 -np 1 --cache-ram 16384"
OFFLOAD = "-cmoe -lm none --moe-cache-mib"
MTP = "--spec-type draft-mtp --spec-draft-n-max 3"


@dataclass(frozen=True)
class Row:
    """One workload of a setup. The seconds are estimates for an H100 with 16 cores, and only serve the time budget."""

    name: str
    workload: Workload
    strata_seconds: float
    llama_seconds: float
    llama_flags: str | None = None  # where other flags than the setup's suit llama-server better
    is_alone: bool = False  # It is set against another row or an earlier figure, so llama-server sits it out.


@dataclass(frozen=True)
class Setup:
    """A stand-in in a memory budget. One start of Strata serves all of its rows."""

    name: str
    label: str
    model: str
    strata_flags: str
    llama_flags: str
    rows: tuple[Row, ...]
    start_seconds: float  # an estimate, for one server to load, warm up and stop
    uses_mtp: bool = False
    uses_projector: bool = False
    warm_up_tokens: int = 128
    layers: int | None = None  # fewer than the real model has, so that the file and a copy fit the RAM
    ram_budget: int | None = None  # With one, the stand-in lies on a disk, and the page cache is kept out.

    def name_of(self, row: Row) -> str:
        return f"{self.name}/{row.name}"


@dataclass(frozen=True)
class Share:
    """Sets Strata's speed in one row against that in another. A run that has both rows reports it."""

    label: str
    row: str
    base_row: str
    format: str = "{:.0%}"


def _offloaded_to_12_gib(
    name: str, label: str, model: str, *, cache_mib: tuple[int, int], start_seconds: float, layers: int | None = None
) -> Setup:
    """Returns a setup for decode and prefill. `cache_mib` has llama-server's expert cache for each of the two.

    By the peaks that were measured with smaller caches, those sizes fill 12 GiB.
    """
    decode_cache_mib, prefill_cache_mib = cache_mib
    prefill_flags = f"{FRESH_PROMPTS} -c 8192 -ub 4096 -b 4096 {OFFLOAD} {prefill_cache_mib}"
    return Setup(
        name,
        f"{label}, {layers} layers, 12 GiB" if layers else f"{label}, 12 GiB",
        model,
        "--device cuda --vram-budget 12GiB --spec 1",
        f"{FRESH_PROMPTS} -c 8192 -ub 2048 {OFFLOAD} {decode_cache_mib}",
        (Row("decode", workloads.decode, 10, 16), Row("prefill", workloads.prefill, 4, 7, prefill_flags)),
        start_seconds=start_seconds,
        layers=layers,
    )


LONG_PROMPT = workloads.prefill_then_decode(32_000, 256)

SETUPS = (
    Setup(
        "flash-12g",
        "Flash-Next, 12 GiB",
        "flash-next",
        "--device cuda --vram-budget 12GiB --spec 1",
        f"{FRESH_PROMPTS} -c 16384 -ub 2048 {OFFLOAD} 6500",
        (
            Row("decode", workloads.decode, 8, 14),
            Row("first-token", workloads.first_token, 5, 9),
            Row("prefill", workloads.prefill, 3, 7, f"{FRESH_PROMPTS} -c 16384 -ub 4096 -b 4096 {OFFLOAD} 5200"),
            Row("sampled", workloads.decode_sampled, 8, 14),
        ),
        start_seconds=22,
    ),
    Setup(
        "30b-resident",
        "Qwen3-30B, all resident",
        "qwen3-30b",
        "--device cuda --spec 1",
        f"{FRESH_PROMPTS} -c 36864 -ub 2048",
        (
            Row("decode", workloads.decode, 3, 4),
            Row("prefill", workloads.prefill, 2, 1),
            Row("long", LONG_PROMPT, 4, 6),
        ),
        start_seconds=10,
    ),
    Setup(
        "flash-12g-mtp",
        "Flash-Next, 12 GiB, MTP",
        "flash-next",
        "--device cuda --vram-budget 12GiB",
        f"{FRESH_PROMPTS} -c 16384 -ub 2048 {OFFLOAD} 5800 {MTP}",
        (
            Row("decode", workloads.decode, 6, 13),
            Row("sampled", workloads.decode_sampled, 6, 13),
            Row("agent", workloads.agent, 30, 96, f"{CACHED_PROMPTS} -c 32768 -ub 2048 {OFFLOAD} 4600 {MTP}"),
        ),
        start_seconds=22,
        uses_mtp=True,
    ),
    Setup(
        "flash-resident",
        "Flash-Next, all resident",
        "flash-next",
        "--device cuda --spec 1",
        f"{FRESH_PROMPTS} -c 16384 -ub 4096 -b 4096",
        (
            Row("decode", workloads.decode, 4, 9),
            Row("prefill", workloads.prefill, 2, 4),
            Row("sampled", workloads.decode_sampled, 4, 9),
        ),
        start_seconds=16,
    ),
    Setup(
        "flash-cpu",
        "Flash-Next, CPU only",
        "flash-next",
        "--device cpu --spec 1",
        f"-ngl 0 -dev none -np 1 {NO_PREFIX_CACHE} -c 16384",
        (Row("short", workloads.prefill_then_decode(512, 64), 11, 19),),
        start_seconds=14,
        warm_up_tokens=16,
    ),
    Setup(
        "35b-8g",
        "Qwen3.5-35B, 8 GiB",
        "qwen3.5-35b",
        "--device cuda --vram-budget 8GiB --spec 1",
        f"{FRESH_PROMPTS} -c 36864 -ub 2048 {OFFLOAD} 4500",
        (Row("decode", workloads.decode, 5, 9), Row("long", LONG_PROMPT, 4, 12)),
        start_seconds=13,
    ),
    Setup(
        "30b-12g",
        "Qwen3-30B, 12 GiB",
        "qwen3-30b",
        "--device cuda --vram-budget 12GiB --spec 1",
        f"{FRESH_PROMPTS} -c 36864 -ub 2048 {OFFLOAD} 6000",
        (
            Row("decode", workloads.decode, 6, 9),
            Row("prefill", workloads.prefill, 2, 3),
            Row("long", LONG_PROMPT, 5, 12),
        ),
        start_seconds=13,
    ),
    Setup(
        "flash-resident-mtp",
        "Flash-Next, all resident, MTP",
        "flash-next",
        "--device cuda",
        f"{FRESH_PROMPTS} -c 16384 -ub 4096 -b 4096 {MTP}",
        (
            Row("decode", workloads.decode, 3, 6),
            Row("sampled", workloads.decode_sampled, 3, 6),
            Row("one-client", workloads.one_client, 4, 0, is_alone=True),
            Row("four-clients", workloads.four_clients, 7, 0, is_alone=True),
        ),
        start_seconds=16,
        uses_mtp=True,
    ),
    Setup(
        "flash-clients",
        "Flash-Next, all resident",
        "flash-next",
        "--device cuda --spec 1 --batch 16",
        f"-ngl 99 -np 16 -kvu {NO_PREFIX_CACHE} -c 16384 -ub 4096 -b 4096",
        (Row("clients", workloads.sixteen_clients, 10, 26),),
        start_seconds=16,
    ),
    Setup(
        "flash-8g",
        "Flash-Next, 8 GiB, MTP",
        "flash-next",
        "--device cuda --vram-budget 8GiB",
        "",
        (Row("prefill", workloads.prefill, 6, 0, is_alone=True), Row("decode", workloads.decode, 8, 0, is_alone=True)),
        start_seconds=12,
        uses_mtp=True,
    ),
    Setup(
        "flash-12g-disk",  # as in a PC with 32 GB
        "Flash-Next, 12 GiB, 24 GiB of RAM, MTP",
        "flash-next",
        "--device cuda --vram-budget 12GiB",
        "",
        (Row("decode", workloads.decode, 60, 0, is_alone=True),),
        start_seconds=40,
        uses_mtp=True,
        ram_budget=24 * 2**30,
    ),
    Setup(
        "flash-12g-16k",  # Beside the first setup, this shows what the default context costs a short request.
        "Flash-Next, 12 GiB, context of 16,384",
        "flash-next",
        "--device cuda --vram-budget 12GiB --max-context 16384 --spec 1",
        f"{FRESH_PROMPTS} -c 16384 -ub 2048 {OFFLOAD} 6500",
        (Row("decode", workloads.decode, 8, 14), Row("first-token", workloads.first_token, 5, 9)),
        start_seconds=22,
    ),
    Setup(
        "flash-131k",
        "Flash-Next, 12 GiB, MTP, no drafts from the context",
        "flash-next",
        # This prompt is longer than the ring and so repeats itself, which drafts from the context would exploit.
        "--device cuda --vram-budget 12GiB --suffix-draft 0",
        f"{FRESH_PROMPTS} -c 131072 -ub 2048 {OFFLOAD} 2000 {MTP}",
        (Row("long", workloads.prefill_then_decode(100_000, 256), 19, 73),),
        start_seconds=22,
        uses_mtp=True,
    ),
    Setup(
        "images-12g",
        "Flash-Next with its projector, 12 GiB",
        "flash-next",
        "--device cuda --vram-budget 12GiB --spec 1",
        # The cache is 1,300 MiB smaller than for text, which makes room for the projector and its buffers.
        f"{FRESH_PROMPTS} -c 16384 -ub 2048 {OFFLOAD} 5200",
        (
            Row("image", workloads.first_token_after_image(1920, 1080), 5, 9),
            Row("text", workloads.prefill_then_decode(2048, 384, num_requests=3), 11, 24),
        ),
        start_seconds=22,
        uses_projector=True,
    ),
    Setup(
        "images-cpu",
        "Flash-Next with its projector, 8 layers, CPU only",
        "flash-next",
        "--device cpu --spec 1 --max-context 4096",
        f"-ngl 0 -dev none --no-mmproj-offload -np 1 {NO_PREFIX_CACHE} -c 4096",
        (
            Row("image", workloads.first_token_after_image(640, 480), 12, 20),
            Row("text", workloads.prefill_then_decode(256, 128, num_requests=3), 8, 12),
        ),
        start_seconds=8,
        uses_projector=True,
        warm_up_tokens=16,
        layers=8,
    ),
    _offloaded_to_12_gib(
        "oss-12g", "gpt-oss-120b", "gpt-oss-120b", cache_mib=(9100, 8700), start_seconds=22, layers=24
    ),
    _offloaded_to_12_gib("air-12g", "GLM-4.5-Air", "glm-4.5-air", cache_mib=(7300, 6550), start_seconds=22, layers=24),
    _offloaded_to_12_gib("glm-12g", "GLM-4.7-Flash", "glm-4.7-flash", cache_mib=(9550, 9250), start_seconds=13),
    _offloaded_to_12_gib("gemma-12g", "Gemma 4 26B", "gemma-4-26b", cache_mib=(8400, 7100), start_seconds=13),
    Setup(
        "8b-resident",
        "Qwen3-8B, all resident",
        "qwen3-8b",
        "--device cuda --spec 1",
        f"{FRESH_PROMPTS} -c 8192 -ub 2048",
        (Row("decode", workloads.decode, 5, 5),),
        start_seconds=7,
    ),
)

SHARES = (
    Share("sampled, as a share of greedy", "flash-12g/sampled", "flash-12g/decode"),
    Share("sampled, as a share of greedy", "flash-12g-mtp/sampled", "flash-12g-mtp/decode"),
    Share("sampled, as a share of greedy", "flash-resident/sampled", "flash-resident/decode"),
    Share("sampled, as a share of greedy", "flash-resident-mtp/sampled", "flash-resident-mtp/decode"),
    Share("decode, as a share of that with ample RAM", "flash-12g-disk/decode", "flash-12g-mtp/decode"),
    Share("4 clients against 1", "flash-resident-mtp/four-clients", "flash-resident-mtp/one-client", "{:.2f}×"),
)


def select(patterns: Sequence[str]) -> list[Setup]:
    """Returns the setups with only the rows that match, each in the order of the patterns.

    A pattern is `SETUP/ROW` or just `SETUP`, and may have wildcards.
    """
    chosen: dict[Setup, list[Row]] = {}
    for pattern in patterns:
        full_pattern = pattern if "/" in pattern else f"{pattern}/*"
        matches = [
            (setup, row) for setup in SETUPS for row in setup.rows if fnmatchcase(setup.name_of(row), full_pattern)
        ]
        if not matches:
            names = ", ".join(setup.name_of(row) for setup in SETUPS for row in setup.rows)
            raise click.UsageError(f"No row matches {pattern!r}. The rows are {names}.")
        for setup, row in matches:
            rows = chosen.setdefault(setup, [])
            if row not in rows:
                rows.append(row)
    return [replace(setup, rows=tuple(rows)) for setup, rows in chosen.items()]
