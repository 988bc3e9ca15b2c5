"""Running a model on a few samples without changing it, even if its weights are 16-bit or have no values."""

from __future__ import annotations

import copy
import io
import math
import pickle
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn

from parlab import _torch
from parlab.parallel._support.nested import tensor_leaves

SMALL = 2**22  # elements; a tensor of up to this many is cheap to copy
LARGE = 2**28  # parameters; a model of more is too large for a second copy
POSITIONS = 32  # of a sequence, which are enough for a trial


def noise(shape: Sequence[int], seed: int = 0) -> Tensor:
    """Random values whose rows have a norm near 1. The rows of a large tensor overlap, to take no memory."""
    generator = torch.Generator().manual_seed(seed)
    scale = max(shape[-1] if shape else 1, 1) ** -0.5
    if math.prod(shape) <= SMALL:
        return scale * torch.randn(tuple(shape), generator=generator, dtype=torch.float32, device="cpu")
    pool = scale * torch.randn(sum(shape), generator=generator, dtype=torch.float32, device="cpu")
    return pool.as_strided(tuple(shape), [1] * len(shape))


def reseed(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


@contextmanager
def random_numbers_kept(device: torch.device | None = None) -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[device] if device and device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextmanager
def with_parameters(module: nn.Module, values: Mapping[str, Tensor]) -> Iterator[None]:
    slots = _torch.parameter_slots(module)
    before = {name: slots[name] for name in values}
    slots.update(values)
    try:
        yield
    finally:
        slots.update(before)


def device_of(model: nn.Module) -> torch.device:
    return next((p.device for p in model.parameters() if not p.is_meta), torch.device("cpu"))


def is_too_large(model: nn.Module) -> bool:
    """Whether the stand-ins would be too many to run the whole model."""
    return sum(p.numel() for p in model.parameters() if p.is_meta or _is_narrow(p)) > LARGE


@contextmanager
def stand_ins(model: nn.Module, widen: bool) -> Iterator[set[Tensor]]:
    """Inside, the model is in eval mode and holds stand-ins. Yields those of the trainable parameters.

    `widen` makes 16-bit values 32-bit, so that rounding can hide no mistake.
    """
    device, make_up = device_of(model), is_too_large(model)
    trainable: set[Tensor] = set()
    seeds = iter(range(2**31))

    @cache
    def stand_in(tensor: Tensor) -> Tensor:
        value = tensor.detach()
        if not tensor.is_floating_point():
            return torch.ones_like(value, device=device) if tensor.is_meta else value.clone()
        dtype = torch.float32 if widen and _is_narrow(tensor) else tensor.dtype
        small, is_weight = tensor.numel() <= SMALL, isinstance(tensor, nn.Parameter)
        # A weight that starts at zero, as an adapter's does, would hide whatever comes before it.
        if tensor.is_meta or (make_up and not small) or (is_weight and small and not value.any()):
            value = noise(tensor.shape, next(seeds))
            value = value.abs() + 0.5 if tensor.dim() < 2 else value
        value = value.to(device, dtype, copy=small)
        if is_weight:
            value = nn.Parameter(value)
            trainable.update([value] if tensor.requires_grad else [])
        return value

    states = {module: dict(vars(module)) for module in model.modules()}
    try:
        for module in states:
            _replace_state(module, stand_in)
        copy_hooks(model)
        with random_numbers_kept(device), torch.enable_grad():
            yield trainable
    finally:
        for module, state in states.items():
            vars(module).clear()
            vars(module).update(state)


def _replace_state(module: nn.Module, stand_in: Callable[[Tensor], Tensor]) -> None:
    for key, value in vars(module).items():
        if isinstance(value, dict | list | set):  # PyTorch's tables of parameters and hooks are among these
            vars(module)[key] = copy.copy(value)
        elif isinstance(value, Tensor):
            vars(module)[key] = stand_in(value)
    for key, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
        _torch.parameter_slots(module)[key] = stand_in(parameter)
    for key, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
        setattr(module, key, stand_in(buffer))
    module.training = False


def copy_hooks(model: nn.Module) -> None:
    """A hook may count its calls or keep what it sees. Its copy does so unseen, for the same modules."""
    tables = [table for module in model.modules() for table in _torch.hook_tables(module) if table]
    shared: list[Any] = []

    class Packer(cloudpickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if not isinstance(value, nn.Module | Tensor):
                return None
            if type(value) is Tensor and value.numel() <= SMALL:
                value = value.detach().clone()
            shared.append(value)
            return len(shared) - 1

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return shared[index]

    packed = io.BytesIO()
    with suppress(Exception):  # a hook that cannot be copied is called as it is
        Packer(packed).dump(tables)
        for table, copied in zip(tables, Unpacker(io.BytesIO(packed.getvalue())).load(), strict=True):
            table.update(copied)


def samples_of(inputs: Any, device: torch.device, widen: bool) -> Iterator[Any]:
    """Parts of a batch to try, the cheapest first: a model may insist on its length, or on its batch size."""

    def with_values(tensor: Tensor) -> Tensor:
        dtype = torch.float32 if widen and _is_narrow(tensor) else tensor.dtype
        if tensor.is_meta:
            tensor = noise(tensor.shape) if tensor.is_floating_point() else noise(tensor.shape) > 0
        return tensor.detach().to(device, dtype, copy=True)

    batch = _torch.tree_map_only(Tensor, with_values, dict(inputs) if isinstance(inputs, Mapping) else inputs)
    tensors = [tensor for tensor in tensor_leaves(batch) if tensor.dim()]
    if tensors:
        few = fullest(batch, 0, 2)
        if tensors[0].dim() == 2 and not tensors[0].is_floating_point() and tensors[0].size(1) > POSITIONS:
            yield fullest(few, 1, POSITIONS)
        yield few
    yield batch


def fullest(batch: Any, dim: int, length: int) -> Any:
    """The stretch along `dim` that has the least padding. A trial on padding alone would show nothing."""
    tensors = [tensor for tensor in tensor_leaves(batch) if tensor.dim() > dim]
    total = tensors[0].size(dim)
    if total <= length:
        return batch
    filled = torch.zeros(total, device=tensors[0].device)
    for tensor in tensors:
        if tensor.size(dim) == total and not tensor.is_floating_point() and not tensor.is_complex():
            filled += (tensor > 0).movedim(dim, 0).reshape(total, -1).sum(1)
    start = int(filled.unfold(0, length, 1).sum(1).argmax())

    def cut(tensor: Tensor) -> Tensor:
        fits = tensor.dim() > dim and tensor.size(dim) == total
        return tensor.narrow(dim, start, length).contiguous() if fits else tensor

    return _torch.tree_map_only(Tensor, cut, batch)


def _is_narrow(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() < 4
