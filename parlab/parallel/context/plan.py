"""Finds where a model's positions can be split. Each way is tried, and the first that changes nothing is taken."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from parlab._torch import tree_map_only
from parlab.layout import CP_METHODS
from parlab.parallel._support import stand_ins
from parlab.parallel._support.block_calls import main_blocks
from parlab.parallel._support.calls import call
from parlab.parallel._support.nested import tensors_in
from parlab.parallel._support.tensor.exact import is_within
from parlab.parallel.context._trial import Score, Survey, Unfit, try_plan
from parlab.parallel.context.apply import ContextParallel, ContextPlan

__all__ = ["plan_context"]

SHORT = (31, 13, 7, 5, 3, 2)  # primes, so that no other dimension is likely to be mistaken for the positions
MOST_VALUES, MOST_POSITIONS = 2**25, 4096  # of activations in a trial; of a trial at the batch's own length


def plan_context(
    model: nn.Module, inputs: Any, method: str = "ring", whole_output: bool = True
) -> ContextPlan:
    """The plan to give `ContextParallel`, found by running the model here on a few samples of a batch's `inputs`.

    With `whole_output`, every rank gets the output of one process. Without it, each gets its own positions, which
    saves the memory of the others' logits. Raises ValueError if positions meet anywhere but in attention.
    """

    def score(batch: Any, context: ContextParallel | None) -> Tensor:
        outputs = tensors_in(call(model, batch[0]), depth=1)
        return torch.stack([output.sigmoid().sum() for output in outputs if output.is_floating_point()]).sum()

    def if_wanted(plan: ContextPlan) -> list[ContextPlan]:
        return [plan] if plan.whole_output == whole_output else []

    return find_plan(model, (inputs,), method, score, if_wanted)


def find_plan(
    model: nn.Module,
    batch: Sequence[Any],
    method: str,
    score: Score,
    variants: Callable[[ContextPlan], list[ContextPlan]],
) -> ContextPlan:
    """`batch` begins with the model's inputs. `variants` gives the forms in which a plan is wanted, if any."""
    if method not in CP_METHODS:
        raise ValueError(f"method={method!r} must be 'ring', 'zigzag' or 'ulysses'.")
    refusal = f"Context parallelism cannot split this {type(model).__name__}"
    reasons = []
    with stand_ins.stand_ins(model, widen=True):
        model.requires_grad_(False)
        try:
            surveys = _surveys(model, batch, score)
        except Unfit as error:
            raise ValueError(f"{refusal}: {error}.") from error.__cause__
        for candidate in _candidates(model, surveys[0], method):
            for plan in variants(replace(candidate, tried_length=surveys[-1].length)):
                try:
                    for survey in surveys:
                        try_plan(model, plan, survey, score)
                except Unfit as error:
                    reasons.append((plan, str(error)))
                else:
                    return plan
    # The most forgiving plan fails for the most telling reason.
    _, reason = max(reasons, key=lambda pair: ("" not in pair[0].cut, pair[0].whole_output))
    raise ValueError(
        f"{refusal}: on a share of the positions, {reason}. Positions may meet only in "
        "scaled_dot_product_attention, not in a convolution, pooling or a recurrence. A block must take its "
        "positions as an argument, such as position_ids, and likewise any mask that is more than causal and padding."
    )


def _surveys(model: nn.Module, batch: Sequence[Any], score: Score) -> list[Survey]:
    """On a short sample; and, if that is cheap, at the batch's own length, where a sliding window shows."""
    *_, everything = stand_ins.samples_of(batch, stand_ins.device_of(model), widen=True)
    few = _most_and_least_padded(everything)
    lead = next(tensors_in(few))
    length = lead.size(1) if lead.dim() > 1 else 0
    affordable = MOST_VALUES // sum(max(p.shape, default=1) for p in model.parameters())
    surveys = []
    if short := next((size for size in SHORT if size <= min(length, max(affordable, 7))), 0):
        sample = stand_ins.fullest(few, 1, short)
        try:
            surveys.append(Survey(model, stand_ins.fullest(sample, 0, 1) if short == 2 else sample, score))
        except Unfit:
            surveys.clear()  # the model may insist on its length
    if surveys and surveys[0].length == short:
        if short < length <= min(affordable, MOST_POSITIONS):
            surveys.append(Survey(model, few, score))
        return surveys
    try:
        return [Survey(model, few, score)]
    except Unfit:  # or on its batch size
        return [Survey(model, everything, score)]


def _most_and_least_padded(batch: Any) -> Any:
    """Two samples. Uneven padding shows what a loss divides by, and what a mask hides."""
    tensors = [tensor for tensor in tensors_in(batch) if tensor.dim()]
    filled = torch.zeros(len(tensors[0]), device=tensors[0].device)
    for tensor in tensors:
        if len(tensor) == len(filled) and not tensor.is_floating_point():
            filled += (tensor > 0).reshape(len(filled), -1).sum(1)
    order = filled.argsort(descending=True)
    order = order[: max(int(filled.count_nonzero()), 2)]
    chosen = order[[0, -1]].unique()
    return tree_map_only(Tensor, lambda t: t[chosen] if t.shape[:1] == filled.shape else t, batch)


def _candidates(model: nn.Module, survey: Survey, method: str) -> Iterator[ContextPlan]:
    """Those that keep the least come first. Splitting the model's own inputs comes last, as it hides its masks."""
    lead = next(tensors_in(survey.batch))
    fixed_length = None if lead.shape[1:2] == (survey.length,) else survey.length

    def plan(cut: list[str], join: str | None = None, whole_output: bool = False) -> ContextPlan:
        joined = {} if join is None else {join: survey.outputs[join]}
        cuts = {name: survey.arguments[name] for name in cut}
        return ContextPlan(method, cuts, joined, survey.attention, whole_output, fixed_length)

    if blocks := _blocks_around_attention(model, survey):
        embedding, head = survey.with_weights[0], survey.with_weights[-1]
        starts = [blocks]
        # Where blocks take nothing else, no mask or table can have been made from the embedding's length.
        takes_one = all(map(survey.takes_one_argument, blocks))
        if takes_one and survey.arguments[embedding] and not is_within(embedding, blocks):
            starts.insert(0, [embedding, *blocks])
        yield from (plan(start) for start in starts)
        if survey.arguments[head] and not is_within(head, blocks):
            # GPT-2 reshapes to the whole length before its head.
            yield plan([*blocks, head], join=blocks[-1])
        yield from (plan(start, blocks[-1], whole_output=True) for start in starts)
    yield plan([""])
    yield plan([""], "", whole_output=True)


def _blocks_around_attention(model: nn.Module, survey: Survey) -> list[str]:
    """From the first block with attention to the last."""
    members = set(main_blocks(model))
    names = [name for name in survey.arguments if model.get_submodule(name) in members]
    with_attention = [
        at for at, name in enumerate(names) if any(is_within(caller, [name]) for caller in survey.attention)
    ]
    blocks = names[with_attention[0] : with_attention[-1] + 1] if with_attention else []
    return blocks if blocks and survey.arguments[blocks[0]] else []
