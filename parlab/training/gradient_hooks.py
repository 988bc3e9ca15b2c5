"""Hooks that a user has put on parameters. One process calls each once, with the whole batch's gradient.

A rank sees neither the whole batch nor, under most layouts, the whole weight. So the hooks are taken off, and
are called when the gradient has been summed, on a copy that is gathered from all ranks.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from parlab import _torch
from parlab.comm.recording.annotate import label
from parlab.parallel._support.shard import shard_info
from parlab.parallel._support.weights import assemble, copy_of, from_every_rank, portable


class ParameterHooks(NamedTuple):
    on_gradient: list[Callable]  # from `register_hook`
    on_parameter: list[Callable]  # from `register_post_accumulate_grad_hook`

    def register_on(self, parameter: nn.Parameter) -> None:
        for hook in self.on_gradient:
            parameter.register_hook(hook)
        for hook in self.on_parameter:
            parameter.register_post_accumulate_grad_hook(hook)


def hooks_of(model: nn.Module) -> dict[str, ParameterHooks]:
    found = {}
    for name, parameter in model.named_parameters():
        hooks = ParameterHooks(*(list(table.values()) for table in _torch.tensor_hooks(parameter)))
        if parameter.requires_grad and any(hooks):
            found[name] = hooks
    return found


def copy_with_hooks(model: nn.Module, replacements: dict[int, Any] | None = None) -> nn.Module:
    """A plain copy would lose its parameters' hooks."""
    copied = copy_of(model, replacements)
    for name, hooks in hooks_of(model).items():
        hooks.register_on(copied.get_parameter(name))
    return copied


def remove_hooks(model: nn.Module) -> None:
    for parameter in model.parameters():
        for table in _torch.tensor_hooks(parameter):
            table.clear()


def call_hooks(hooks: dict[str, ParameterHooks], shards: list[nn.Parameter]) -> None:
    """Every rank calls this, when the gradients of its shards are complete."""
    hooked = [shard for shard in shards if shard_info(shard).name in hooks and shard.grad is not None]
    my_weights = portable((shard_info(shard), shard) for shard in hooked)
    my_gradients = portable((shard_info(shard), shard.grad) for shard in hooked if shard.grad is not None)
    with label("gradient hooks"):
        everyone = from_every_rank((my_weights, my_gradients))
    weights = assemble(piece for pieces, _ in everyone for piece in pieces)
    gradients = assemble(piece for _, pieces in everyone for piece in pieces)

    whole = {name: nn.Parameter(weights[name]) for name in {shard_info(shard).name: None for shard in hooked}}
    for name, parameter in whole.items():
        hooks[name].register_on(parameter)
        parameter.backward(gradients[name])
    for shard in hooked:
        info = shard_info(shard)
        gradient = whole[info.name].grad
        shard.grad = None if gradient is None else gradient[info.index].to(shard, copy=True)
