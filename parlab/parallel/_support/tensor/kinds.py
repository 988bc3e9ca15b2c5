"""What a module is to tensor parallelism, judged by what it computes and never by its class's name."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from parlab.parallel._support.stand_ins import noise, random_numbers_kept, with_parameters

_PROBED: WeakKeyDictionary[nn.Module, dict[str, int | None]] = WeakKeyDictionary()


class Adapter(NamedTuple):
    """A layer with a low-rank adapter (LoRA), base(x) + up(down(x)): the names of its parts."""

    base: str
    down: list[str]
    up: list[str]


def runs_forward_of(module: nn.Module, kind: type[nn.Module]) -> bool:
    return getattr(module.forward, "__func__", None) is kind.forward


def output_dim(module: nn.Module) -> int | None:
    """The dimension of a linear layer's weight that counts its outputs, or None for any other module."""
    if not _owns_matrix(module):
        return None
    if runs_forward_of(module, nn.Linear):
        return 0
    if isinstance(module, nn.Embedding) or not _holds_only(module, "weight", "bias") or [*module.buffers()]:
        return None
    settings = {name: value for name, value in vars(module).items() if isinstance(value, int | float | str)}
    key = repr((type(module), id(vars(module).get("forward")), settings | {"training": True}))
    probed = _PROBED.setdefault(module, {})
    if key not in probed:
        probed[key] = next((dim for dim in (0, 1) if _multiplies(module, dim)), None)
    return probed[key]


def is_lookup(module: nn.Module) -> bool:
    """Whether this is an embedding whose result for a token comes from that token's row alone."""
    if not isinstance(module, nn.Embedding) or not _owns_matrix(module):
        return False
    if runs_forward_of(module, nn.Embedding):
        return True
    if not _holds_only(module, "weight"):
        return False
    table = noise(module.weight.shape)
    ids = torch.tensor([[len(table) - 1, 1, len(table) // 2]], device="cpu")
    with suppress(Exception):
        found = _probe(module, {"weight": table}, ids)
        moved = _probe(module, {"weight": table.roll(-1, 0)}, ids.flip(1) - 1).flip(1)
        return found.shape[:-1] == ids.shape and torch.allclose(found, moved)
    return False


def adapter_in(module: nn.Module) -> Adapter | None:
    """The parts of a wrapper that shows an inner linear layer's weight as its own, and adds pairs of layers."""
    if not _wraps_a_weight(module):
        return None
    layers = {name: inner for name, inner in module.named_modules() if output_dim(inner) is not None}
    held = {parameter for layer in layers.values() for parameter in layer.parameters()}
    bases = [name for name, layer in layers.items() if layer.weight is module.weight]
    others = [name for name in layers if name not in bases]
    if len(bases) != 1 or len(others) % 2 or held != set(module.parameters()):
        return None
    adapter = Adapter(bases[0], others[: len(others) // 2], others[len(others) // 2 :])
    inputs, outputs = features(layers[adapter.base])
    for down, up in zip(adapter.down, adapter.up, strict=True):
        taken, rank = features(layers[down])
        if taken != inputs or features(layers[up]) != (rank, outputs):
            return None
    return adapter


def computes_its_weight(module: nn.Module) -> bool:
    """Parametrizations, pruning and most wrappers need the whole weight, so no rank can do with a slice."""
    if is_parametrized(module) or any(
        isinstance(vars(module).get(key), Tensor) for key in ("weight", "bias")
    ):
        return True
    if any(map(is_parametrized, module.children())):
        return hasattr(type(module), "weight")
    return _wraps_a_weight(module) and adapter_in(module) is None


def is_linear(module: nn.Module) -> bool:
    """Whether a plan can make this module a column or a row."""
    if computes_its_weight(module):
        return hasattr(module, "in_features")
    return output_dim(module) is not None or adapter_in(module) is not None


def features(layer: Any) -> tuple[int, int]:
    """A linear layer's numbers of inputs and outputs."""
    if adapter := adapter_in(layer):
        layer = layer.get_submodule(adapter.base)
    dim = output_dim(layer)
    if dim is None:
        return layer.in_features, layer.out_features
    return layer.weight.size(1 - dim), layer.weight.size(dim)


def _owns_matrix(module: nn.Module) -> bool:
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    return weight is not None and weight.dim() == 2 and weight.is_floating_point()


def _holds_only(module: nn.Module, *names: str) -> bool:
    return all(name in names for name, _ in module.named_parameters())


def _wraps_a_weight(module: nn.Module) -> bool:
    if not [*module.children()] or any(map(is_parametrized, module.modules())):
        return False
    own = dict(module.named_parameters(recurse=False))
    return "weight" not in own and isinstance(getattr(module, "weight", None), Tensor)


def _multiplies(module: nn.Module, dim: int) -> bool:
    """Whether the module does what F.linear does, forward and backward, with its outputs along `dim`."""
    values = {name: noise(parameter.shape) for name, parameter in module.named_parameters()}
    weight = values["weight"].T if dim else values["weight"]
    scales = torch.tensor([[1.0], [1e4]], device="cpu")  # a large input shows a layer that clips
    x = (noise((1, 2, weight.size(1))) * scales).requires_grad_()
    with suppress(Exception), torch.enable_grad():
        got, needed = _probe(module, values, x), F.linear(x, weight, values.get("bias"))
        gradients = [torch.autograd.grad(y.sum(), x)[0] for y in (got, needed)]
        return got.shape == needed.shape and _rows_agree(got, needed) and _rows_agree(*gradients)
    return False


def _rows_agree(got: Tensor, needed: Tensor) -> bool:
    return bool(((got - needed).norm(dim=-1) <= 1e-5 * needed.norm(dim=-1)).all())


def _probe(module: nn.Module, values: dict[str, Tensor], x: Tensor) -> Tensor:
    """The module's own forward, in training mode and without its hooks, on other weights and buffers."""
    state = {"training": module.training, **dict(module.named_buffers(recurse=False))}
    try:
        for name, value in state.items():
            setattr(module, name, noise(value.shape) if isinstance(value, Tensor) else True)
        with random_numbers_kept(), with_parameters(module, values):
            return module.forward(x)
    finally:
        for name, value in state.items():
            setattr(module, name, value)
