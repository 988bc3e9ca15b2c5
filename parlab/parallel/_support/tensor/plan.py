"""Reading a tensor-parallel plan: which modules it names, and which slice of each goes to which rank.

A plan maps name patterns to styles, as in {"*.up": "column", "*.down": "row"}.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch
from torch import nn

from parlab.parallel._support.shard import share
from parlab.parallel._support.tensor.counts import counts_in
from parlab.parallel._support.tensor.exact import Styles, exact_styles, is_within
from parlab.parallel._support.tensor.kinds import is_lookup, output_dim

Plan = Mapping[str, str]

STYLES = {
    "column": "a Linear, split by its outputs",
    "row": "a Linear, split by its inputs",
    "heads=8": "a column that is split only between its 8 heads",
    "kv_heads=2": "the same, copying heads when ranks outnumber them",
    "qkv=8,2,2": "one Linear that holds 8 query, 2 key and 2 value heads",
    "fused=2": "one Linear that holds 2 equal columns, such as gate and up",
    "vocab": "an Embedding or an output Linear, split by token",
    "vocab_loss": "a mean cross-entropy, computed from split logits",
    "sequence": "blocks whose input and output are split by position",
    "summed": "a whole parameter that is used between a column and a row",
    "column_gather": "a column that gathers its output, so that what follows sees all of it",
    "row_scatter": "a row that takes a whole input, and keeps its own share",
    "count=4": "a module's whole-number attribute, such as its heads, which is 4 on each rank",
}
_SPELLING = re.compile(
    r"column|row|vocab|vocab_loss|sequence|summed|column_gather|row_scatter"
    r"|(heads|kv_heads|fused|count)=[1-9]\d*|qkv=[1-9]\d*(,[1-9]\d*){2}"
)


class Section(NamedTuple):
    """A stretch of a weight that is dealt out in whole units. A fused weight has several."""

    start: int
    units: int
    size: int = 1  # features in a unit
    unit: str = "features"  # or "tokens", "heads", "key-value heads"

    def fits(self, ranks: int) -> bool:
        if self.unit == "key-value heads" and ranks % self.units == 0:
            return True
        return self.units % ranks == 0 if self.unit.endswith("heads") else self.units >= ranks

    def copies(self, ranks: int) -> int:
        """How many neighbouring ranks hold the same slice."""
        return max(1, ranks // self.units)

    def slice(self, rank: int, ranks: int) -> range:
        mine = share(self.units, rank // self.copies(ranks), ranks // self.copies(ranks))
        return range(self.start + mine.start * self.size, self.start + mine.stop * self.size)


@dataclass(frozen=True)
class Cut:
    """What the plan does to one module. Every kind of column has the style "column"."""

    style: str
    sections: tuple[Section, ...] = ()
    transposed: bool = False  # the weight is stored as (inputs, outputs)
    count: int = 0

    @property
    def by_inputs(self) -> bool:
        return self.style in ("row", "row_scatter")

    @property
    def dim(self) -> int:
        """A Linear stores its weight as (outputs, inputs): the textbook's columns are its rows."""
        return int(self.by_inputs != self.transposed)


def summed_parameters(model: nn.Module, cuts: Mapping[str, Cut]) -> list[nn.Parameter]:
    """The parameters that stay whole but meet only a rank's share of the activations."""
    regions = [name for name, cut in cuts.items() if cut.style in ("sequence", "summed")]
    sliced = {f"{name}.weight" for name, cut in cuts.items() if cut.sections}
    sliced |= {f"{name}.bias" for name, cut in cuts.items() if cut.sections and not cut.by_inputs}
    return [p for name, p in model.named_parameters() if is_within(name, regions) and name not in sliced]


def read_plan(model: nn.Module, plan: Plan, ranks: int) -> dict[str, Cut]:
    """The split for each name that the plan matches, in the model's order. Refuses what cannot work."""
    modules = dict(model.named_modules(remove_duplicate=False))
    styles = exact_styles(match_plan(model, plan), modules)
    cuts = {name: _cut(name, style, modules) for name, style in styles.items()}
    _check_sizes(cuts, ranks)
    _check_partners(cuts, modules)
    _check_tied_weights(model, cuts)
    return cuts


def match_plan(model: nn.Module, plan: Plan) -> Styles:
    """The style of each name that the plan matches, in the model's order."""
    if not isinstance(plan, Mapping) or not plan:
        raise ValueError(f'tp_plan={plan!r}: give a dict such as {{"*.up": "column", "*.down": "row"}}.')
    modules = [name for name, _ in model.named_modules(remove_duplicate=False)]
    parameters = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    counts = list(counts_in(model))
    names_for = {"summed": modules + parameters, "count": counts}
    styles: Styles = {}
    for pattern, given in plan.items():
        style = str(given).replace(" ", "")
        if not _SPELLING.fullmatch(style):
            raise ValueError(f"tp_plan gives {pattern!r} the style {given!r}. {list_of_styles()}")
        for name in matches(str(pattern), names_for.get(style.partition("=")[0], modules)):
            if styles.setdefault(name, style) != style:
                raise ValueError(f"tp_plan makes {name} both {styles[name]!r} and {style!r}. Keep one.")
    return {name: styles[name] for name in [*modules, *parameters, *counts] if name in styles}


def list_of_styles() -> str:
    return "The styles are:" + "".join(f"\n  {name:<13} {meaning}" for name, meaning in STYLES.items())


