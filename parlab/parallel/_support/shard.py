"""Which piece of the whole model a rank's parameter is.

Every strategy that shards a parameter records how here. Clipping, checkpoints and the gathered
state dict read only this record, so they need to know nothing about the strategies.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from torch import Tensor
from torch.distributed import ProcessGroup


@dataclass(frozen=True)
class ShardInfo:
    """Where a shard lies in the whole parameter. Two ranks' shards are either the same or disjoint."""

    name: str  # the whole parameter's name in the plain model
    whole: tuple[int, ...]  # its shape
    offset: tuple[int, ...]
    size: tuple[int, ...]
    # Groups whose ranks hold this same shard but each see only part of its gradient.
    partial_over: tuple[ProcessGroup, ...] = ()

    def narrow(self, dim: int, start: int, length: int) -> ShardInfo:
        """The shard that `Tensor.narrow` with the same arguments would leave."""
        offset, size = list(self.offset), list(self.size)
        offset[dim] += start
        size[dim] = length
        return replace(self, offset=tuple(offset), size=tuple(size))

    def relative_to(self, outer: ShardInfo) -> ShardInfo:
        """The same piece, with its offset counted from the start of a larger one."""
        starts = zip(self.offset, outer.offset, strict=True)
        return replace(self, offset=tuple(at - start for at, start in starts))

    def summed_over(self, group: ProcessGroup) -> ShardInfo:
        return replace(self, partial_over=(*self.partial_over, group))

    @property
    def index(self) -> tuple[slice, ...]:
        """`whole_tensor[index]` is this piece."""
        return tuple(slice(at, at + length) for at, length in zip(self.offset, self.size, strict=True))


def share(total: int, rank: int, ranks: int) -> range:
    """A rank's part of `total` things. The first ranks take one more each if they do not divide."""
    each, extra = divmod(total, ranks)
    return range(rank * each + min(rank, extra), (rank + 1) * each + min(rank + 1, extra))


def shard_info(parameter: Tensor, name: str = "") -> ShardInfo:
    """The parameter's record; one that has none yet is whole, and is called `name`."""
    shape = tuple(parameter.shape)
    return getattr(parameter, "_shard_info", None) or ShardInfo(name, shape, (0,) * len(shape), shape)


def set_shard_info(parameter: Tensor, info: ShardInfo) -> None:
    parameter._shard_info = info  # type: ignore[attr-defined]
