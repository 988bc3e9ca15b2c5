"""Which parameters share a bucket. Those in one bucket have one dtype, and are summed over the same ranks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor, nn
from torch.distributed import ProcessGroup


class DataGroups(NamedTuple):
    """The ranks that train a parameter on different data. With `replicas` they form a grid, as in HSDP."""

    group: ProcessGroup
    replicas: ProcessGroup | None = None


Content = tuple[list[nn.Parameter], DataGroups]
GroupsOf = Callable[[Tensor], DataGroups]


def by_kind(parameters: Sequence[nn.Parameter], groups_of: GroupsOf) -> list[Content]:
    """As few buckets as can be."""
    kinds: dict[tuple, list[nn.Parameter]] = {}
    for parameter in parameters:
        kinds.setdefault((parameter.dtype, groups_of(parameter)), []).append(parameter)
    return [(members, groups) for (_, groups), members in kinds.items()]


def by_size(parameters: Sequence[nn.Parameter], limit: float | None, groups_of: GroupsOf) -> list[Content]:
    """Consecutive parameters, until a bucket holds `limit` bytes."""
    if limit is None:
        quarter = sum(parameter.nbytes for parameter in parameters) / 4
        limit = min(max(quarter, 1e6), 25e6)
    contents: list[Content] = []
    open_kind, size = None, 0
    for parameter in parameters:
        kind = parameter.dtype, groups_of(parameter)
        if size >= limit or kind != open_kind:
            contents.append(([], groups_of(parameter)))
            open_kind, size = kind, 0
        contents[-1][0].append(parameter)
        size += parameter.nbytes
    return contents
