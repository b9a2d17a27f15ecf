"""Chooses the sizes that the user has left open: the context, the batch and the prefill chunk."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from strata.graph.window import MAX_DECODE_ROWS, SIZE_CLASSES, Limits
from strata.kv.formats import KV_FORMATS
from strata.kv.state import Unit
from strata.models.model import Model
from strata.options import MAX_BATCH, ExpertOptions, MemoryOptions
from strata.plan.hardware import MIB, SLACK_BYTES
from strata.plan.pools import MemoryPool, total
from strata.plan.records import StagePlan, by_pool
from strata.plan.vram import (
    TIGHT_CARD_TOKENS,
    UNBUFFERED_TOKENS,
    lends_buffers,
    lends_unused_pages,
    max_buffer_bytes,
    second_lowering_bytes,
    small_staging_bytes,
)

MIN_AUTO_CONTEXT = 4096
AGENT_CONTEXT = 32768  # Coding agents start at up to 20,000 tokens.
LONG_CONTEXT = 131072
CONTEXT_STEP = 4096  # A context that fills a card is a multiple of this.
MAX_AUTO_BATCH = 4

# An embedding model often runs beside another, so it takes no more memory than it needs to be fast.
EMBEDDING_CONTEXT = 8192  # OpenAI's limit, for which clients cut their documents
EMBEDDING_BATCH = MAX_BATCH  # Its inputs are short, and share prefill chunks.
EMBEDDING_CHUNK = 1024  # if it has no experts to upload

# A KV cache that is reserved at the start may take the largest of these shares of its memory pool.
KV_SHARE = 1 / 6  # of what the dense weights leave, up to LONG_CONTEXT
AGENT_KV_SHARE = 3 / 4  # of the same, but only up to AGENT_CONTEXT
SPARE_KV_SHARE = 1 / 2  # of what the experts leave too. An integrated GPU leaves that to the user's other programs.

# The recurrent state and the rings of all sequences may take this share of what the dense weights leave.
RECURRENT_STATE_SHARE = 0.1

MIN_CHUNK = 64
CPU_CHUNK = 512
UNIFIED_CHUNK = 1024
DISCRETE_CHUNK = 4096  # Each chunk pays for uploading nearly all missing experts, so large ones win.
MAX_LOGITS_BYTES = 32 * MIB


def initial_limits(model: Model, options: MemoryOptions) -> Limits:
    """Returns limits with the sizes that the user has given, and otherwise the longest context and one sequence."""
    longest_context = min(model.context_length, EMBEDDING_CONTEXT) if model.pooling else model.context_length
    return Limits(
        rows=MAX_DECODE_ROWS,
        outputs=MAX_DECODE_ROWS,
        context=options.max_context or longest_context,
        vocab_size=model.vocab_size,
        kv=KV_FORMATS[options.kv],
        sequences=options.batch or 1,
    )


def with_chunk(limits: Limits, chunk_rows: int) -> Limits:
    """Returns limits that take prefill chunks of this size, and decode windows of any."""
    max_outputs = MAX_LOGITS_BYTES // (4 * limits.vocab_size)
    return replace(
        limits, rows=max(MAX_DECODE_ROWS, chunk_rows), outputs=max(MAX_DECODE_ROWS, min(chunk_rows, max_outputs))
    )


def choose_context(stages: Sequence[StagePlan], limits: Limits, options: ExpertOptions) -> int:
    """Returns the longest context, up to that of the `limits`, for which every memory pool has room."""
    context = limits.context
    for pool, pool_stages in by_pool(stages).items():
        if pool.gpu and lends_unused_pages(stages, options):
            context = min(context, _longest_context_on_card(pool, pool_stages, limits, options))
        else:
            context = min(context, _longest_reserved_context(pool, pool_stages, limits))
    return context


def shorter_contexts(context: int) -> list[int]:
    """Returns the powers of two below a context that may be a default, the longest first."""
    return [2**power for power in reversed(range((context - 1).bit_length())) if 2**power >= MIN_AUTO_CONTEXT]


def choose_batch(stages: Sequence[StagePlan], limits: Limits) -> int:
    """Returns how many sequences run at once. They share the KV cache, but not recurrent state or rings."""
    batch = MAX_AUTO_BATCH if stages[-1].program.gives_logits else EMBEDDING_BATCH
    for pool, pool_stages in by_pool(stages).items():
        sequence_bytes = sum(stage.sequence_bytes(limits) for stage in pool_stages)
        allowed = int(RECURRENT_STATE_SHARE * _left_by_weights(pool, pool_stages))
        batch = min(batch, allowed // max(1, sequence_bytes))
    return max(1, batch)


def choose_chunk(stages: Sequence[StagePlan], limits: Limits, options: ExpertOptions) -> int:
    """Starts from the chunk that suits the slowest device, and halves it until its buffers fit on every card."""
    chunk_rows = min(limits.context, *map(_preferred_chunk, stages))
    if not (stages[-1].program.gives_logits or any(stage.moes for stage in stages)):
        chunk_rows = min(chunk_rows, EMBEDDING_CHUNK)
    short_chat = limits
    if lends_unused_pages(stages, options):
        short_chat = replace(limits, context=min(limits.context, UNBUFFERED_TOKENS))
    for pool, pool_stages in by_pool(stages).items():
        if pool.is_ram:
            continue
        allowed = _room_for_prefill(pool, pool_stages, short_chat, options)
        while chunk_rows > MIN_CHUNK and _prefill_bytes(pool_stages, with_chunk(limits, chunk_rows)) > allowed:
            if _may_exceed_share(pool, pool_stages, with_chunk(limits, chunk_rows), allowed, options):
                break
            chunk_rows //= 2
    return chunk_rows


def small_buffer_bytes(stages: Sequence[StagePlan], limits: Limits) -> int:
    """Returns the size of the buffers that decoding and the smallest prefill chunk need."""
    return sum(stage.buffers(with_chunk(limits, MIN_CHUNK)).small for stage in stages)


def _left_by_weights(pool: MemoryPool, stages: Sequence[StagePlan]) -> int:
    return pool.usable_by(len(stages)) - sum(stage.dense_bytes for stage in stages)


def _longest_context_on_card(
    pool: MemoryPool, stages: Sequence[StagePlan], limits: Limits, options: ExpertOptions
) -> int:
    """An unused page costs nothing here, so a full KV cache may take all but the buffers of small windows."""
    room = _left_by_weights(pool, stages)
    staging = sum(small_staging_bytes(stage, room) for stage in stages if stage.moes)
    usable = pool.usable_by(len(stages)) - second_lowering_bytes(pool, stages, options) - staging

    def is_too_long(context: int) -> bool:
        sized = replace(limits, context=context)
        needed = sum(total(stage.fixed_needs(sized)) for stage in stages) + small_buffer_bytes(stages, sized)
        return needed > usable or not _can_allocate_pages(stages, sized)

    contexts = [*range(MIN_AUTO_CONTEXT, limits.context, CONTEXT_STEP), limits.context]
    return contexts[max(0, bisect_left(contexts, True, key=is_too_long) - 1)]


def _longest_reserved_context(pool: MemoryPool, stages: Sequence[StagePlan], limits: Limits) -> int:
    """Here the KV cache keeps experts or the prefix cache out, whether it is used or not."""
    room = _left_by_weights(pool, stages)
    is_unified = any(stage.is_unified for stage in stages)
    spare = 0 if is_unified else room - sum(stage.expert_bytes for stage in stages)
    for context in [limits.context, *shorter_contexts(limits.context)]:
        sized = replace(limits, context=context)
        allowed = SPARE_KV_SHARE * spare
        if context <= LONG_CONTEXT:
            allowed = max(allowed, (AGENT_KV_SHARE if context <= AGENT_CONTEXT else KV_SHARE) * room)
        if sum(stage.program.state_bytes(sized) for stage in stages) <= allowed and _can_allocate_pages(stages, sized):
            break
    return context


def _can_allocate_pages(stages: Sequence[StagePlan], limits: Limits) -> bool:
    """A GPU needs all pages of one layer's keys, or of its values, in one allocation."""
    return all(
        part.size * limits.pages <= stage.gpu.largest_allocation
        for stage in stages
        if stage.gpu
        for op in stage.program.ops
        for part in op.state(limits.kv).values()
        if part.unit == Unit.PAGE
    )


