import numpy as np
from numpy.typing import NDArray

from kernels_gpu.drivers.segment import Segment
from strata._native.experts.cache import UsageCounts
from strata._native.experts.host_store import LayerStore
from strata._native.experts.staging import PrefetchExperts, Staging
from strata._native.runtime.executor import Step

_Ints = NDArray[np.int32]

def pool_cost(num_rows: float) -> float: ...

class MissSplitter:
    upload_cost: float
    is_repeatable: bool
    is_serial: bool
    pool_seconds: float
    hidden_seconds: float
    def __init__(self, share: float | None) -> None: ...

class CountUsage(Step):
    def __init__(self, usage: UsageCounts, chosen: _Ints) -> None: ...

class LoadExperts(Step):
    layer_store: LayerStore
    def __init__(self, layer_store: LayerStore, chosen: _Ints) -> None: ...

class SplitMisses(Step):
    segment: Segment
    def __init__(
        self,
        staging: Staging,
        splitter: MissSplitter,
        prefetch: PrefetchExperts | None,
        hits_segment: Segment,
        segment: Segment | None,
        chosen: _Ints,
        staging_indexes: _Ints,
    ) -> None: ...

class JoinMisses(Step):
    segment: Segment
    def __init__(self, split: SplitMisses) -> None: ...
