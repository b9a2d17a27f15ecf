"""Counts the experts that are read from the file when VRAM and RAM together cannot hold them all.

It replays routing through the engine's own caches, host store and steps, on a card that computes and copies nothing.
There is no profile. The first request warms up, and each of the others has a new prompt and a reply.
"""

import mmap
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import click
import numpy as np
from numpy.typing import NDArray

from benchmarks.standin import Sizes
from benchmarks.standin.vocabulary import PHRASE, PHRASE_TOKENS, POPULARITY, TOPIC, TOPIC_TOKENS
from cpu_experts.pool import Pool
from kernels_gpu.drivers.base import Buffer, Driver, Launch
from kernels_gpu.drivers.copy_queue import CopyQueue
from kernels_gpu.drivers.segment import Progress, Segment
from kernels_gpu.window import NUM_ROWS
from strata._native.backends.cpu.backend import Backend
from strata._native.experts.cache import UsageCounts
from strata._native.experts.misses import JoinMisses, LoadExperts, SplitMisses
from strata._native.experts.stagers import TransferGroup
from strata._native.experts.staging import PrefetchExperts, Staging
from strata._native.runtime.executor import Counters, Executor, Flag, Outcome, Step
from strata.experts.cache import CachePolicy, ExpertCache
from strata.experts.host import HostResources
from strata.experts.host_store import HostStore, Storage
from strata.experts.layout import MAX_SMALL_ROWS, BorrowedSlots, CacheLayout
from strata.experts.usage import HALF_LIFE, PROMOTION_MARGIN
from strata.gguf.tensor import BY_NAME, Tensor
from strata.graph.op import Value
from strata.graph.ops.moe import ExpertWeights, Moe, Router
from strata.graph.window import Limits
from strata.kv.formats import KV_FORMATS

Routing = NDArray[np.int32]  # [layers, tokens, top_k]

# These are as in the plan for Flash-Next with --vram-budget 12GiB and --ram-budget 24GiB.
VRAM_SHARE = 0.2  # of all experts
RAM_SHARE = 0.635
# A chunk of up to so many rows covers this share of the slots.
COVERED_SHARES = {MAX_SMALL_ROWS: 0, 256: 0.08, 1024: 0.17, 4096: 0.44}
TOP_K = 10

WIDTH = 32
WARM_UP_TOKENS = 512
LAYERS_PER_READ = 4  # A read in the background takes as long as so many layers, in which no other begins.


class IdleCopyQueue(CopyQueue):
    def start_copy(self, target: int, source: int, size: int, event: int) -> bool:
        return True

    def record_event(self, event: int) -> bool:
        return True

    def poll_event(self, event: int) -> Progress:
        return Progress.FINISHED

    def hold_kernels(self, event: int) -> bool:
        return True


class IdleSegment(Segment):
    """Runs nothing, and claims to be still running at every third poll.

    The engine uploads fewer misses after the GPU was late, and more after it was early. At this rate the two cancel.
    """

    def __init__(self) -> None:
        self._progress = cycle([Progress.RUNNING, Progress.FINISHED, Progress.FINISHED])

    def launch(self) -> bool:
        return True

    def progress(self) -> Progress:
        return next(self._progress)


class IdleCard(Driver):
    name = "An idle card"
    free_memory = 2**40

    def __init__(self) -> None:
        super().__init__()
        self.copy_queue = IdleCopyQueue()
        self._memory: list[NDArray[np.uint8]] = []

    def segment(self, launches: Sequence[Launch], awaited: int, capture: bool) -> Segment:
        return IdleSegment()

    def describe_error(self, code: int) -> str:
        return str(code)

    def raw_allocate(self, size: int, on_host: bool) -> int:
        memory = np.frombuffer(mmap.mmap(-1, size), np.uint8)
        self._memory.append(memory)
        return memory.ctypes.data

    def raw_free(self, buffer: Buffer) -> None: ...

    def raw_copy(self, target: int, source: int, size: int, waits: bool = True) -> None: ...

    def synchronize(self) -> None: ...

    def synchronize_copies(self) -> None: ...


@dataclass
class Totals:
    prompt_reads: int = 0
    awaited_reads: int = 0
    background_reads: int = 0
    hits: int = 0


