"""Following, operation by operation, what the values of each tensor were computed from."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from parlab import _torch

Sources = frozenset[str | int]  # names of parameters and buffers, numbers of stages, and RANDOM
RANDOM = "<random>"


class Provenance(_torch.DispatchMode):
    """Unlike autograd, this also follows frozen weights, detached values and integers.

    `extend` may add to the sources of each result. `escape` is told of values that become Python numbers.
    """

    def __init__(self, extend: Callable[[Sources], Sources], escape: Callable[[Sources], None]) -> None:
        super().__init__()
        self.extend, self.escape = extend, escape
        self._sources: WeakKeyDictionary[Any, Sources] = WeakKeyDictionary()  # by storage, which views share

    def of(self, tensors: Iterable[Tensor]) -> Sources:
        return frozenset().union(
            *(self._sources.get(tensor.untyped_storage(), ()) for tensor in _dense(tensors))
        )

    def set(self, tensor: Tensor, sources: Iterable[str | int]) -> Tensor:
        for dense in _dense([tensor]):
            self._sources[dense.untyped_storage()] = frozenset(sources)
        return tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name = func.overloadpacket.__name__
        only_shapes = name.startswith("new_") or name.endswith("_like")
        sources = frozenset() if only_shapes else self.of(_torch.tree_leaves((args, kwargs)))
        if torch.Tag.nondeterministic_seeded in func.tags:
            sources |= {RANDOM}
        if torch.Tag.data_dependent_output in func.tags:
            self.escape(sources)
        if _torch.allocates(func) or _torch.mutates(func):
            sources = self.extend(sources)
            for tensor in _dense(_torch.tree_leaves(result)):
                self.set(tensor, sources | self.of([tensor]))
        return result


def _dense(leaves: Iterable[Any]) -> list[Tensor]:
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.layout == torch.strided]
