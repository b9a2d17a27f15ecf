"""A stage on the CPU."""

from strata.backends.cpu.frame import CpuFrame
from strata.backends.cpu.state import CpuMemory
from strata.experts.host import HostResources
from strata.experts.ram_cache import fill_ram_cache
from strata.graph.program import Program
from strata.graph.window import Limits
from strata.runtime.stage import Stage


def cpu_stage(program: Program, limits: Limits, host: HostResources) -> Stage:
    fill_ram_cache(host.layer_stores, host.usage_counts, slots={})
    memory = CpuMemory(program, limits, host.backend)
    return Stage("The CPU", program, limits, CpuFrame(program, limits, host, memory), memory, host)