class Replay:
    """Runs the host's steps of a GPU stage, as `GpuFrame` orders them. The routing stands in for the GPU."""

    def __init__(self, routing: Routing, vram_share: float, ram_share: float, cleanup: ExitStack) -> None:
        self.totals = Totals()
        self._routing = routing
        self._position = 0
        self._busy_layers = 0
        num_layers, _, top_k = routing.shape
        num_experts = int(routing.max()) + 1
        self._moes = moes = [tiny_moe(num_experts, top_k) for _ in range(num_layers)]

        card = IdleCard()
        backend = Backend(Pool([None]), "portable")
        cleanup.callback(backend.pool.close)
        storage = Storage("stream", max(num_experts, round(ram_share * num_layers * num_experts)))
        store = HostStore(moes, storage, backend.kernels, card, 4, cleanup)
        store.load(moes)
        usage_counts = {op: UsageCounts(np.zeros(num_experts), HALF_LIFE) for op in moes}
        self._stores = store.layer_stores
        self._stagers = self._stores[moes[0]].stagers
        host = HostResources(backend, {}, self._stores, store.locked_experts, usage_counts)

        self._num_slots = num_slots = max(1, round(vram_share * num_experts))
        places = np.arange(num_layers * num_slots).reshape(num_layers, -1).tolist()
        borrowed = {op: BorrowedSlots(0, tuple(row)) for op, row in zip(moes, places, strict=True)}
        self._layout = CacheLayout(dict.fromkeys(moes, range(num_slots)), borrowed)
        self._limits = Limits(rows=max(COVERED_SHARES), outputs=1, context=1, vocab_size=1, kv=KV_FORMATS["fp16"])
        arena = card.allocate(num_layers * num_slots * moes[0].experts.expert_bytes)
        policy = CachePolicy(promotion_margin=PROMOTION_MARGIN)
        self._cache = ExpertCache(card, host, self._limits, self._layout, policy, [arena])
        self._cache.upload_initial_experts()
        for splitter in self._cache.splitters.values():
            splitter.upload_cost = 1
        self._segment = IdleSegment()

    def request(self, prompt_tokens: int, reply_tokens: int) -> None:
        self._cover(next(share for rows, share in COVERED_SHARES.items() if prompt_tokens <= rows))
        for op, chosen in self._window(prompt_tokens):
            self.totals.prompt_reads += self._run(self._miss_steps(op, chosen), prompt_tokens)
        self._cover(0)
        self._cache.refill_empty_slots()
        for _ in range(reply_tokens):
            for op, chosen in self._window(1):
                self.totals.hits += int((chosen < 0).sum())
                self.totals.awaited_reads += self._run(self._miss_steps(op, chosen), 1)
                self._promote(op)

    def _cover(self, share: float) -> None:
        by_buffers = np.arange(self._num_slots) >= (1 - share) * self._num_slots
        by_pages = np.zeros_like(by_buffers)
        self._cache.cover_slots(dict.fromkeys(self._moes, by_pages), dict.fromkeys(self._moes, by_buffers))

    def _window(self, num_rows: int) -> Iterator[tuple[Moe, NDArray[np.int32]]]:
        """Yields each op with its routing, in which the hits are marked as the GPU marks them."""
        self._cache.finish_transfers(wait=False)
        for op, routed in zip(self._moes, self._routing[:, self._position : self._position + num_rows], strict=True):
            yield op, np.where(self._cache.slot_tables[op][routed] >= 0, -1 - routed, routed)
        self._position += num_rows

    def _miss_steps(self, op: Moe, chosen: NDArray[np.int32]) -> list[Step]:
        slots, store = self._cache.slots[op], self._stores[op]
        size_class = self._limits.size_class(len(chosen))
        staging = Staging(slots, store, 0, op.experts.count)
        prefetch = None
        if self._layout.is_worth_prefetching(size_class, self._limits):
            prefetch = PrefetchExperts(staging, 0)
        splitter, segment, places = self._cache.splitters[size_class], self._segment, np.empty_like(chosen)
        split = SplitMisses(staging, splitter, prefetch, segment, segment, chosen, places)
        if prefetch:
            return [prefetch, split, JoinMisses(split)]
        return [split, LoadExperts(store, chosen), JoinMisses(split)]

    def _promote(self, op: Moe) -> None:
        if self._busy_layers:
            self._busy_layers -= 1
            return
        num_reads = self._run(list(self._cache.promotions(op)), 1)
        self.totals.background_reads += num_reads
        self._busy_layers = LAYERS_PER_READ * num_reads

    def _run(self, steps: Sequence[Step], num_rows: int) -> int:
        """Runs the steps until all their transfers have ended, and returns how many experts they have read."""
        window = np.zeros(64, np.int32)
        window[NUM_ROWS] = num_rows
        reads_before = self._num_reads()
        executor = Executor(steps, window, window, Counters())
        executor.start(Flag())
        outcomes = {executor.state[0], *map(self._stagers.finish, TransferGroup)}
        if outcomes != {Outcome.DONE}:
            raise click.ClickException(f"A step has failed: {outcomes}")
        return self._num_reads() - reads_before

    def _num_reads(self) -> int:
        """The RAM cache is locked, so the stagers only ever carry matrices from the file."""
        return self._stagers.transfers_begun // len(self._moes[0].experts.matrices)


