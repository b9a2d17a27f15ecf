"""What a process holds while it is idle, and whether that grows."""

from collections.abc import Iterator, Sequence
from statistics import median_low

import psutil

Holdings = dict[str, int]
MEMORY = "MiB"


def holdings(process: psutil.Process) -> Holdings:
    """The memory leaves out the model's mapped pages, which come and go as the kernel likes."""
    memory = process.memory_info()
    return {
        MEMORY: (memory.rss - memory.shared) >> 20,
        "threads": process.num_threads(),
        "descriptors": process.num_fds(),
    }


def levels(samples: Sequence[Holdings]) -> Iterator[tuple[str, int, int]]:
    """Each measure's median in the second quarter of the samples, and in the last. The first is the warm-up."""
    quarter = len(samples) // 4
    early, late = samples[quarter : 2 * quarter], samples[-quarter:]
    for name in samples[0]:
        yield name, median_low(sample[name] for sample in early), median_low(sample[name] for sample in late)


def grown(samples: Sequence[Holdings], slack_mib: int) -> list[str]:
    return [name for name, early, late in levels(samples) if late > early + (slack_mib if name == MEMORY else 0)]
