"""Splitting a model into units, which FSDP gathers one at a time.

Large units need few calls but much memory. Small ones need little memory, and each pays the link's latency.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

__all__ = ["Budget", "choose_units"]

Units = dict[str, list[nn.Parameter]]
_NEVER_CALLED = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


@dataclass(frozen=True)
class Budget:
    """Asks for the fewest units that keep at most this many bytes of weights whole at a time."""

    bytes: float


def choose_units(
    model: nn.Module, wrap: Any = None, prefetch: int = 1, dtype: torch.dtype | None = None
) -> Units:
    """Each unit's module name and its parameters, starting with the root, which is named "".

    `wrap` is None (the model's repeated blocks), a class or a tuple of classes, a number (the fewest
    parameters that make a unit), a function from a module to a bool, or a `Budget`.
    """
    if isinstance(wrap, Budget):
        return _within(wrap, model, prefetch, dtype)
    if wrap is None:
        blocks = blocks_of(model)
        return _assign(model, lambda module, _: module in blocks)
    if isinstance(wrap, int | float) and not isinstance(wrap, bool) and wrap > 0:
        return _assign(model, lambda _, size: size >= wrap)
    classes = tuple(wrap) if isinstance(wrap, tuple | list | set) else (wrap,)
    if all(isinstance(kind, type) for kind in classes):
        if classes and not any(isinstance(module, classes) for module in model.modules()):
            present = sorted({type(module).__name__ for module in model.modules()})
            raise ValueError(f"wrap={wrap!r} matches no module. The model holds {', '.join(present)}.")
        return _assign(model, lambda module, _: isinstance(module, classes))
    if callable(wrap):
        return _assign(model, lambda module, _: wrap(module))
    raise ValueError(f"wrap={wrap!r} must be a class, a number of parameters, a function or a Budget.")


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """The members of the outermost lists of layers. A small Sequential, such as a head, is no such list."""

    def search(module: nn.Module, listed: bool) -> list[nn.Module]:
        if listed and not isinstance(module, _NEVER_CALLED):
            return [module] if _size(module) else []
        large = isinstance(module, nn.Sequential) and 4 * _size(module) >= _size(model)
        listed = large or isinstance(module, nn.ModuleList)
        return [block for child in module.children() for block in search(child, listed)]

    return list(dict.fromkeys(search(model, False)))


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _assign(model: nn.Module, is_unit: Callable[[nn.Module, int], bool]) -> Units:
    """Working from the leaves up, each chosen module takes the parameters that are not yet taken."""
    paths: dict[Tensor, list[list[str]]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        paths.setdefault(parameter, []).append(name.split(".")[:-1])
    # A tied weight lives in the smallest module that holds all of its uses.
    homes: dict[str, list] = {}
    for shared, uses in paths.items():
        common = takewhile(lambda keys: len(set(keys)) == 1, zip(*uses, strict=False))
        homes.setdefault(".".join(keys[0] for keys in common), []).append(shared)
    units: Units = {}

    def visit(name: str, module: nn.Module, allowed: bool) -> list[nn.Parameter]:
        # MultiheadAttention reads its child's weight without calling the child.
        inside = allowed and not isinstance(module, nn.MultiheadAttention)
        left = list(homes.get(name, []))
        for key, child in module.named_children():
            left += visit(f"{name}.{key}".lstrip("."), child, inside)
        able = allowed and left and not isinstance(module, _NEVER_CALLED)
        if not name or (able and is_unit(module, sum(parameter.numel() for parameter in left))):
            units[name], left = left, []
        return left

    visit("", model, True)
    return {name: units[name] for name, _ in model.named_modules() if name in units}


def most_gathered(units: Units, prefetch: int, dtype: torch.dtype | None = None) -> int:
    """The most bytes whole at a time: a unit, those gathered ahead of it, and the units around them."""
    sizes = {name: sum(p.numel() * (dtype or p.dtype).itemsize for p in held) for name, held in units.items()}
    names, most = list(units), 0
    for at in range(len(names)):
        paths = [name.split(".") for name in names[at : at + 1 + prefetch]]
        whole = {".".join(path[:depth]) for path in paths for depth in range(len(path) + 1)}
        most = max(most, sum(sizes.get(name, 0) for name in whole))
    return most


def _within(budget: Budget, model: nn.Module, prefetch: int, dtype: torch.dtype | None) -> Units:
    sizes = sorted({_size(module) for module in model.modules()} - {0})
    choices = [choose_units(model, wrap) for wrap in [None, *sizes]]
    fitting = [units for units in choices if most_gathered(units, prefetch, dtype) <= budget.bytes]
    if not fitting:
        least = min(most_gathered(units, prefetch, dtype) for units in choices)
        remedy = "raise the budget, or prefetch less" if prefetch else "raise the budget"
        raise ValueError(
            f"No wrapping keeps the gathered weights within {budget.bytes:,.0f} bytes. "
            f"With prefetch={prefetch} the least is {least:,}: {remedy}."
        )
    return min(fitting, key=len)
