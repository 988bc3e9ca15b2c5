"""A training run to be estimated, checked, and cut into what one GPU holds."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from parlab._checks import check_flag, check_number, check_whole
from parlab.layout import Layout
from parlab.planner.constants import FITTED, Constants
from parlab.planner.hardware import Cluster, CommCost, evenly_spaced, ring
from parlab.planner.kernels import PRECISIONS, Costs
from parlab.planner.shapes import ModelShape
from parlab.schedules import BUILTINS, Schedule, equal_split, schedule

KERNELS = ("fused", "megatron", "compiled", "eager")
MAX_PP = 128
_cached_schedule = lru_cache(maxsize=128)(schedule)


def light_ends(layers: int, stages: int) -> tuple[int, ...] | None:
    """A split that gives spare blocks to the ends last, since they also hold the embedding and the head."""
    if stages > layers or layers % stages == 0:
        return None
    spare = range(stages - 1 - layers % stages, stages - 1)
    return tuple(layers // stages + (s in spare) + (s in (0, stages - 1)) for s in range(stages))


class Share(NamedTuple):
    """What one rank of the pipeline holds, after tensor and expert parallelism and before ZeRO."""

    blocks: int
    first: bool
    last: bool
    dense: float  # parameters
    experts: float


@dataclass(frozen=True)
class Workload:
    shape: ModelShape
    cluster: Cluster
    layout: Layout
    _: KW_ONLY
    batch: int  # sequences a step, over all GPUs
    sequence: int
    precision: str
    tokens: float | None = None  # to train on in all
    frozen: float = 0.0  # the share of the parameters that is not trained
    offload: bool = False  # the optimizer's state and its step live on the host
    selective: str | float | None = None  # recompute "attention", cheap "ops", or this share of the blocks
    flash: bool = True  # attention never stores its scores
    kernels: str = "fused"  # written by hand, or "megatron" for Megatron-LM's; or plain PyTorch's
    fp32_gradients: bool = False  # 16-bit gradients are summed in 32 bits
    headroom: float = 0.0  # the share of the GPU's memory that must stay free
    constants: Constants = FITTED

    def __post_init__(self) -> None:
        shape, layout = self.shape, self.layout
        check_whole(batch=self.batch, sequence=self.sequence, most=1e9)
        check_number(least=0, most=1, frozen=self.frozen)
        check_number(least=0, most=0.9, headroom=self.headroom)
        check_number(least=1, most=1e20, tokens=self.tokens, optional=True)
        if self.selective not in (None, "attention", "ops"):
            if isinstance(self.selective, str):
                raise ValueError(f"selective={self.selective!r} must be 'attention', 'ops' or a share.")
            check_number(least=0, most=1, selective=self.selective)
        for name, known in (("precision", [*PRECISIONS]), ("kernels", KERNELS)):
            if getattr(self, name) not in known:
                raise ValueError(f"{name}={getattr(self, name)!r} must be one of {', '.join(known)}.")
        check_flag(offload=self.offload, flash=self.flash, fp32_gradients=self.fp32_gradients)
        if layout.ranks != self.cluster.gpus:
            raise ValueError(
                f"The layout ({layout}) has {layout.ranks} ranks, but the cluster has {self.cluster.gpus} GPUs. "
                "Make dp × fsdp × cp × tp × pp equal to the GPU count."
            )
        shape.check_tp(layout.tp)
        check_whole(pp=layout.pp, most=MAX_PP)
        if (stages := layout.pp * (layout.chunks or 1)) > shape.layers + 2:
            raise ValueError(
                f"{stages} stages cannot share {shape.layers} blocks, an embedding and a head. Lower pp or chunks."
            )
        if layout.ep > 1 and (not shape.experts or shape.experts % layout.ep):
            raise ValueError(f"ep={layout.ep} must divide {shape.name}'s {shape.experts} experts.")
        if layout.cp > self.sequence:
            raise ValueError(f"cp={layout.cp} ranks cannot share a sequence of {self.sequence}. Lower cp.")
        if layout.cp_method == "ulysses" and shape.heads % (layout.tp * layout.cp):
            raise ValueError(
                f"Ulysses shares out the heads, so tp × cp = {layout.tp * layout.cp} must divide {shape.heads}. "
                "Lower cp, or use cp_method='zigzag'."
            )
        if self.batch < (pieces := layout.data * layout.microbatches):
            raise ValueError(
                f"A batch of {self.batch} cannot fill {layout.data} data-parallel ranks × "
                f"{layout.microbatches} microbatches. Use fewer of either, or a batch of {pieces} or more."
            )
        _ = self.shares

    @cached_property
    def copies(self) -> tuple[int, int]:
        """The ranks that replicate the weights, and those that shard them. The `cp` ranks join one of the two."""
        layout = self.layout
        return (layout.dp, layout.fsdp * layout.cp) if layout.stage else (layout.dp * layout.cp, 1)

    @property
    def shards(self) -> int:
        return self.copies[1]

    @cached_property
    def microbatch(self) -> float:
        """Sequences in a microbatch of the busiest rank."""
        return math.ceil(self.batch / self.layout.data) / self.layout.microbatches

    @cached_property
    def rows(self) -> float:
        """Tokens that a GPU works on at once."""
        return self.microbatch * self.sequence / self.layout.cp

    @cached_property
    def stream(self) -> float:
        """Numbers in a GPU's part of the residual stream."""
        return self.rows * self.shape.width / (self.layout.tp if self.layout.sequence_parallel else 1)

    @property
    def tuned(self) -> bool:
        """A framework with its own kernels also keeps a gradient buffer, and overlaps tensor-parallel calls."""
        return self.kernels in ("fused", "megatron")

    @cached_property
    def word(self) -> int:
        return PRECISIONS[self.precision]

    @cached_property
    def gradient_word(self) -> int:
        return 4 if self.fp32_gradients else self.word

    @cached_property
    def recomputed(self) -> float:
        """The share of the blocks that keep only their input."""
        if self.layout.recompute:
            return 1.0
        return 0.0 if isinstance(self.selective, str) else self.selective or 0.0

    @cached_property
    def parts(self) -> tuple[float, float, float, float]:
        """A rank's parameters in the embedding, a block, a block's experts and the head."""
        embedding, blocks, experts, head = self.shape.part_parameters(self.layout.tp)
        return embedding, blocks / self.shape.layers, experts / self.shape.layers / self.layout.ep, head

    @property
    def table(self) -> int:
        """A rank's parameters in the table of tokens."""
        return math.ceil(self.shape.vocab / self.layout.tp) * self.shape.width

    def schedule_for(self, microbatches: int | None = None) -> Schedule:
        make = _cached_schedule if isinstance(self._schedule, str) else schedule
        return make(
            self._schedule, self.layout.pp, microbatches or self.layout.microbatches, self.layout.chunks
        )

    @property
    def _schedule(self) -> Any:
        """Without a pipeline, microbatches run one after another, whatever the layout's schedule."""
        return self.layout.schedule if self.layout.pp > 1 else "1f1b"

    @cached_property
    def named(self) -> bool:
        return isinstance(self._schedule, str) and self._schedule in BUILTINS

    @cached_property
    def held(self) -> list[list[int]]:
        """The stages of each rank of the pipeline."""
        return self.schedule_for(1 if self.named else None).held

    @cached_property
    def blocks(self) -> list[int]:
        """The blocks in each stage. A layout's `split` counts the embedding and the head as layers too."""
        stages, layers, split = sum(map(len, self.held)), self.shape.layers, self.layout.split
        if split is None and stages <= layers:
            return equal_split(layers, stages)
        split = split or tuple(equal_split(layers + 2, stages))
        if len(split) != stages or sum(split) != layers + 2:
            raise ValueError(
                f"split={split} must share {layers + 2} layers (embedding, blocks, head) among {stages} stages."
            )
        edges = [min(max(edge - 1, 0), layers) for edge in accumulate(split, initial=0)]
        return [end - start for start, end in pairwise(edges)]

    @cached_property
    def crossings(self) -> list[int]:
        """The stages whose input comes from another rank."""
        return [stage for stages in self.held for stage in stages if stage and stage - 1 not in stages]

    @cached_property
    def shares(self) -> list[Share]:
        embedding, block, experts, head = self.parts
        tied = self.shape.tied * self.table
        shares = []
        for stages in self.held:
            blocks = sum(self.blocks[stage] for stage in stages)
            first, last = 0 in stages, len(self.blocks) - 1 in stages
            dense = blocks * block + first * embedding + last * head - (first and last) * tied
            shares.append(Share(blocks, first, last, dense, blocks * experts))
        return shares

    def largest(self, share: Share) -> float:
        """The parameters in a rank's largest matrix."""
        embedding, _, _, head = self.parts
        return max(share.first * embedding, share.last * head, self._largest_in_block)

    @cached_property
    def _largest_in_block(self) -> float:
        return self.shape.width * max(self.shape.ffn, self.shape.width) / self.layout.tp

    @cached_property
    def costs(self) -> Costs:
        return Costs(self.cluster, self.constants)

    def call(self, kind: str, nbytes: float, ranks: int, stride: int = 1) -> CommCost:
        where = evenly_spaced(ranks, stride, self.cluster.per_node, self.cluster.gpus)
        return ring(kind, nbytes, self.cluster, where, self.constants)
