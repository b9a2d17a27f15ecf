"""The buffers of a GPU stage's window. All the stage's layers share them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from kernels_gpu.drivers.base import Buffer
from kernels_gpu.sources import argmax
from strata.backends.gpu.lifetimes import Use, lifetimes, share_buffers
from strata.backends.gpu.lowering import LOWERINGS
from strata.backends.gpu.scratch import WORD, OperandBuffers, Scratch, ceil_div, operand_words
from strata.backends.window_record import WindowBuffer
from strata.experts.layout import MAX_SMALL_ROWS, CacheLayout
from strata.experts.sharing import owners
from strata.graph.op import Op, Value
from strata.graph.ops.embed import image_row_width
from strata.graph.ops.moe import Moe
from strata.graph.program import Program
from strata.graph.window import Limits
from strata.kv.rings import MAX_RING_ROWS, num_scratch_pages

MIN_ARRIVALS = 256  # for the kernels that end a window
Allocate = Callable[[int, bool], Buffer]  # It takes the bytes, and whether they lie on the host.


class Workspace:
    """Holds the window's buffers on the device."""

    def __init__(
        self, allocate: Allocate, program: Program, limits: Limits, staging: tuple[int, ...], may_pack: bool = True
    ) -> None:
        """Unless it `may_pack`, only values of one width and scratch of one name share memory."""
        self._allocate = allocate
        self.buffers: list[Buffer] = []
        self._needs = {op: LOWERINGS[type(op)].scratch(op, limits) for op in program.ops}
        self.values: dict[Value, Buffer] = {}
        self._scratch: dict[Op, dict[str, Buffer]] = {}
        if may_pack and limits.rows > MAX_SMALL_ROWS:
            self._allocate_by_lifetime(program, limits)
        else:  # In decoding, a launch may do the work of several ops. These buffers are too small to matter.
            self._allocate_scratch_by_name()
        self._allocate_other_values(program, limits)
        self.operand = self._allocate_operand(program, limits)
        self.page_table = self._allocate_words(WindowBuffer.words(limits, limits.rows))
        self.window = self.page_table.after(WORD * WindowBuffer.table_words(limits))
        argmax_groups = limits.outputs * ceil_div(program.result.width, argmax.LOGITS_PER_GROUP)
        self.argmax_partials = self._allocate_words(argmax_groups * argmax.PARTIAL_FLOATS)
        self.slot_tables = self._allocate_words(max(1, sum(op.experts.count for op in owners(program.ops))))

        self._num_arrivals = max(MIN_ARRIVALS, *(needs.arrivals for needs in self._needs.values()))
        # The arrivals come first, and then each op's counters. One kernel zeroes them all when a window begins.
        self.counters = self._allocate_words(self._num_arrivals + sum(needs.counters for needs in self._needs.values()))
        self.arrivals = self.counters
        self.staging = [self._allocate_words(ceil_div(size, WORD)) for size in staging]
        self.scratch_pages = self._allocate_scratch_pages(program, limits)  # for sliding layers, by the part's name
        self.scratch_page_table = self._allocate_words(WindowBuffer.table_words(limits)) if self.scratch_pages else None

    def scratch_by_op(self) -> dict[Op, Scratch]:
        scratch = {}
        next_counter = self._num_arrivals
        for op, needs in self._needs.items():
            counters = self.counters.after(WORD * next_counter) if needs.counters else None
            scratch[op] = Scratch(self._scratch[op], counters)
            next_counter += needs.counters
        return scratch

    def _allocate_words(self, words: int) -> Buffer:
        self.buffers.append(self._allocate(WORD * words, False))
        return self.buffers[-1]

    def _allocate_by_lifetime(self, program: Program, limits: Limits) -> None:
        """Allocates all scratch, and the values that do not outlast their pass."""
        spans = lifetimes(program)
        uses: dict[Value | tuple[Op, str], Use] = {value: Use(_words(value, limits), *spans[value]) for value in spans}
        for index, (op, needs) in enumerate(self._needs.items()):
            uses |= {(op, name): Use(max(1, words), index, index) for name, words in needs.buffers.items()}
        sizes, buffer_of = share_buffers(uses)
        buffers = [self._allocate_words(words) for words in sizes]
        self.values = {value: buffers[buffer_of[value]] for value in spans}
        for op, needs in self._needs.items():
            self._scratch[op] = {name: buffers[buffer_of[op, name]] for name in needs.buffers}

    def _allocate_scratch_by_name(self) -> None:
        sizes: dict[str, int] = {}
        for needs in self._needs.values():
            for name, words in needs.buffers.items():
                sizes[name] = max(sizes.get(name, 1), words)
        buffers = {name: self._allocate_words(words) for name, words in sizes.items()}
        self._scratch = {op: {name: buffers[name] for name in needs.buffers} for op, needs in self._needs.items()}

    def _allocate_other_values(self, program: Program, limits: Limits) -> None:
        owners = {value: owner for value, owner in program.assign_buffers().items() if value not in self.values}
        buffers = {owner: self._allocate_words(_words(owner, limits)) for owner in dict.fromkeys(owners.values())}
        self.values |= {value: buffers[owner] for value, owner in owners.items()}

    def _allocate_operand(self, program: Program, limits: Limits) -> OperandBuffers:
        widths = [1]
        for op in program.ops:
            if op.operand:
                widths.append(op.operand.x.width)
            if LOWERINGS[type(op)].fusion.can_emit:
                widths.append(op.out.width)
        sizes = operand_words("operand", limits.rows * max(widths))
        return OperandBuffers(*map(self._allocate_words, sizes.values()))

    def _allocate_scratch_pages(self, program: Program, limits: Limits) -> dict[str, Buffer]:
        if limits.rows <= MAX_RING_ROWS:
            return {}
        sizes: dict[str, int] = {}
        for op in program.ops:
            for name, part in op.ring_parts(limits.kv).items():
                num_pages = num_scratch_pages(limits.rows, limits.sequences, limits.ring_pages(part))
                sizes[name] = max(sizes.get(name, 0), num_pages * part.size)
        return {name: self._allocate_words(size // WORD) for name, size in sizes.items()}


class Mailbox:
    """Holds the page-locked memory through which the host and the kernels talk."""

    def __init__(self, allocate: Allocate, program: Program, limits: Limits) -> None:
        def on_host(words: int) -> Buffer:
            return allocate(WORD * words, True)

        self.window = on_host(WindowBuffer.words(limits, limits.rows))
        self.inputs = {op: on_host(_words(op.out, limits)) for op in program.ops if op.comes_from_host}
        image_width = image_row_width(program)
        self.image_rows = on_host(limits.rows * image_width) if image_width else None
        self.result = on_host(_words(program.result, limits))
        self.argmax = on_host(2 * limits.outputs)
        # There is a flag for each segment that the host waits for: one for each router or dense layer, and the last.
        # Any further pauses share one more.
        self.flags = on_host(len({op.layer for op in program.ops}) + len(list(program.all(Moe))) + 2)

        num_values = limits.rows * max((op.x.width for op in program.all(Moe)), default=1)
        self.x = on_host(num_values)  # the experts' input
        self.missed = on_host(num_values)  # the pool's sum of the experts that it has computed
        num_pairs = limits.rows * max((op.top_k for op in program.all(Moe)), default=1)
        self.chosen = on_host(num_pairs)
        self.weights = on_host(num_pairs)
        self.places = on_host(num_pairs)  # where each uploaded expert lies in the staging buffer


class Buffers:
    """Small windows share a workspace. Each larger size class has one in the arenas, and those overlap."""

    def __init__(
        self,
        allocate: Allocate,
        program: Program,
        limits: Limits,
        layout: CacheLayout,
        in_arenas: Mapping[int, Allocate],
    ) -> None:
        """`in_arenas` hands out the buffers of each of the larger size classes."""
        self.mailbox = Mailbox(allocate, program, limits)
        self.small = _workspace(allocate, program, limits, layout, min(limits.rows, MAX_SMALL_ROWS))
        self._large = {size: _workspace(in_arenas[size], program, limits, layout, size) for size in in_arenas}

    def workspace(self, size_class: int) -> Workspace:
        return self.small if size_class <= MAX_SMALL_ROWS else self._large[size_class]


@dataclass(frozen=True)
class Sizes:
    """Says how many bytes a stage's `Buffers` will take."""

    host: int
    small: int
    large: int  # for the largest chunk, unless that is small too

    @property
    def on_device(self) -> int:
        return self.small + self.large


def measure(program: Program, limits: Limits, layout: CacheLayout) -> Sizes:
    """Works out the sizes of the buffers without allocating anything."""
    host_sizes = []

    def count_on_host(size: int, on_host: bool) -> Buffer:
        host_sizes.append(size)
        return _pretend_to_allocate(size, on_host)

    Mailbox(count_on_host, program, limits)
    small = _buffer_sizes(program, limits, layout, min(limits.rows, MAX_SMALL_ROWS))
    large = _buffer_sizes(program, limits, layout, limits.rows) if limits.rows > MAX_SMALL_ROWS else []
    return Sizes(sum(host_sizes), sum(small), sum(large))


def unpacked_bytes(program: Program, limits: Limits) -> int:
    """Returns what the largest window's buffers would take if they did not share memory by their lifetimes."""
    workspace = Workspace(_pretend_to_allocate, program, limits, staging=(), may_pack=False)
    return sum(buffer.size for buffer in workspace.buffers)


def prefill_buffer_sizes(program: Program, limits: Limits, layout: CacheLayout) -> dict[int, list[int]]:
    """Returns, for each size class that is not small, its buffers' sizes in the order in which it allocates them."""
    return {size: _buffer_sizes(program, limits, layout, size) for size in limits.size_classes if size > MAX_SMALL_ROWS}


def _workspace(allocate: Allocate, program: Program, limits: Limits, layout: CacheLayout, rows: int) -> Workspace:
    own_limits = replace(limits, rows=rows, outputs=min(rows, limits.outputs))
    return Workspace(allocate, program, own_limits, layout.staging(rows, limits))


def _buffer_sizes(program: Program, limits: Limits, layout: CacheLayout, rows: int) -> list[int]:
    return [buffer.size for buffer in _workspace(_pretend_to_allocate, program, limits, layout, rows).buffers]


def _pretend_to_allocate(size: int, on_host: bool) -> Buffer:
    return Buffer(0, size, on_host)


def _words(value: Value, limits: Limits) -> int:
    return (limits.outputs if value.logit_rows_only else limits.rows) * value.width
