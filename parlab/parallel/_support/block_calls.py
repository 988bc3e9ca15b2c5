"""Finding a model's list of blocks, and stepping in when its own forward calls one of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from parlab._torch import tree_leaves, tree_map_only
from parlab.parallel._support.nested import tensor_leaves

Arguments = dict[int | str, Any]  # by position or by keyword
Place = tuple[int | str, int]  # an argument, and which of its leaves
Handler = Callable[[nn.Module, Callable[[Arguments], Any], Arguments], Any]

_handler: ContextVar[Handler | None] = ContextVar("handler", default=None)


def main_blocks(model: nn.Module) -> list[nn.Module]:
    """The members of a Sequential. For any other model, those of its largest list of repeated layers."""
    if isinstance(model, nn.Sequential):
        return _members(model)
    lists = [
        _members(module)
        for module in model.modules()
        if isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
        and not isinstance(module, ParametrizationList)
    ]
    return max(lists, key=_bulk, default=[])


def _members(container: nn.Module) -> list[nn.Module]:
    members = []
    for child in container.children():
        members += _members(child) if isinstance(child, nn.ModuleList | nn.ModuleDict) else [child]
    return members


def _bulk(blocks: list[nn.Module]) -> tuple[int, int]:
    """Repetition counts too, since the head of a small model may outweigh its blocks."""
    copies = Counter(map(type, blocks))
    sizes = {block: sum(parameter.numel() for parameter in block.parameters()) for block in blocks}
    return sum(size * (copies[type(block)] - 1) for block, size in sizes.items()), sum(sizes.values())


@contextmanager
def intercepted(blocks: Iterable[nn.Module], handler: Handler) -> Iterator[None]:
    """Inside, a call to a block becomes `handler(block, run, arguments)`, and `run(arguments)` is the real call.

    A hook could not skip a block, and a wrapper would fail the model's own `isinstance` tests.
    """
    classes: dict[nn.Module, Any] = {block: type(block) for block in blocks}
    token = _handler.set(handler)
    try:
        for block, kind in classes.items():
            object.__setattr__(block, "__class__", _intercepting(kind))
        yield
    finally:
        for block, kind in classes.items():
            object.__setattr__(block, "__class__", kind)
        _handler.reset(token)


@cache
def _intercepting(kind: Any) -> type:
    def run(block: nn.Module, arguments: Arguments) -> Any:
        args, kwargs = args_and_kwargs(arguments)
        token = _handler.set(None)  # what a block calls is its own affair
        object.__setattr__(block, "__class__", kind)  # as it will be if backward runs it again
        try:
            return kind.__call__(block, *args, **kwargs)
        finally:
            object.__setattr__(block, "__class__", _intercepting(kind))
            _handler.reset(token)

    def call(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if (handler := _handler.get()) is None:
            return kind.__call__(block, *args, **kwargs)
        arguments: Arguments = dict(enumerate(args))
        arguments.update(kwargs.items())
        return handler(block, partial(run, block), arguments)

    return type(kind.__name__, (kind,), {"__call__": call})


def args_and_kwargs(arguments: Arguments) -> tuple[tuple, dict[str, Any]]:
    args = tuple(value for key, value in arguments.items() if isinstance(key, int))
    return args, {key: value for key, value in arguments.items() if isinstance(key, str)}


def places(arguments: Arguments) -> dict[Place, Any]:
    return {(key, at): leaf for key, value in arguments.items() for at, leaf in enumerate(tree_leaves(value))}


def substituted(arguments: Arguments, replacements: Mapping[Tensor, Tensor]) -> Arguments:
    """An argument with nothing to replace stays the same object, since a block may write to it."""

    def substitute(value: Any) -> Any:
        if any(tensor in replacements for tensor in tensor_leaves(value)):
            return tree_map_only(Tensor, lambda tensor: replacements.get(tensor, tensor), value)
        return value

    return {key: substitute(value) for key, value in arguments.items()} if replacements else arguments
