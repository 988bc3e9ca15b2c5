"""Trying a split into stages in one process, before any rank starts.

The survey follows tensors. This finds what reaches a later stage in any other way, such as a Python number
that a block changes, or a random number that each stage would draw for itself.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from parlab.parallel._support.block_calls import main_blocks
from parlab.parallel._support.calls import call
from parlab.parallel._support.pipeline.cut import Cut
from parlab.parallel._support.pipeline.forward_stage import forward_stages
from parlab.parallel._support.pipeline.replica import copied, experiment, replica
from parlab.parallel._support.pipeline.survey import ADVICE, CannotCut, results_in
from parlab.parallel._support.stand_ins import reseed
from parlab.parallel._support.weights import record_names
from parlab.schedules.definition import Schedule

PASSES = 2  # the second shows state that the first has left behind


def try_cut(model: nn.Module, cut: Cut, schedule: Schedule, inputs: Any) -> None:
    with experiment(), torch.no_grad():
        whole = _seeded_replica(model)
        stages: dict[str, nn.Module] = {}
        ranks = [_seeded_replica(model) for _ in schedule.held]
        for part, held in zip(ranks, schedule.held, strict=True):
            stages.update(forward_stages(part, cut, held).items())
        for _ in range(PASSES):
            reseed(0)
            expected = call(whole, copied(inputs))
            passed = None
            for stage in range(schedule.stages):
                reseed(stage)  # ranks do not share their random numbers
                try:
                    passed = stages[str(stage)](copied(inputs), passed)
                except Exception as error:
                    raise CannotCut(
                        f"stage {stage} fails without the blocks of the others ({error!r}). {ADVICE}"
                    ) from error
            if what := first_difference(passed, expected) or _differing_buffer(ranks, whole):
                raise CannotCut(
                    f"stage by stage, {what} differs from the whole model's. Something bypasses the blocks' "
                    "arguments: state that forward keeps, an object that a block changes, or random numbers "
                    f"that several stages use. {ADVICE}"
                )


def _differing_buffer(ranks: list[nn.Module], whole: nn.Module) -> str:
    expected = dict(whole.named_buffers(remove_duplicate=False))
    for part in ranks:
        for name, buffer in part.named_buffers():
            if name in expected and not _same(buffer, expected[name]):
                return name
    return ""


def _seeded_replica(model: nn.Module) -> nn.Module:
    """Each block seeds the random numbers, so that its dropout does not depend on which blocks ran before."""
    model = replica(model)
    record_names(model)
    for number, block in enumerate(main_blocks(model)):
        block.register_forward_pre_hook(partial(_seed_block, number), prepend=True)
    return model


def _seed_block(number: int, *_: Any) -> None:
    reseed(2**20 + number)


def first_difference(output: Any, expected: Any) -> str:
    """The field in which two outputs of a model differ, or ""."""
    got = results_in(output)
    for what, tensors in results_in(expected).items():
        if len(got.get(what, [])) != len(tensors) or not all(map(_same, got.get(what, []), tensors)):
            return what
    return ""


def _same(one: Tensor, other: Tensor) -> bool:
    if one.shape != other.shape or one.dtype != other.dtype:
        return False
    if not one.is_floating_point():
        return torch.equal(one, other)
    # The same operations on the same values, but a copy may be laid out differently and round differently.
    slack = 16 * torch.finfo(one.dtype).eps
    largest = float(other.nan_to_num(0, 0, 0).abs().max()) if other.numel() else 0.0
    return torch.allclose(one, other, rtol=0, atol=slack * largest, equal_nan=True)
