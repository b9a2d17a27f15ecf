"""What the lowering of every op works with: the buffers, the size class, and the results of the fusion pass."""

from collections.abc import Generator, Mapping
from dataclasses import dataclass, replace

from kernels_gpu.catalog import KERNELS, Variant
from kernels_gpu.drivers.base import Argument, Buffer, Launch
from kernels_gpu.sources.norm import SAME_ROW
from kernels_gpu.tuning import TUNINGS
from kernels_gpu.window import NUM_OUTPUTS, NUM_ROWS, OUTPUT_ROW
from strata.backends.gpu.arguments import Arguments, flatten
from strata.backends.gpu.items import REPEATED_FLAG, Item, Signal
from strata.backends.gpu.lowering import LOWERINGS
from strata.backends.gpu.resident import Resident, cache_record
from strata.backends.gpu.scratch import WORD, OperandBuffers
from strata.backends.gpu.workspace import Mailbox, Workspace
from strata.experts.cache import SlotView
from strata.gguf.tensor import Tensor
from strata.graph.fusion import fuse
from strata.graph.op import Columns, Op, Operand, Value
from strata.graph.ops.moe import Moe
from strata.graph.program import Program
from strata.graph.window import MAX_DECODE_ROWS, Limits, Pass
from strata.kv.rings import MAX_RING_ROWS

BRIEF_ROWS = 256  # A window of up to this size ends too soon to be worth cancelling.