def _preferred_chunk(stage: StagePlan) -> int:
    if stage.gpu is None:
        return CPU_CHUNK
    return UNIFIED_CHUNK if stage.is_unified else DISCRETE_CHUNK


def _room_for_prefill(pool: MemoryPool, stages: Sequence[StagePlan], limits: Limits, options: ExpertOptions) -> float:
    """Returns the VRAM that the activations of a prefill chunk may take, beside the KV cache of these `limits`."""
    room = pool.usable_by(len(stages)) - sum(total(stage.fixed_needs(limits)) for stage in stages)
    if not any(stage.moes for stage in stages):
        return room - small_buffer_bytes(stages, limits)
    allowed = max_buffer_bytes(room, options)
    # Up to half is left for each stage's two staging buffers, which hold a layer's experts each.
    staging = 2 * sum(map(_layer_bytes, stages))
    return min(allowed - min(allowed / 2, staging), _left_by_decoding(pool, stages, limits, options) - SLACK_BYTES)


def _left_by_decoding(pool: MemoryPool, stages: Sequence[StagePlan], limits: Limits, options: ExpertOptions) -> int:
    """Returns the VRAM that a card with experts has beyond all that its small windows need."""
    room = pool.usable_by(len(stages)) - sum(total(stage.fixed_needs(limits)) for stage in stages)
    staging = sum(small_staging_bytes(stage, room) for stage in stages if stage.moes)
    return room - staging - second_lowering_bytes(pool, stages, options) - small_buffer_bytes(stages, limits)


def _may_exceed_share(
    pool: MemoryPool, stages: Sequence[StagePlan], limits: Limits, share: float, options: ExpertOptions
) -> bool:
    """Tells whether a chunk whose activations exceed their `share` may borrow nearly all slots of a small card.

    It may if half of it is a size class that keeps to the share. Prefill goes on in that once the pages need the room,
    so a long context loses nothing.
    """
    half = limits.rows // 2
    if not (lends_buffers(options) and any(stage.moes for stage in stages) and half in SIZE_CLASSES):
        return False
    if _prefill_bytes(stages, with_chunk(limits, half)) > share:
        return False
    chat = replace(limits, context=min(limits.context, TIGHT_CARD_TOKENS))
    staging = sum(map(_layer_bytes, stages))
    return _prefill_bytes(stages, limits) + staging <= _left_by_decoding(pool, stages, chat, options)


def _layer_bytes(stage: StagePlan) -> int:
    """Returns the size of a staging buffer that holds all experts of any one layer."""
    return max((op.experts.nbytes for op in stage.moes), default=0)


def _prefill_bytes(stages: Sequence[StagePlan], limits: Limits) -> int:
    return sum(stage.buffers(limits).large for stage in stages)