def matches(pattern: str, names: list[str]) -> list[str]:
    found = find_names(pattern, names)
    if not found:
        near = ", ".join(get_close_matches(pattern, [name for name in names if name], n=5, cutoff=0))
        raise ValueError(f"tp_plan's pattern {pattern!r} matches no module. The nearest names: {near}.")
    return found


def find_names(pattern: str, names: list[str]) -> list[str]:
    """`*` stands for any text, dots included. What lies inside a match is not matched again."""
    if pattern and pattern in names:
        return [pattern]
    found: list[str] = []
    for name in filter(None, names):
        if (fnmatchcase(name, pattern) or fnmatchcase(f".{name}", pattern)) and not is_within(name, found):
            found.append(name)
    return found


def _cut(name: str, spelling: str, modules: dict[str, nn.Module]) -> Cut:
    style, _, numbers = spelling.partition("=")
    if style == "vocab_loss":
        _check_loss(name, modules[name])
    if style in ("sequence", "summed", "vocab_loss", "count"):
        return Cut(style, count=int(numbers or 0))
    dim = _dim_of_outputs(name, spelling, modules)
    shape = modules[name].get_parameter("weight").shape
    outputs, inputs, transposed = shape[dim], shape[1 - dim], dim == 1
    if style == "vocab":
        return Cut(style, (Section(0, outputs, unit="tokens"),), transposed)
    if not numbers:
        return Cut(style, (Section(0, inputs if Cut(style).by_inputs else outputs),), transposed)
    counts = [int(number) for number in numbers.split(",")]
    size, left = divmod(outputs, sum(counts))
    if left:
        raise ValueError(
            f"tp_plan makes {name} {spelling!r}, but {sum(counts)} does not divide its {outputs}."
        )
    if style == "fused":
        return Cut("column", tuple(Section(start, size) for start in range(0, outputs, size)), transposed)
    units = ["key-value heads" if style == "kv_heads" or i else "heads" for i in range(len(counts))]
    sections = (Section(sum(counts[:i]) * size, count, size, units[i]) for i, count in enumerate(counts))
    return Cut("column", tuple(sections), transposed)


def _dim_of_outputs(name: str, spelling: str, modules: dict[str, nn.Module]) -> int:
    """Refuses a module that cannot be split in this style."""
    module, parent = modules[name], modules[name.rpartition(".")[0]]
    if isinstance(module, nn.MultiheadAttention) or isinstance(parent, nn.MultiheadAttention):
        raise ValueError(
            f"tp_plan cannot split {name}: nn.MultiheadAttention never calls its layers. Leave it whole, "
            "or build attention from nn.Linear layers, as parlab.models.attention.Attention does."
        )
    dim = 0 if spelling == "vocab" and is_lookup(module) else output_dim(module)
    if dim is None:
        raise ValueError(
            f"tp_plan makes {name} {spelling!r}, but it is a {type(module).__name__}. "
            'Name layers that compute what nn.Linear does; "vocab" also takes an nn.Embedding.'
        )
    if isinstance(module, nn.Embedding) and (module.max_norm or module.sparse or module.scale_grad_by_freq):
        raise ValueError(f"tp_plan cannot split {name} with max_norm, sparse or scale_grad_by_freq set.")
    return dim


def _check_loss(name: str, loss: nn.Module) -> None:
    logits = torch.arange(9.0, device="cpu").sin().view(3, 3)
    targets = torch.tensor([1, -100, 0], device="cpu")
    with suppress(Exception):
        if loss(logits, targets).allclose(nn.functional.cross_entropy(logits, targets)):
            return
    raise ValueError(
        f'tp_plan makes {name} "vocab_loss", but it is not a plain mean cross-entropy. Leave it out.'
    )


def _check_sizes(cuts: dict[str, Cut], ranks: int) -> None:
    sections = {section: name for name, cut in reversed(cuts.items()) for section in cut.sections}
    for section, name in reversed(sections.items()):
        if not section.fits(ranks):
            sizes = [str(size) for size in range(1, 129) if all(each.fits(size) for each in sections)]
            raise ValueError(
                f"tp={ranks} cannot split the {section.units} {section.unit} of {name}. "
                f"The sizes that work for this model: {', '.join(sizes)}."
            )


def _check_partners(cuts: dict[str, Cut], modules: dict[str, nn.Module]) -> None:
    first = {cut.style: name for name, cut in reversed(cuts.items())}
    for style, partner in [("column", "row"), ("row", "column")]:
        if style in first and partner not in first:
            raise ValueError(
                f"tp_plan makes {first[style]} {style!r} but nothing {partner!r}. A column hands its slice "
                'to a row, which adds the slices up; an output layer that stands alone is "vocab".'
            )
    vocab = [modules[name] for name, cut in cuts.items() if cut.style == "vocab"]
    heads = [module for module in vocab if not isinstance(module, nn.Embedding)]
    if "vocab_loss" in first and len(heads) != 1:
        raise ValueError(f'"vocab_loss" needs exactly one "vocab" Linear, and tp_plan has {len(heads)}.')


def _check_tied_weights(model: nn.Module, cuts: dict[str, Cut]) -> None:
    seen: dict[nn.Parameter, tuple[str, Cut | None]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        owner, _, key = name.rpartition(".")
        cut = cuts.get(owner)
        cut = cut if cut and cut.sections and key in ("weight", "bias") else None
        other, other_cut = seen.setdefault(parameter, (name, cut))
        if cut != other_cut:
            raise ValueError(
                f"{other} and {name} are one tied weight. tp_plan must give both the same style."
            )
