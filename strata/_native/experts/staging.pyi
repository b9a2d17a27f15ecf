from strata._native.experts.cache import ExpertSlots
from strata._native.experts.host_store import LayerStore
from strata._native.runtime.executor import Step

class Staging:
    def __init__(
        self,
        slots: ExpertSlots,
        layer_store: LayerStore,
        buffer_address: int,
        capacity: int,
        fills_backwards: bool = False,
    ) -> None: ...

class PrefetchExperts(Step):
    def __init__(self, staging: Staging, op_index: int) -> None: ...

class PrefetchShare:
    value: float

class PrefetchLikelyExperts(PrefetchExperts):
    def __init__(self, staging: Staging, op_index: int, previous: Staging | None, share: PrefetchShare) -> None: ...
