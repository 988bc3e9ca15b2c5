"""Expert parallelism: each rank keeps some of the experts, and tokens are sent to them and back.

                 all-to-all                     all-to-all
    rank 0   a₀ a₁  ────────▶  a₀ b₀   expert 0   ────────▶  a₀ a₁       aₑ: the rows that rank 0
    rank 1   b₀ b₁             a₁ b₁   expert 1              b₀ b₁       has routed to expert e

The ranks are data-parallel ranks, each with tokens of its own. An expert processes the tokens of its whole
group, so its gradient is summed only with the copies of that expert in other groups. The data strategy does
that: its `groups_of` gives the experts buckets of their own.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from parlab.comm.recording.annotate import label, span
from parlab.parallel._support.weights import record_names


class AllToAll(torch.autograd.Function):
    """Send `sends[r]` rows to rank r, and get `receives[r]` from it. Gradients go back the way rows came."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, sends: list[int], receives: list[int], group: ProcessGroup, name: str
    ) -> Tensor:
        ctx.way_back = receives, sends, group, f"{name} gradients"
        arrived = rows.new_empty(sum(receives), *rows.shape[1:])
        with label(name):
            dist.all_to_all_single(arrived, rows.contiguous(), receives, sends, group)
        return arrived

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return AllToAll.apply(grad, *ctx.way_back), None, None, None, None


def dispatch(run_mine: Callable, group: ProcessGroup, name: str, rows: Tensor, counts: list[int]) -> Tensor:
    """Every expert's answers to `rows`, which are sorted by expert, and so by the rank that has the expert."""
    # Sizes depend on the data, so they are sent first. Both tables are [rank, expert on that rank].
    leaving = torch.tensor(counts, device=rows.device).view(group.size(), -1)
    coming = torch.empty_like(leaving)
    with label(f"ep {name} counts"):
        dist.all_to_all_single(coming, leaving, group=group)
    sends, receives = leaving.sum(1).tolist(), coming.sum(1).tolist()
    arrived = AllToAll.apply(rows, sends, receives, group, f"ep {name} dispatch")

    with span(name):
        # Rows arrive sorted by sender, and each expert wants its own together.
        expert = torch.arange(coming.size(1), device=rows.device).repeat(group.size())
        order = expert.repeat_interleave(coming.flatten()).argsort(stable=True)
        answers = run_mine(arrived[order], coming.sum(0).tolist())[order.argsort()]
    return AllToAll.apply(answers, receives, sends, group, f"ep {name} return")


def shard_experts(model: nn.Module, group: ProcessGroup) -> set[Tensor]:
    """Drop the other ranks' experts from the model. Returns the parameters of those that stay."""
    check_experts(model, group.size())
    record_names(model)
    layers = _layers_of_experts(model)
    for name, experts in layers.items():
        each = len(experts) // group.size()
        for number, key in enumerate(list(experts)):
            if number // each != group.rank():
                del experts[key]
        experts.forward = partial(dispatch, experts.forward, group, name)
    return {parameter for experts in layers.values() for parameter in experts.parameters()}


def check_experts(model: nn.Module, ranks: int) -> None:
    """Raise ValueError unless the model's experts can be divided evenly among this many ranks."""
    if not (layers := _layers_of_experts(model)):
        raise ValueError(f"ep={ranks} splits a model's experts, and this model has none. Leave ep out.")
    for name, experts in layers.items():
        if len(experts) % ranks:
            sizes = [size for size in range(1, len(experts) + 1) if len(experts) % size == 0]
            raise ValueError(
                f"ep={ranks} must divide the {len(experts)} experts of {name}. Use one of {sizes}."
            )
        kinds = {tuple((p.shape, p.dtype, p.requires_grad) for p in e.parameters()) for e in experts.values()}
        # Otherwise ranks would split their gradients into different buckets, or each train a copy of one weight.
        held = [p for _, p in experts.named_parameters(remove_duplicate=False)]
        if len(kinds) > 1 or len(set(held)) < len(held):
            raise ValueError(
                f"ep={ranks} needs the experts of {name} to have one shape, to be frozen alike, and to "
                "share no weight. Make them so, or leave ep out."
            )


def _layers_of_experts(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "takes_sorted_rows")}
