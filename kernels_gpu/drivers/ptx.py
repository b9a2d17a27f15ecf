"""Fits a kernel's PTX to the card that loads it, and wraps it in what lets launches overlap.

By the PTX ISA, from compute capability 9.0 on:
- A launch that is marked as programmatic may start once all groups of the one before have run `launch_dependents`.
- `griddepcontrol.wait` returns when that one has ended and its writes are visible. Otherwise it does nothing.

So a kernel asks for its weights, waits, and then lets the next one start and do the same. One that runs beside the
launch before it waits at its end instead, so that its own end stands for both.
"""

import re

from kernels_gpu.catalog import Variant
from kernels_gpu.drivers.base import Launch

TARGETS = (75, 80, 90)  # compute capabilities that bring instructions which the kernels use
OVERLAPPING = 90
GRAIN = 16  # bytes of a prefetch
RIDERS = ("weights", "weight_bytes", "weight_share", "is_beside", "clock")  # parameters after the kernel's own

PROLOGUE = """
.reg .pred %leads, %leads_all, %beside, %timed, %fetches, %closes;
.reg .b32 %thread, %group, %count;
.reg .b64 %weights, %left, %share, %start, %flag, %stamps, %time;
mov.u32 %thread, %tid.x;
mov.u32 %group, %ctaid.x;
setp.eq.u32 %leads, %thread, 0;
setp.eq.and.u32 %leads_all, %group, 0, %leads;
SINCE(90) ld.param.u64 %weights, [weights];
SINCE(90) ld.param.u64 %left, [weight_bytes];
SINCE(90) ld.param.u64 %share, [weight_share];
SINCE(90) cvt.u64.u32 %start, %group;
SINCE(90) mul.lo.u64 %start, %start, %share;
SINCE(90) sub.s64 %left, %left, %start;
SINCE(90) min.s64 %left, %left, %share;
SINCE(90) cvt.u32.u64 %count, %left;
SINCE(90) add.u64 %weights, %weights, %start;
SINCE(90) setp.gt.and.s64 %fetches, %left, 0, %leads;
SINCE(90) @%fetches cp.async.bulk.prefetch.L2.global [%weights], %count;
SINCE(90) ld.param.u64 %flag, [is_beside];
SINCE(90) setp.ne.u64 %beside, %flag, 0;
SINCE(90) @%beside fence.acq_rel.gpu;
SINCE(90) @!%beside griddepcontrol.wait;
SINCE(90) griddepcontrol.launch_dependents;
ld.param.u64 %stamps, [clock];
setp.ne.and.u64 %timed, %stamps, 0, %leads_all;
@%timed mov.u64 %time, %globaltimer;
@%timed st.global.u64 [%stamps], %time;
"""
EPILOGUE = """
ld.param.u64 %stamps, [clock];
setp.ne.and.u64 %timed, %stamps, 0, %leads;
@%timed mov.u64 %time, %globaltimer;
@%timed red.global.max.u64 [%stamps + 8], %time;
SINCE(90) and.pred %closes, %beside, %leads_all;
SINCE(90) @%closes griddepcontrol.wait;
ret;
"""


def fit(kernel: Variant, capability: int) -> bytes:
    """A line that starts with SINCE(n) or BEFORE(n) is only for such cards. 8.6 is written 86."""
    target = max(each for each in TARGETS if each <= capability)
    head, entry = kernel.code().decode().split(f".entry {kernel.name}(")
    parameters, entry = entry.split(")", 1)
    limits, body = entry.split("{", 1)
    parameters += "".join(f", .param .u64 {name}" for name in RIDERS)
    limits += f".minnctapersm {kernel.residents}\n" if kernel.residents else ""
    text = f"{head}.entry {kernel.name}({parameters}){limits}{{{PROLOGUE}{body.replace('ret;', EPILOGUE)}"

    def select(line: re.Match[str]) -> str:
        return line[3] if (target >= int(line[2])) == (line[1] == "SINCE") else ""

    return re.sub(r"(SINCE|BEFORE)\((\d+)\) (.*)", select, text).replace("sm_75", f"sm_{target}", 1).encode()


def riders(launch: Launch) -> list[int]:
    """Each group asks for an equal share of the weights."""
    address, size = (launch.weights.address, launch.weights.size // GRAIN * GRAIN) if launch.weights else (0, 0)
    share = -(-size // (launch.groups * GRAIN)) * GRAIN
    return [address, size, share, launch.is_beside, launch.clock.address if launch.clock else 0]
