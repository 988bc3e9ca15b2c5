"""Context parallelism in a job: its plan, and each rank's share of the targets."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from parlab._torch import tree_map_only
from parlab.parallel._support.calls import call
from parlab.parallel.context.apply import ContextParallel, ContextPlan
from parlab.parallel.context.plan import find_plan
from parlab.training import losses
from parlab.training.batches import Batch, Microbatch, count_targets, per_sample_tensors
from parlab.training.routing import average_balance, mixtures_in

LABELS = ("labels", "shift_labels")  # inputs that only a model's own loss reads


def context_plan(model: nn.Module, batches: list[Batch], loss: losses.Loss, method: str) -> ContextPlan:
    """A plan that has passed its trial on the longest batch. Raises ValueError with the reason if there is none."""
    if any(layer.router.capacity for layer in mixtures_in(model).values()):
        raise ValueError(
            "An expert with a capacity drops the last tokens of a microbatch, and under context parallelism no rank "
            "has them all. Leave out capacity, or cp."
        )

    def score(batch: Batch, context: ContextParallel | None) -> Tensor:
        average_balance(model, math.inf)  # it is no part of the loss. The trial puts the model back
        if context is None or context.plan.whole_output:
            return loss(call(model, batch[0]), batch[1])
        batch = with_shifted_labels(batch, context.plan)
        piece = my_positions(Microbatch(*batch, share=1.0), context)
        with losses.exact_means(piece, batch):
            return losses.weighted_loss(loss, call(model, piece.inputs), piece)

    def variants(plan: ContextPlan) -> list[ContextPlan]:
        may_shift = loss is losses.own_loss and not plan.whole_output
        return [plan, replace(plan, shift_labels=True)] if may_shift else [plan]

    longest = max(batches, key=lambda batch: per_sample_tensors(batch[0])[0].shape[1:2])
    return find_plan(model, longest, method, score, variants)


def with_shifted_labels(batch: Batch, plan: ContextPlan) -> Batch:
    """A rank's last position predicts a token that another rank holds, so the shift must come before the cut."""
    inputs, labels = batch
    if not plan.shift_labels:
        return batch
    shifted = inputs.get("shift_labels")
    shifted = F.pad(labels[:, 1:], (0, 1), value=-100) if shifted is None else shifted
    return inputs | {"shift_labels": shifted}, shifted


def my_positions(piece: Microbatch, context: ContextParallel) -> Microbatch:
    """The piece with only this rank's targets. Its other inputs stay whole, and are cut inside the model."""

    def cut(nested: Any) -> Any:
        return tree_map_only(Tensor, lambda tensor: context.mine(tensor) if tensor.dim() else tensor, nested)

    inputs, targets = piece.inputs, cut(piece.targets)
    if isinstance(inputs, dict):
        inputs = inputs | {key: cut(inputs[key]) for key in LABELS if key in inputs}
    share = piece.share and piece.share * count_targets(targets) / count_targets(piece.targets)
    return Microbatch(inputs, targets, share)
