"""Makes `model.load_state_dict` reach the shards and the master weights, which the next step starts from."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from parlab import _torch
from parlab.parallel._support.shard import ShardInfo, shard_info


class Target(NamedTuple):
    whole: ShardInfo
    shard: ShardInfo
    master: Tensor | None
    holds_shard: bool  # the module does, as under FSDP


class LoadHook:
    """For one module. PyTorch's own loading follows it, and fills what the module holds."""

    def __init__(self, targets: dict[str, Target], before: Callable[[], None] | None) -> None:
        self._targets, self._before = targets, before

    def __reduce__(self) -> tuple[Any, ...]:
        return LoadHook, ({}, None)  # a copy of the model has no runner

    @torch.no_grad()
    def __call__(self, _: nn.Module, state: dict[str, Any], prefix: str, options: dict, *rest: Any) -> None:
        for key, target in self._targets.items():
            value = state.get(prefix + key)
            if not isinstance(value, Tensor):
                continue
            if options.get("assign_to_params_buffers"):
                raise ValueError(
                    "assign=True would replace the parameters that the runner updates. Leave it out."
                )
            if self._before:
                self._before()
            if value.shape == target.whole.size:
                value = value[target.shard.relative_to(target.whole).index]
            if value.shape == target.shard.size:  # otherwise PyTorch reports the mismatch
                if target.master is not None:
                    target.master.copy_(value)
                if target.holds_shard:
                    state[prefix + key] = value


def hook_loading(model: nn.Module, weights: Any, before: Callable[[], None]) -> None:
    """`weights` are the runner's `LocalWeights`. `before` drops whole weights that the load will outdate."""
    target_of = {}
    for whole, shard, master in zip(weights.whole, weights.shards, weights.masters, strict=True):
        target = Target(shard_info(whole), shard_info(shard), None if master is shard else master, False)
        target_of[shard] = target._replace(holds_shard=True)
        target_of[whole] = target
    for module in model.modules():
        slots = _torch.parameter_slots(module)
        if targets := {key: target_of[held] for key, held in slots.items() if held in target_of}:
            module.register_load_state_dict_pre_hook(LoadHook(targets, before))
