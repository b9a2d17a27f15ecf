"""The steps in which the CPU's pool computes experts. Both back ends use them."""

from collections.abc import Iterator

import numpy as np

from cpu_experts.experts import ExpertLayer, ExpertRunner
from cpu_experts.kernels import Kernels
from strata._native.backends.cpu.moe import Experts
from strata._native.experts.misses import LoadExperts
from strata._native.runtime.executor import Step
from strata.experts.host import HostResources
from strata.gguf.tensor import Tensor
from strata.graph.ops.moe import ExpertWeights, Moe
from strata.host_memory import Floats, Ints


def expert_layer(kernels: Kernels, matrices: tuple[Tensor, ...]) -> ExpertLayer:
    """Returns the pool's view of one op's gate, up and down matrices."""
    gate, up, down = ((matrix.type.name, matrix.data) for matrix in matrices)
    return ExpertLayer(kernels, gate, up, down)


class PooledExperts:
    """Makes the steps in which the pool computes out = base + the weighted experts of x, from GGUF's blocks."""

    def __init__(self, host: HostResources, max_rows: int) -> None:
        self._host = host
        self._max_rows = max_rows
        self._runners: dict[tuple[int, ...], ExpertRunner] = {}

    def routed(
        self, op: Moe, x: Floats, chosen: Ints, weights: Floats, base: Floats | None, out: Floats
    ) -> Iterator[tuple[str, Step]]:
        """Yields the steps, with their labels, for the chosen experts that are not marked as the GPU's."""
        store = self._host.layer_stores[op]
        if store.is_streamed:
            yield "reading experts", LoadExperts(store, chosen)
        runner = self._runner(op.experts, op.top_k)
        biases = op.experts.biases.floats if op.experts.biases else None
        yield "experts", Experts(runner, store.experts, x, chosen, weights, base, out, op.experts.activation, biases)

    def shared(self, expert: ExpertWeights, x: Floats, weights: Floats, base: Floats | None, out: Floats) -> Step:
        """Returns the step for a shared expert, which is a routing of every row to the only expert of a layer."""
        layer = expert_layer(self._host.backend.kernels, expert.matrices)
        chosen = np.zeros(self._max_rows, np.int32)
        return Experts(self._runner(expert, 1), layer, x, chosen, weights, base, out, expert.activation)

    def _runner(self, experts: ExpertWeights, top_k: int) -> ExpertRunner:
        """Ops of the same shape share a runner, and so its scratch memory."""
        shape = (top_k, experts.count, experts.down.rows, experts.intermediate_size)
        if shape not in self._runners:
            backend = self._host.backend
            self._runners[shape] = ExpertRunner(backend.pool, backend.kernels, self._max_rows, *shape)
        return self._runners[shape]