@dataclass
class Context:
    """Serves to lower one forward pass for one size class."""

    target: str
    is_integrated: bool  # The GPU shares the host's memory, and so is taken to be slow.
    program: Program
    limits: Limits
    capacity: int  # the rows of the size class
    forward_pass: Pass
    resident: Resident
    workspace: Workspace
    mailbox: Mailbox
    slot_views: Mapping[Moe, SlotView]
    host_slot_tables: Buffer
    prefetches_experts: (
        bool  # All misses are uploaded, each layer's during the layer before, and the pool computes none.
    )

    def __post_init__(self) -> None:
        self.is_decode = self.capacity <= MAX_DECODE_ROWS
        self.phase = "decode" if self.is_decode else "prefill"
        self.kernels = KERNELS[self.target]
        self.tuning = TUNINGS[self.target][self.phase]
        self.max_runs = min(self.capacity, self.limits.sequences)
        self.unrolls_rings = self.capacity > MAX_RING_ROWS  # Sliding layers then run on the scratch pages.
        self.ops = self.program.ops_of(self.forward_pass)
        self.fusions = fuse(self.program, self.ops, lambda op: LOWERINGS[type(op)].fusion, self.is_decode)
        self.scratch = self.workspace.scratch_by_op()
        self.offloaded = [op for op in self.ops if isinstance(op, Moe) and self.slot_views[op].can_miss]
        self.moe_layers = {op.layer for op in self.ops if isinstance(op, Moe)}
        self._num_flags = REPEATED_FLAG + 1

    def launch(
        self,
        kernel: str | Variant,
        groups: int,
        weights: Buffer | None = None,
        /,
        **arguments: Argument | OperandBuffers | Arguments,
    ) -> Launch:
        """Returns a launch of so many work-groups. The device may prefetch `weights`, if they read those in order."""
        variant = self.kernels[kernel] if isinstance(kernel, str) else kernel
        return Launch(variant, groups, flatten(arguments), weights)

    def kernel_for(self, kernel: str, matrix: Tensor) -> Variant:
        """Returns the variant of a matrix kernel for this size class and the matrix's quant type."""
        return self.kernels[f"{kernel}_{self.phase}_{matrix.type.name}"]

    def value(self, value: Value) -> Buffer:
        return self.workspace.values[value]

    def columns(self, columns: Columns) -> Arguments:
        """Returns the kernels' record `Strided`."""
        return {"data": self.value(columns.value).after(WORD * columns.start), "stride": columns.value.width}

    def paged(self, op: Op, name: str) -> Arguments:
        """Returns the pages that a part of the op's state has in this window, as the kernels' record `Cache`."""
        part = op.ring_parts(self.limits.kv).get(name)
        if part and self.unrolls_rings:
            return cache_record(part, self.workspace.scratch_pages[name], part.size)
        return self.resident.paged(op, name)

    def page_table(self, op: Op) -> Buffer | None:
        """Returns the page tables for the pages that `paged` gives."""
        if not op.ring_parts(self.limits.kv):
            return self.workspace.page_table
        if self.unrolls_rings:
            return self.workspace.scratch_page_table
        return self.resident.ring_page_tables(op.ring_pages(self.limits))

    def max_rows(self, logit_rows_only: bool) -> int:
        return min(self.capacity, self.limits.outputs) if logit_rows_only else self.capacity

    def row_count(self, logit_rows_only: bool = False) -> Buffer | None:
        """Returns where kernels read the window's number of rows. None spares them the load, if it is always 1."""
        if self.capacity == 1 and not logit_rows_only:
            return None
        return self.workspace.window.after(WORD * (NUM_OUTPUTS if logit_rows_only else NUM_ROWS))

    def prepare(self, op: Op) -> Generator[Item, None, OperandBuffers]:
        """Returns the op's operand. It first yields the launch that writes it, unless an earlier op has done that."""
        operand = op.operand
        assert operand is not None
        if self.fusions[op].prepares_for:
            num_streams = operand.norm.groups if operand.norm else 1
            yield self.launch(
                "norm_quantize",
                num_streams * self.max_rows(operand.logit_rows_only),
                x=self.value(operand.x),
                window=self.workspace.window,
                row_source=OUTPUT_ROW if operand.logit_rows_only else SAME_ROW,
                **self.operand_arguments(operand, num_streams),
            )
        if operand.norm is None and not operand.logit_rows_only:
            return self.emit_plain(operand.x)
        return self.workspace.operand

    def operand_arguments(self, operand: Operand, num_streams: int) -> Arguments:
        """Returns the arguments of a kernel that normalizes its rows and writes them as the operand."""
        norm: Arguments = {
            "weight": self.resident.norm(operand.norm),
            "epsilon": operand.norm.epsilon if operand.norm else 0.0,
            "width": operand.x.width // num_streams,
            "num_streams": num_streams,
        }
        return {"norm": norm, "out": self.workspace.operand, "host_copy": self.host_copy_of(operand)}

    def emitted_arguments(self, op: Op) -> Arguments:
        """Returns those arguments for an op whose rule is `EMITS_NORMALIZED`. It writes an operand in any case."""
        return self.operand_arguments(self.fusions[op].emits or Operand(op.out, None), num_streams=1)

    def emit_plain(self, out: Value) -> OperandBuffers:
        """Returns the buffers for `out` and its int8 form. A lowering that writes to them needs a fusion rule."""
        return replace(self.workspace.operand, values=self.value(out))

    def host_copy_of(self, operand: Operand | None) -> Buffer | None:
        """Returns where a copy of the operand goes, if the pool may have to compute experts of it."""
        if self.prefetches_experts or operand is None:
            return None
        readers = self.program.readers(operand.x)
        if any(reader.operand == operand and reader in self.offloaded for reader in readers):
            return self.mailbox.x
        return None

    def is_awaited(self, op: Moe) -> bool:
        """Tells whether the host waits for this layer's routing."""
        return op in self.offloaded or self.capacity > BRIEF_ROWS

    def staging(self, op: Moe) -> tuple[Buffer | None, int]:
        """Returns the buffer that this layer's misses are uploaded to, and how many fit there. Two take turns."""
        if not self.workspace.staging:
            return None, 0
        turn = self.offloaded.index(op) % len(self.workspace.staging)
        buffer = self.workspace.staging[turn]
        return buffer, min(op.experts.count, buffer.size // op.experts.expert_bytes)

    def next_flag(self) -> Buffer:
        """Returns the host's flag that the next `signal` stands for."""
        return self.mailbox.flags.after(WORD * self._num_flags)

    def signal(self) -> Signal:
        self._num_flags += 1
        return Signal(self._num_flags - 1)
