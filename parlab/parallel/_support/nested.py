"""Finding the tensors in whatever a module takes or returns."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any

from torch import Tensor, nn

from parlab._torch import tree_leaves


def tensor_leaves(value: Any) -> list[Tensor]:
    """The tensors that `tree_map_only` would replace. Unlike `tensors_in`, it looks inside no other object."""
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def tensors_in(value: Any, depth: int = 6) -> Iterator[Tensor]:
    """The tensors in a tuple, a dict or an object with attributes."""
    if isinstance(value, Tensor):
        yield value
    elif depth and not isinstance(value, nn.Module):
        for item in _items(value):
            yield from tensors_in(item, depth - 1)


def _items(value: Any) -> Any:
    if isinstance(value, dict):
        return value.values()
    if is_dataclass(value):
        return [getattr(value, field.name) for field in fields(value)]
    if isinstance(value, list | tuple):
        return value
    return getattr(value, "__dict__", {}).values()
