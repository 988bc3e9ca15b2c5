"""Decides what a module's parameter is when it is read: the whole weight, or this rank's shard.

Inside the model's forward and backward it is always the whole weight, which is gathered if need be.
Outside, a read cannot gather, since other ranks may not be reading. A read that gets a shard then warns.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from parlab import _torch
from parlab.parallel._support.data.freed import Guard, is_guarded
from parlab.parallel._support.shard import shard_info

_ADVICE = "Read it inside the model's forward, or call runner.state_dict() on every rank."


class ShardWarning(UserWarning):
    """A shard is being taken for a whole weight."""


def refuse_copying(*_: Any) -> NoReturn:
    raise RuntimeError(
        "A runner, or a model under FSDP, cannot be copied or pickled, because it holds one rank's part. "
        "Copy the model before making its runner, or use runner.state_dict() on every rank."
    )


class ModuleReferences:
    """Every place in `module` that refers to a weight of these buckets. A tied weight has several."""

    def __init__(self, module: nn.Module, buckets: Iterable[Any]) -> None:
        self.computing = False  # the unit's own forward is running
        self.gather_for_read: Callable[[], bool] = lambda: False  # true if the model is computing
        self._whole = [whole for bucket in buckets for whole in bucket.whole]
        self._shards = [shard for bucket in buckets for shard in bucket.shards]
        self._versioned = [shard for shard in self._shards if not shard.is_inference()]
        self._gathered_at: list[int] | None = None  # the shards' versions
        shard_of = dict(zip(self._whole, self._shards, strict=True))
        for owner in module.modules():
            slots: Any = _torch.parameter_slots(owner)
            for key, whole in list(dict.items(slots)):  # as stored, since an outer unit may have hooked them
                if whole in shard_of:
                    _slots_of(owner).add(key, Reference(whole, shard_of[whole], self))
        for bucket in buckets:
            for shard in bucket.shards:
                if bucket.rows > 1 and shard.requires_grad:
                    warn = partial(_warn_of_shard_in_loss, shard_info(shard).name)
                    shard.register_hook(unserializable_hook(warn))
        self._guard = Guard(self._whole)

    def point_to_whole(self) -> None:
        self._gathered_at = _torch.versions(self._versioned)
        self._guard.gathered(self._gathered_at)

    def point_to_shards(self) -> None:
        with _torch.as_plain_tensors():
            edited = self._gathered_at and _torch.versions(self._whole) != self._gathered_at
        self._gathered_at = None
        self._guard.freed()
        if edited:
            warnings.warn(
                "A weight was changed in place while FSDP had it whole, and the change is lost with that copy. "
                "Change runner.parameters() between steps instead.",
                ShardWarning,
                stacklevel=1,
            )

    def are_current(self) -> bool:
        """Whether the weights are whole, and no shard has changed since they were gathered."""
        return self._gathered_at == _torch.versions(self._versioned)

    def is_aliased_by(self, outputs: list[Tensor]) -> bool:
        views = [output for output in outputs if is_guarded(output) or is_guarded(_torch.base_of(output))]
        return any(_torch.share_storage(view, whole) for view in views for whole in self._whole)


class Reference(NamedTuple):
    whole: nn.Parameter
    shard: nn.Parameter
    unit: ModuleReferences


class Slots(dict[str, Any]):
    """A module's own parameters. It stores the shards, and hands out whole weights when it should."""

    def __init__(self, parameters: Any) -> None:
        super().__init__(parameters)
        self._references: dict[str, Reference] = {}

    def add(self, key: str, reference: Reference) -> None:
        self[key] = reference.shard
        self._references[key] = reference

    def __getitem__(self, key: str) -> Any:
        """For `module.weight`."""
        stored = dict.__getitem__(self, key)
        reference = self._references.get(key)
        if reference is None or stored is not reference.shard:
            return stored
        whole, shard, unit = reference
        if unit.computing or unit.gather_for_read() or unit.are_current():
            return whole
        # Printing a model asks each layer whether it has a bias.
        if _is_cut(shard) and sys._getframe(2).f_code.co_name != "extra_repr":
            info = shard_info(shard)
            warnings.warn(
                f"{info.name} is sharded by FSDP, so this is a part of shape {info.size}, not the whole "
                f"{info.whole}. {_ADVICE}",
                ShardWarning,
                stacklevel=3,
            )
        return shard

    def items(self) -> Iterator[tuple[str, Any]]:  # type: ignore[override]
        """For `parameters()`, whose shards are meant for optimizers. Only a loss needs whole weights."""
        for key, stored in dict.items(self):
            reference = self._references.get(key)
            if reference is not None and stored is reference.shard:
                whole, shard, unit = reference
                may_be_loss = torch.is_grad_enabled() and shard.requires_grad
                if unit.computing or unit.gather_for_read() or (may_be_loss and unit.are_current()):
                    stored = whole
            yield key, stored

    def values(self) -> Iterator[Any]:  # type: ignore[override]
        return (value for _, value in self.items())

    def warn_of_state_dict(self, *_: Any) -> None:
        if any(_is_cut(reference.shard) for reference in self._references.values()):
            warnings.warn(
                "Under FSDP, model.state_dict() holds only this rank's shards. "
                "For the whole model, call runner.state_dict() on every rank.",
                ShardWarning,
                stacklevel=1,
            )

    __reduce_ex__ = refuse_copying


def _slots_of(module: nn.Module) -> Slots:
    slots = _torch.parameter_slots(module)
    if not isinstance(slots, Slots):
        slots = Slots(slots)
        _torch.replace_parameter_slots(module, slots)
        module.register_state_dict_pre_hook(slots.warn_of_state_dict)
    return slots


def _is_cut(shard: Tensor) -> bool:
    info = shard_info(shard)
    return info.size != info.whole


def _warn_of_shard_in_loss(name: str, _: Tensor) -> None:
    warnings.warn(
        f"The loss was computed from this rank's shard of {name}, not from the whole weight. "
        "Compute that term inside the model's forward, where FSDP gathers what is read.",
        ShardWarning,
        stacklevel=1,
    )
