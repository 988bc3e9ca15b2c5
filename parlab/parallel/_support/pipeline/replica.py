"""A copy of a model to experiment on, which leaves the model and the random numbers as they were."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from parlab import _torch
from parlab._torch import tree_leaves, tree_map_only
from parlab.parallel._support.stand_ins import SMALL, copy_hooks, noise, random_numbers_kept


def replica(model: nn.Module) -> nn.Module:
    """A copy on the CPU. Large parameters share the model's memory, and those on the meta device are made up."""
    copies: dict[int, Any] = {}
    for parameter in model.parameters():
        copies[id(parameter)] = nn.Parameter(_values(parameter, len(copies)), parameter.requires_grad)
    for module in model.modules():
        for leaf in tree_leaves(list(vars(module).values())):
            if isinstance(leaf, Tensor) and id(leaf) not in copies:  # deepcopy refuses those with a history
                copies[id(leaf)] = _values(leaf, len(copies)).clone()
    model = copy.deepcopy(model, copies)
    copy_hooks(model)
    return model


def _values(tensor: Tensor, seed: int) -> Tensor:
    if not tensor.is_meta:
        return tensor.detach().to("cpu", copy=tensor.numel() <= SMALL)
    if not tensor.is_floating_point():
        return torch.zeros_like(tensor, device="cpu")
    values = noise(tensor.shape, seed).to(tensor.dtype)
    return values.abs() + 0.5 if tensor.dim() < 2 else values  # it may be a variance


def copied(inputs: Any) -> Any:
    """On the CPU, and safe from a forward that works in place."""
    return tree_map_only(Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), inputs)


@contextmanager
def experiment() -> Iterator[None]:
    # Asking costs seconds where nothing has been compiled.
    eager = torch.compiler.set_stance("force_eager") if _torch.has_compiler() else nullcontext()
    with eager, random_numbers_kept(), torch.device("cpu"), torch.enable_grad():
        yield
