"""The numbers that a module keeps about its own size, such as its heads, of which a rank has only a share."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn


def counts_in(model: nn.Module) -> dict[str, int]:
    """Whole-number attributes of the modules, and of the objects that they hold, such as a `config`."""
    counts = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for key, value in vars(module).items():
            name = f"{prefix}.{key}".lstrip(".")
            if type(value) is int:
                counts[name] = value
            elif _is_settings(value):
                counts |= {f"{name}.{inner}": n for inner, n in vars(value).items() if type(n) is int}
    return counts


def set_count(model: nn.Module, name: str, value: int) -> None:
    module, (key, *inner) = _owner(model, name)
    if inner:  # other modules share the object, and may need the whole model's number
        vars(module)[key] = copy.copy(vars(module)[key])
        vars(vars(module)[key])[inner[0]] = value
    else:
        vars(module)[key] = value


@contextmanager
def with_counts(model: nn.Module, counts: Mapping[str, int]) -> Iterator[None]:
    with ExitStack() as undo:
        for name, value in counts.items():
            module, (key, *_) = _owner(model, name)
            undo.callback(vars(module).update, {key: vars(module)[key]})
            set_count(model, name, value)
        yield


def _is_settings(value: Any) -> bool:
    is_container = isinstance(value, Tensor | dict | list | set | tuple)
    return hasattr(value, "__dict__") and not callable(value) and not is_container


def _owner(model: nn.Module, name: str) -> tuple[nn.Module, list[str]]:
    """The innermost module on this path, and the rest of the path."""
    keys = name.split(".")
    while isinstance(getattr(model, keys[0]), nn.Module):
        model = getattr(model, keys.pop(0))
    return model, keys