def tiny_moe(num_experts: int, top_k: int) -> Moe:
    def zeros(*shape: int) -> Tensor:
        return Tensor.from_bytes("zeros", BY_NAME["F16"], shape, np.zeros(shape, np.float16).view(np.uint8))

    router = Router(zeros(num_experts, WIDTH), top_k)
    gate, up, down = (zeros(num_experts, WIDTH, WIDTH) for _ in range(3))
    experts = ExpertWeights(gate, up, down)
    x, out = Value(WIDTH), Value(WIDTH)
    return Moe(layer=0, out=out, x=x, norm=None, router=router, experts=experts, shared=None, scale=1, residual=None)


def standin_routing(num_layers: int, num_tokens: int) -> Routing:
    """Draws router logits with the four parts of the stand-in's embedding, which steers its routers."""
    rng = np.random.default_rng(0)
    popularity, topic, phrase = rng.standard_normal((3, num_layers, Sizes.experts))
    routing = np.empty((num_layers, num_tokens, TOP_K), np.int32)
    for token in range(num_tokens):
        for drift, lifetime in ((topic, TOPIC_TOKENS), (phrase, PHRASE_TOKENS)):
            decay = np.exp(-1 / lifetime)
            drift[:] = decay * drift + (1 - decay**2) ** 0.5 * rng.standard_normal(drift.shape)
        logits = rng.standard_normal(topic.shape) + POPULARITY * popularity + TOPIC * topic + PHRASE * phrase
        routing[:, token] = np.argpartition(-logits, TOP_K)[:, :TOP_K]
    return routing


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option(
    "--traces",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A real model's routing, as benchmarks.cache_policy saves it.  [default: the stand-in's]",
)
@click.option("--layers", type=click.IntRange(1), default=Sizes.layers, help="The layers of the stand-in.")
@click.option("--prompt-tokens", type=click.IntRange(1, max(COVERED_SHARES)), multiple=True, default=[128, 512, 4096])
@click.option("--reply-tokens", type=click.IntRange(1), default=384)
@click.option("--requests", type=click.IntRange(1), default=2, help="So many are counted for each prompt size.")
@click.option("--vram-share", type=click.FloatRange(0, 1), default=VRAM_SHARE, help="The GPU's share of the experts.")
@click.option("--ram-share", type=click.FloatRange(0, 1), default=RAM_SHARE, help="The RAM cache's share.")
def main(
    traces: Path | None,
    layers: int,
    prompt_tokens: Sequence[int],
    reply_tokens: int,
    requests: int,
    vram_share: float,
    ram_share: float,
) -> None:
    longest = max(prompt_tokens)
    num_tokens = min(longest, WARM_UP_TOKENS) + reply_tokens + requests * (longest + reply_tokens)
    routing = np.hstack(list(np.load(traces).values())) if traces else standin_routing(layers, num_tokens)
    if routing.shape[1] < num_tokens:
        raise click.UsageError(
            f"The traces have {routing.shape[1]:,} tokens, and these requests need {num_tokens:,}. "
            "Give smaller --prompt-tokens, --reply-tokens or --requests."
        )
    click.echo("Prompt tokens   Reads for a prompt   Awaited for a token   In the background   GPU hits")
    for size in prompt_tokens:
        with ExitStack() as cleanup:
            replay = Replay(routing, vram_share, ram_share, cleanup)
            replay.request(min(size, WARM_UP_TOKENS), reply_tokens)
            totals = replay.totals = Totals()
            for _ in range(requests):
                replay.request(size, reply_tokens)
        num_decoded = requests * reply_tokens
        click.echo(
            f"{size:13,}{totals.prompt_reads / requests:21,.0f}{totals.awaited_reads / num_decoded:22.1f}"
            f"{totals.background_reads / num_decoded:20.1f}{totals.hits / num_decoded / routing[:, 0].size:11.1%}"
        )


if __name__ == "__main__":
    main()
