"""What one kernel or one collective costs on a cluster. The planner's formulas and dry runs both add these up."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from parlab.layout import Layout
from parlab.planner.constants import FITTED, Constants
from parlab.planner.hardware import PER_HOST, Cluster, CommCost, Placement, ring

PRECISIONS = {"fp32": 4, "tf32": 4, "bf16": 2, "fp16": 2, "fp8": 2}  # bytes in an activation
TILE, DEEP = 256 * 128, 8192  # the numbers in a tile of a result; the longest sum that one core does alone
DIAGONAL = 64  # masked scores that each query computes all the same, since attention works in tiles
HOST_BANDWIDTH = 200e9  # of a host's memory, which limits an optimizer that runs there
SOFTMAX = 16  # a score's exponential takes as long as this many more features in its head


@dataclass(frozen=True)
class Costs:
    """Seconds on one GPU of the cluster. A `precision` is one of PRECISIONS."""

    cluster: Cluster
    constants: Constants = FITTED

    @property
    def launch(self) -> float:
        """What every kernel costs the GPU, however small. The costs below include it."""
        return self.constants.launch

    @property
    def dispatch(self) -> float:
        """What an eager operation costs the host, which works ahead of the GPU: the slower sets the pace.

        The host is taken to spend as long on a fused kernel as on the operations that it replaces.
        """
        return self.constants.dispatch / self.constants.unfused

    @property
    def host_bandwidth(self) -> float:
        """One GPU's share of the bytes a second that its host's memory moves."""
        return HOST_BANDWIDTH / min(self.cluster.per_node, self.cluster.gpus, PER_HOST)

    @property
    def pcie(self) -> float:
        """The bytes a second that a copy to or from the host reaches."""
        return self.cluster.gpu.pcie * self.constants.link

    def runtime(self, layout: Layout) -> float:
        """The bytes of a GPU that CUDA and each axis' communication take."""
        sizes = layout.dp, layout.fsdp, layout.tp, layout.pp, layout.ep, layout.cp
        return self.constants.runtime * (1 + sum(size > 1 for size in sizes))

    def best_rate(self, precision: str = "bf16") -> float:
        """FLOP/s of the GPU's best measured matmul. The gain of fp8 is left to `matmul`."""
        gpu = self.cluster.gpu
        slower = {"fp32": gpu.fp32, "tf32": gpu.tf32 or gpu.fp32}
        return gpu.flops * gpu.best * slower.get(precision, 1)

    def moving(self, nbytes: float) -> float:
        """Reading or writing this many bytes, within a kernel that is counted elsewhere."""
        return nbytes / (self.cluster.gpu.bandwidth * self.constants.memory)

    def memory_bound(self, nbytes: float) -> float:
        """A kernel that reads and writes `nbytes` in all, with too little arithmetic to matter."""
        return self.moving(nbytes) + self.launch

    def matmul(
        self, rows: float, columns: float, depth: float, precision: str = "bf16", batch: float = 1
    ) -> float:
        """`batch` results of rows × columns in one kernel, each number a sum of `depth` products."""
        gpu, constants, word = self.cluster.gpu, self.constants, PRECISIONS[precision]
        results = batch * rows * columns
        # Each core computes a tile at a time, and some stand idle in the last wave. The library limits that
        # loss by halving the tiles, and by splitting very deep sums.
        waves = results / (TILE * gpu.cores)
        idle = (math.ceil(2 * waves) / 2 - waves) * TILE * gpu.cores * min(depth, DEEP)
        flops = 2 * (results * depth + idle)
        seconds = flops / (self.best_rate(precision) * constants.matmul)
        seconds += flops / constants.reuse / gpu.bandwidth
        reading, writing = self.moving(batch * (rows + columns) * depth * word), self.moving(results * word)
        if precision == "fp8" and gpu.fp8 > 1:  # each operand is first scanned for its scale and cast
            seconds = seconds / gpu.fp8 + reading + 2 * self.launch
        return max(seconds, reading) + writing + self.launch

    def attention(
        self,
        heads: float,
        queries: float,
        keys: float,
        head_dim: int,
        precision: str = "bf16",
        causal: bool = True,
        window: int = 0,
        value_dim: int = 0,
    ) -> tuple[float, float]:
        """Fused attention's forward and backward kernels. `heads` counts those of every sequence in the batch.

        It skips what the mask hides, and computes the scores again in backward.
        """
        seen = min(window or keys, keys) / keys
        share = min(1, seen * (1 - seen / 2) + DIAGONAL / keys) if causal else 1
        flops = 2 * heads * queries * keys * share * (head_dim + (value_dim or head_dim))
        rate = self.best_rate(precision) * self.cluster.gpu.flash * self.constants.attention
        forward = flops * (1 + SOFTMAX / head_dim) / rate
        return forward + self.launch, 2.5 * forward + self.launch

    def collective(self, kind: str, nbytes: float, ranks: Sequence[int]) -> CommCost:
        """One call among these ranks of the cluster, on a whole tensor of `nbytes`.

        The kinds are all_reduce, all_gather, reduce_scatter, all_to_all, broadcast, and send between two ranks.
        """
        in_node = Counter(rank // self.cluster.per_node for rank in ranks).values()
        where = Placement(len(ranks), len(in_node), max(in_node), min(in_node))
        return ring(kind, nbytes, self.cluster, where, self.constants)
