"""Swaps the tensor-parallel layers into a model, as a plan says."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed import ProcessGroup

from parlab import _torch
from parlab.parallel._support.shard import set_shard_info, shard_info
from parlab.parallel._support.tensor.counts import set_count
from parlab.parallel._support.tensor.exact import is_within
from parlab.parallel._support.tensor.foreign import is_foreign
from parlab.parallel._support.tensor.kinds import adapter_in, runs_forward_of
from parlab.parallel._support.tensor.plan import Cut, Plan, Section, read_plan, summed_parameters
from parlab.parallel._support.tensor.region import Region, keep_streams_through_adapter
from parlab.parallel._support.tensor.resolve import resolve_plan
from parlab.parallel.tensor.layers import (
    ColumnLinear,
    FusedLinear,
    RowLinear,
    SlicedLinear,
    VocabCrossEntropy,
    VocabEmbedding,
    VocabHead,
)
from parlab.parallel.tensor.ops import Split
from parlab.parallel.tensor.sequence import SequenceColumnLinear, SequenceRowLinear, split_positions
from parlab.parallel.tensor.variants import ScatterRowLinear, split_own_lookup

__all__ = ["check_plan", "shard_tensors"]


def check_plan(model: nn.Module, plan: Plan, ranks: int, inputs: Any = None) -> None:
    """Raise ValueError, with the reason, if `plan` cannot split `model` over `ranks` ranks.

    Names and sizes are always checked. With a batch of `inputs`, the plan is also tried in this process.
    """
    resolve_plan(model, plan, ranks, inputs)


def shard_tensors(model: nn.Module, plan: Plan, group: ProcessGroup, whole_output: bool = False) -> None:
    """Swap the modules that `plan` names for layers that hold only this rank's slices.

    Every rank calls this, with the same weights and the same seed as the rest of its group. Gradients
    that are still partial after backward are marked (`ShardInfo.partial_over`) for the caller to sum.
    `whole_output` gathers the logits even if the plan has a "vocab_loss", for a loss of the caller's own.
    """
    if is_foreign(plan):
        plan = resolve_plan(model, plan, group.size(), getattr(model, "dummy_inputs", None))
    cuts = read_plan(model, plan, group.size())
    for name, cut in cuts.items():
        if cut.style == "count":
            set_count(model, name, cut.count)
    for name, parameter in model.named_parameters():
        set_shard_info(parameter, shard_info(parameter, name))
    for parameter in summed_parameters(model, cuts):
        set_shard_info(parameter, shard_info(parameter).summed_over(group))

    plain, by_sequence = Region(group), Region(group, by_sequence=True)
    blocks = [name for name, cut in cuts.items() if cut.style == "sequence"]
    for name in blocks:
        split_positions(
            model.get_submodule(name), by_sequence, first=name == blocks[0], last=name == blocks[-1]
        )

    adapters = [
        (name, module, adapter) for name, module in model.named_modules() if (adapter := adapter_in(module))
    ]
    losses = [] if whole_output else [name for name, cut in cuts.items() if cut.style == "vocab_loss"]
    slicer = _Slicer(group)
    wholes = {name: model.get_submodule(name) for name, cut in cuts.items() if cut.sections}
    layers: dict[nn.Module, nn.Module] = {}  # a layer that the model holds under two names is split once
    for name, whole in wholes.items():
        if whole not in layers:
            region = by_sequence if is_within(name, blocks) else plain
            layers[whole] = _sliced_layer(whole, name, cuts[name], slicer, region, gather=not losses)
            _inherit(layers[whole], whole, cuts[name])
        model.set_submodule(name, layers[whole])
        if cuts[name].style == "vocab" and isinstance(layers[whole], VocabHead):
            for loss in losses:
                model.set_submodule(loss, VocabCrossEntropy(cuts[name].sections[0].units, group))

    for name, wrapper, adapter in adapters:
        base = cuts.get(f"{name}.{adapter.base}")
        if base and base.style in ("column", "row") and not is_within(name, blocks):
            parts = [wrapper.get_submodule(part) for part in (adapter.base, *adapter.down, *adapter.up)]
            keep_streams_through_adapter(wrapper, parts, plain.rng, input_is_split=base.style == "row")


def _sliced_layer(whole: Any, name: str, cut: Cut, take: _Slicer, region: Region, gather: bool) -> nn.Module:
    section, bias = cut.sections[0], getattr(whole, "bias", None)
    weight = take(whole.weight, cut.dim, section)
    if runs_forward_of(whole, nn.Embedding):
        return VocabEmbedding(weight, whole, region.group, name)
    if isinstance(whole, nn.Embedding):
        return split_own_lookup(whole, weight, region.group, name)
    features = Split(-1, section.units, region.group, name)
    if cut.style in ("vocab", "column_gather"):
        return VocabHead(weight, take(bias, 0, section), features, gather or cut.style == "column_gather")
    if cut.style == "row_scatter":
        return ScatterRowLinear(weight, bias, features)
    label = name.rpartition(".")[0] or name  # the MLP or the attention that the layer is part of
    if cut.style == "row":
        row = SequenceRowLinear if region.by_sequence else RowLinear
        return row(weight, bias, region, label)
    column = SequenceColumnLinear if region.by_sequence else ColumnLinear
    columns = [
        column(take(whole.weight, cut.dim, each), take(bias, 0, each), region, label) for each in cut.sections
    ]
    return columns[0] if len(columns) == 1 else FusedLinear(columns)


def _inherit(layer: nn.Module, whole: nn.Module, cut: Cut) -> None:
    """The sliced layer keeps all that the whole one had, apart from its weight and its bias."""
    if layer is whole:
        return
    for part in layer.modules():
        part.training = whole.training
        if isinstance(part, SlicedLinear):
            part.transposed = cut.transposed
    _torch.take_over(layer, whole)
    for key, parameter in whole.named_parameters(recurse=False):
        if key not in ("weight", "bias"):
            layer.register_parameter(key, parameter)
    if not isinstance(layer, FusedLinear):
        for key, child in whole.named_children():
            layer.add_module(key, child)


class _Slicer:
    """Splits each parameter once, so that tied weights stay tied, and records the split."""

    def __init__(self, group: ProcessGroup) -> None:
        self.group = group
        self.slices: dict[tuple[nn.Parameter, Section], nn.Parameter] = {}
        self.holders: dict[int, ProcessGroup] = {}

    def __call__(self, whole: nn.Parameter | None, dim: int, section: Section) -> Any:
        if whole is None:
            return None
        if (whole, section) not in self.slices:
            mine = section.slice(self.group.rank(), self.group.size())
            piece = nn.Parameter(
                whole.detach().narrow(dim, mine.start, len(mine)).clone(), whole.requires_grad
            )
            info = shard_info(whole).narrow(dim, mine.start, len(mine))
            copies = section.copies(self.group.size())
            if copies > 1 and whole.requires_grad:  # each copy of a key-value head serves other queries
                info = info.summed_over(self._holders(copies))
            set_shard_info(piece, info)
            self.slices[whole, section] = piece
        return self.slices[whole, section]

    def _holders(self, copies: int) -> ProcessGroup:
        """This rank and its neighbours with the same head. Every rank must join in making every group."""
        if copies == self.group.size():
            return self.group
        if copies not in self.holders:
            first = dist.get_rank() - dist.get_rank() % self.group.size()
            if dist.get_process_group_ranks(self.group) != list(range(first, first + self.group.size())):
                raise ValueError("To copy key-value heads, make each tensor group of adjacent ranks.")
            starts = range(0, dist.get_world_size(), copies)
            groups = [dist.new_group(list(range(start, start + copies))) for start in starts]
            self.holders[copies] = groups[dist.get_rank() // copies]
        return self.holders[copies]
