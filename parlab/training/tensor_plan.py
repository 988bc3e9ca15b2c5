"""The tensor-parallel plan for a job: the user's, the model's own, or one that is inferred."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from parlab.models.moe import mixtures_in
from parlab.parallel._support.stand_ins import is_too_large
from parlab.parallel._support.tensor.exact import GATHERED, is_within
from parlab.parallel._support.tensor.foreign import is_foreign
from parlab.parallel._support.tensor.resolve import resolve_plan
from parlab.parallel.wrap import blocks_of

Plan = dict[str, str]


def plan_for(model: nn.Module, given: Plan | None, tp: int, sequence_parallel: bool, inputs: Any) -> Plan:
    """A plan that has passed its trial on `inputs`. Raises ValueError with the reason if there is none."""
    plan = given or _own_plan(model)
    names_blocks = isinstance(plan, Mapping) and "sequence" in plan.values()
    if (sequence_parallel or names_blocks) and mixtures_in(model):
        raise ValueError(
            "Sequence parallelism splits positions, and experts get their tokens out of position."
        )
    resolved = resolve_plan(model, plan, tp, inputs)
    if not sequence_parallel or names_blocks:
        return resolved
    try:
        if (plan is None or is_foreign(plan)) and is_too_large(model):
            raise ValueError(
                "It is too large to try whether its blocks can work on a share of the positions."
            )
        return resolve_plan(model, _by_sequence(model, resolved), tp, inputs)
    except ValueError as error:
        raise ValueError(
            f"sequence_parallel=True cannot work for this {type(model).__name__}, whose blocks would have to "
            f"run on a share of the positions. Leave it out: tp={tp} works without it.\n{error}"
        ) from None


def _own_plan(model: nn.Module) -> Plan | None:
    """A wrapper, such as peft's, shows the plan of the model inside it, where the names are longer."""
    plan = getattr(model, "tp_plan", None)
    if isinstance(plan, Mapping) and "tp_plan" not in vars(model):
        for name, module in model.named_modules():
            if vars(module).get("tp_plan") is plan:
                return {f"{name}.{pattern}": style for pattern, style in plan.items()}
    return plan or None


def _by_sequence(model: nn.Module, plan: Plan) -> Plan:
    listed = getattr(model, "blocks", None)
    blocks = list(listed.children()) if isinstance(listed, nn.Module) else blocks_of(model)
    names = [name for name, module in model.named_modules() if module in blocks]
    if not names:
        raise ValueError("It has no list of blocks.")
    for name, style in plan.items():
        if style in GATHERED.values() and is_within(name, names):
            raise ValueError(f"{name} needs whole activations.")
    return plan | dict.fromkeys(names, "sequence")
