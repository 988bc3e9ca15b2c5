"""The arguments of `dry_train`, checked and made small enough to send to the ranks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from parlab import _torch
from parlab.dry.hollow import on_meta
from parlab.training.batches import Batch, as_pair, checked, count_samples, per_sample_tensors
from parlab.training.gradient_hooks import copy_with_hooks

MOST_ELEMENTS = 2**20  # of a batch that is sent whole
_OPTIONS = ("seed", "lr_schedule")
_WITHOUT_EFFECT = ("quiet", "verify", "steps", "device", "transport")  # on the step that is modelled


def job_options(others: dict[str, Any], **given: Any) -> dict[str, Any]:
    if refused := others.keys() - {*_OPTIONS, *_WITHOUT_EFFECT}:
        raise ValueError(
            f"dry_train takes no {min(refused)}=. It models one step with no values, on the GPUs of its cluster, "
            "so it saves, evaluates and reports nothing. Leave that out."
        )
    given |= {name: others[name] for name in _OPTIONS if name in others}
    return {name: value for name, value in given.items() if value is not None}


def on_meta_device(model: nn.Module) -> nn.Module:
    """The model, or a copy of it without its weights' values."""
    if not isinstance(model, nn.Module):
        raise ValueError(
            f"model is {model!r:.60}. Give an nn.Module, built inside `with torch.device('meta'):`. "
            "For a preset of the planner's, use parlab.dry.model_of(name)."
        )
    if all(parameter.is_meta or nn.parameter.is_lazy(parameter) for parameter in model.parameters()):
        return model
    shapes = {id(p): nn.Parameter(on_meta(p), p.requires_grad) for p in model.parameters()}
    return copy_with_hooks(model, shapes)


def example(batch: Any) -> tuple[Batch, int, list[str]]:
    """The batch, or its first sample alone; how many samples it has; and notes on what was changed."""
    try:
        pair = as_pair(batch, 0)
    except ValueError:
        raise ValueError(
            'batch must be one global batch: an (inputs, targets) pair, or a dict with "labels".'
        ) from None
    tensors = per_sample_tensors(pair)
    lengths = {len(tensor) for tensor in tensors}
    has_values = not any(tensor.is_meta for tensor in tensors)
    if len(lengths) != 1 or (has_values and sum(tensor.numel() for tensor in tensors) <= MOST_ELEMENTS):
        return next(checked([batch], 0, 1)), count_samples(pair), []

    def first_sample(tensor: Tensor) -> Tensor:
        sample = tensor[:1] if tensor.dim() else tensor
        return torch.ones_like(sample, device="cpu") if sample.is_meta else sample

    small = _torch.tree_map_only(Tensor, first_sample, dict(batch) if isinstance(batch, Mapping) else pair)
    padded = has_values and any(map(_has_uneven_padding, tensors))
    notes = ["The batch is large, so its first sample's padding stands for every sample's."] if padded else []
    return next(checked([small], 0, 1)), lengths.pop(), notes


def _has_uneven_padding(tensor: Tensor) -> bool:
    is_mask = not tensor.is_floating_point() and tensor.min() == 0 and tensor.max() == 1
    return bool(is_mask and (tensor != tensor[:1]).any())
