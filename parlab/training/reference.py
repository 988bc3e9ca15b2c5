"""Ordinary training in one process: what every layout must equal."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from parlab import _torch
from parlab._threads import few_threads
from parlab.layout import Layout
from parlab.parallel._support.calls import call
from parlab.ranks.settings import load_settings
from parlab.training import optimizers
from parlab.training.batches import all_microbatches, as_pair, has_labels
from parlab.training.gradient_hooks import copy_with_hooks
from parlab.training.losses import own_loss, weighted_loss
from parlab.training.routing import average_balance


class Alone(NamedTuple):
    losses: list[float]
    state_dict: dict[str, Tensor]


def train_alone(
    model: nn.Module,
    batches: Iterable[Any],
    loss: Callable[[Any, Any], Tensor] | None = None,
    optimizer: Callable[..., Optimizer] | None = None,
    clip_norm: float | None = None,
    pieces_of: Layout | None = None,
    *,
    lr_schedule: Callable[[int], float] | None = None,
) -> Alone:
    """Train a copy of the model here, on whole batches. The arguments are those of `parlab.train`.

    It computes with as many threads as one rank has, which is the `threads` setting.

    Experts' balancing and capacity depend on which tokens are routed together. For a model with experts,
    give a layout as `pieces_of`: its pieces of each batch are then taken one after another.
    """
    _torch.import_compiler()
    with few_threads(load_settings().threads):
        trained: Any = copy_with_hooks(model)
        stepper = (optimizer or torch.optim.AdamW)(list(trained.parameters()))
        if pieces_of:
            average_balance(trained, pieces_of.data * pieces_of.microbatches)
        losses, base_rates = [], optimizers.rates_of(stepper)
        for step, given in enumerate(batches):
            batch = as_pair(given if isinstance(given, Mapping) else tuple(given), step)
            stepper.zero_grad()
            if lr_schedule:
                optimizers.set_rates(stepper, base_rates, lr_schedule(step))
            loss_of = loss or (own_loss if has_labels(batch) else trained.loss)
            value: Any = 0.0
            for piece in all_microbatches(batch, pieces_of):
                value += weighted_loss(loss_of, call(trained, piece.inputs), piece)
            value.backward()
            if clip_norm is not None:
                nn.utils.clip_grad_norm_(trained.parameters(), clip_norm)
            with _torch.optimizers_without_cuda():
                stepper.step()
            losses.append(value.item())
        return Alone(losses, trained.state_dict())


@few_threads()
def largest_difference(one: Any, other: Any) -> float:
    """The largest gap between two runs, over every weight and every step's loss. NaN counts as infinite."""
    if one.state_dict.keys() != other.state_dict.keys() or len(one.losses) != len(other.losses):
        raise ValueError("These runs differ in their weights' names or in their number of steps.")
    pairs = [(weight, other.state_dict[name]) for name, weight in one.state_dict.items() if weight.numel()]
    gaps = [(a.cpu().double() - b.cpu().double()).abs().max().item() for a, b in pairs]
    gaps += [abs(a - b) for a, b in zip(one.losses, other.losses, strict=True)]
    return max(gap if gap == gap else torch.inf for gap in gaps)
