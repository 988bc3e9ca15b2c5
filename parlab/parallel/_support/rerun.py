"""Making a block's second forward pass repeat its first, and leave no trace.

Forward may change buffers, attributes and the objects that it is given, such as a key-value cache.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from parlab._torch import buffer_slots, version_of

# Batch norm updates its statistics without counting a new version, so tensors of this many elements are all kept.
_SMALL = 2**16
_MISSING = object()
_BOOKKEEPING = frozenset(vars(nn.Module()))


def repeatable(block: nn.Module, forward: Callable, kwargs: dict[str, Any]) -> Callable:
    """`forward` with these keywords. Each call after the first starts from the state that the first found."""
    earlier: list[_State] = []

    def run(*args: Any) -> Any:
        if earlier:
            with earlier[0].restored():
                return forward(*args, **kwargs)
        state = _State(block, [*args, *kwargs.values()])
        output = forward(*args, **kwargs)
        state.forget_unchanged()
        earlier.append(state)
        return output

    return run


class _State:
    def __init__(self, block: nn.Module, arguments: Iterable[Any]) -> None:
        self.dicts: list[tuple[dict, dict]] = []  # each with a shallow copy
        self.lists: list[tuple[list, list]] = []
        self.tensors: dict[Tensor, tuple[int, Tensor]] = {}  # a version and a copy
        self.generators: dict[torch.Generator, Tensor] = {}
        self._seen: set[int] = set()
        for module in block.modules():
            self._visit(buffer_slots(module), 1)
            self.dicts.append((vars(module), dict(vars(module))))
            self._visit_items([vars(module)[key] for key in vars(module).keys() - _BOOKKEEPING], 3)
        for argument in arguments:
            self._visit(argument, 4)

    def _visit(self, value: Any, depth: int) -> None:
        if not depth or callable(value) or isinstance(value, Tensor | ModuleType) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, torch.Generator):
            self.generators[value] = value.get_state()
        elif isinstance(value, dict):
            self.dicts.append((value, dict(value)))
            self._visit_items(value.values(), depth - 1)
        elif isinstance(value, list):
            self.lists.append((value, list(value)))
            self._visit_items(value, depth - 1)
        elif hasattr(value, "__dict__"):
            self._visit(vars(value), depth)

    def _visit_items(self, items: Iterable[Any], depth: int) -> None:
        for item in items:
            if not isinstance(item, Tensor):
                self._visit(item, depth)
            elif item not in self.tensors and _may_be_state(item):
                self.tensors[item] = version_of(item), item.clone()

    def forget_unchanged(self) -> None:
        self.copies = {
            tensor: copy
            for tensor, (version, copy) in self.tensors.items()
            if tensor.numel() <= _SMALL or version_of(tensor) != version
        }
        self.entries = [
            (now, key, before.get(key, _MISSING))
            for now, before in self.dicts
            for key in before.keys() | now.keys()
            if self._differs(before.get(key, _MISSING), now.get(key, _MISSING))
        ]
        self.lists = [
            (now, before)
            for now, before in self.lists
            if len(now) != len(before) or any(map(self._differs, before, now))
        ]
        self.dicts, self.tensors = [], {}

    def _differs(self, before: Any, now: Any) -> bool:
        return before is not now or (isinstance(before, Tensor) and before in self.copies)

    @contextmanager
    def restored(self) -> Iterator[None]:
        fresh = {tensor: copy.clone() for tensor, copy in self.copies.items()}

        def as_before(value: Any) -> Any:
            return fresh.get(value, value) if isinstance(value, Tensor) else value

        entries = [(holder, key, holder.get(key, _MISSING)) for holder, key, _ in self.entries]
        lists = [(holder, list(holder)) for holder, _ in self.lists]
        generators = {generator: generator.get_state() for generator in self.generators}
        try:
            for generator, state in self.generators.items():
                generator.set_state(state)
            for holder, key, value in self.entries:
                _put(holder, key, as_before(value))
            for items, before in self.lists:
                items[:] = map(as_before, before)
            yield
        finally:
            for generator, state in generators.items():
                generator.set_state(state)
            for holder, key, value in entries:
                _put(holder, key, value)
            for items, now in lists:
                items[:] = now


def _may_be_state(tensor: Tensor) -> bool:
    if tensor.requires_grad or isinstance(tensor, nn.Parameter) or tensor.is_inference():
        return False
    # An expanded tensor cannot be written to, and a copy would give it memory.
    return tensor.layout == torch.strided and 0 not in tensor.stride()


def _put(holder: dict, key: Any, value: Any) -> None:
    if value is _MISSING:
        holder.pop(key, None)
    else:
        holder[key] = value


def train_without_cache(model: nn.Module) -> None:
    """Hugging Face models keep each block's keys and values by default, which would undo much of the saving."""
    for module in model.modules():
        has_default = hasattr(getattr(module, "config", None), "use_cache")
        if has_default and "use_cache" in inspect.signature(module.forward).parameters:
            module.register_forward_pre_hook(_default_to_no_cache, with_kwargs=True)


def _default_to_no_cache(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict] | None:
    # With no cache, given positions are read as packed sequences, and the result would change.
    decided = len(args) > 1 or kwargs.get("use_cache") is not None or kwargs.get("position_ids") is not None
    return None if decided or not torch.is_grad_enabled() else (args, kwargs | {"use_cache": False})
