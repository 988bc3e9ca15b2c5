"""Reading a plan in the styles of Hugging Face's transformers, such as {"layers.*.mlp.up_proj": "colwise"}.

Such a plan says which layers are columns and which are rows. Where their heads lie, and which parameters
between them need their gradients summed, is found by trial in search.py.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from parlab.parallel._support.tensor.exact import Styles, role_of
from parlab.parallel._support.tensor.kinds import is_linear
from parlab.parallel._support.tensor.plan import STYLES, Plan, find_names, list_of_styles, matches

ROLES = {
    "column": ("colwise", "unit_colwise", "packed_colwise", "colwise_gather_output", "colwise_rep"),
    "row": ("rowwise", "unit_rowwise", "packed_rowwise", "rowwise_split_input", "rowwise_rep"),
    "vocab": ("embedding_rowwise", "embedding_colwise"),
    "whole": ("replicate", "replicated_with_grad_allreduce", "sequence_parallel", "mla_kv_a_proj"),
    "experts": ("moe_tp_experts", "all_reduce", "local_params", "grouped_gemm"),
}
_ROLE_OF = {style: role for role, styles in ROLES.items() for style in styles}
_OUR_ROLES = {role_of(style) for style in STYLES}


def is_foreign(plan: Any) -> bool:
    return isinstance(plan, Mapping) and any(str(style) in _ROLE_OF for style in plan.values())


def read_foreign(model: nn.Module, plan: Plan) -> Styles:
    """The role of each layer that the plan splits.

    What the model's own plan asks in vain stays whole, which is exact. What a user asks in vain is refused.
    """
    own = getattr(model, "tp_plan", None) or {}
    modules = dict(model.named_modules(remove_duplicate=False))
    names = [*modules, *(name for name, _ in model.named_parameters(remove_duplicate=False))]
    roles: Styles = {}
    for pattern, style in plan.items():
        try:
            roles |= _read_entry(str(pattern), str(style), names, modules)
        except ValueError:
            if own.get(pattern) != style:
                raise
    unpaired = [pattern for pattern, style in plan.items() if style == "colwise"]
    if unpaired and "row" not in roles.values() and plan != own:
        raise ValueError(
            f"tp_plan has no 'rowwise' layer to add up the shares of {unpaired[0]!r}, "
            f"which has the style 'colwise'. {list_of_styles()}"
        )
    return {name: roles[name] for name in modules if name in roles}


def _read_entry(pattern: str, style: str, names: list[str], modules: dict[str, nn.Module]) -> Styles:
    role = _ROLE_OF.get(style, role_of(style))
    if style not in _ROLE_OF and role not in _OUR_ROLES:
        raise ValueError(f"tp_plan gives {pattern!r} the style {style!r}. {list_of_styles()}")
    # A wrapper, such as peft's, puts its own names in front.
    found = find_names(pattern, names) or find_names(f"*.{pattern}", names) or matches(pattern, names)
    if role in ("whole", "summed", "count"):
        return {}
    for name in found:
        module = modules.get(name)
        if module is None or role == "experts" or (role in ("column", "row") and not is_linear(module)):
            raise ValueError(
                f"tp_plan makes {name} {style!r}, but only linear layers and embeddings can be split, and not "
                "fused experts or bare parameters. Leave it out, so that it stays whole, or shard it with fsdp."
            )
    return dict.fromkeys(found, role)
