"""Split a model into stages, and find the weights that stages on different ranks share.

A plain chain of layers is split into shorter chains. Any other model keeps its own forward, and is split at its
list of blocks. Its layers are then what comes before the blocks, each block, and what comes after them.
"""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from parlab._threads import few_threads
from parlab._torch import has_module_hooks
from parlab.parallel._support.block_calls import main_blocks
from parlab.parallel._support.calls import call
from parlab.parallel._support.pipeline.cut import Cut
from parlab.parallel._support.pipeline.forward_stage import forward_stages
from parlab.parallel._support.pipeline.replica import copied, experiment, replica
from parlab.parallel._support.pipeline.survey import find_sample, survey
from parlab.parallel._support.pipeline.trial import first_difference, try_cut
from parlab.parallel._support.shard import set_shard_info, shard_info
from parlab.parallel._support.stand_ins import reseed
from parlab.parallel._support.weights import record_names
from parlab.parallel.recompute import is_recomputed
from parlab.schedules.definition import Schedule
from parlab.schedules.partition import equal_split


def check_pipeline(model: nn.Module, schedule: Schedule, split: Sequence[int] | None = None) -> None:
    """Raise ValueError if the model cannot be split into the schedule's stages as a plain chain."""
    _chains(model, schedule.stages, split)


@few_threads()
def plan_cut(
    model: nn.Module, schedule: Schedule, inputs: Any, split: Sequence[int] | None = None
) -> Cut | Sequence[int]:
    """The `split` to give `Pipeline`, found by running the whole model on a few samples of a batch's `inputs`.

    The stages are then tried in this process, and ValueError is raised unless they equal the whole model.
    """
    if _is_chain(model, inputs):
        return [len(stage) for stage in cut_stages(model, schedule.stages, split)]
    sample, calls = find_sample(model, inputs)
    if not calls:
        raise ValueError(_no_blocks(model))
    ends = _end_layers(model)
    usual = equal_split(calls + 2 * ends, schedule.stages)
    if calls >= schedule.stages:
        usual = equal_split(calls, schedule.stages)
        usual[0] += ends
        usual[-1] += ends
    counts = _checked(split, usual)
    cut = survey(model, sample, [edge - ends for edge in accumulate(counts[:-1])], calls)
    try_cut(model, cut, schedule, sample)
    return cut


def count_layers(model: nn.Module, inputs: Any) -> int:
    """What a `split` must add up to."""
    if _is_chain(model, inputs):
        return len(layers_of(model))
    _, calls = find_sample(model, inputs)
    return calls + 2 * _end_layers(model)


def _end_layers(model: nn.Module) -> int:
    """How many layers lie on each side of the blocks. A Sequential is its own list, so it has none."""
    return 0 if isinstance(model, nn.Sequential) else 1


def hold_stages(
    model: nn.Module, schedule: Schedule, group: dist.ProcessGroup | None, split: Sequence[int] | Cut | None
) -> nn.ModuleDict:
    """This rank's stages by number. Each is called with the model's inputs and with what it has received."""
    record_names(model)
    mine = schedule.held[dist.get_rank(group)]
    if isinstance(split, Cut):
        weights = [[p for p in model.parameters() if shard_info(p).name in names] for names in split.held]
        mark_tied(weights, schedule.owner, group)
        return forward_stages(model, split, mine)
    chains = _chains(model, schedule.stages, split)
    mark_tied([chain.parameters() for chain in chains], schedule.owner, group)
    signature = inspect.signature(model.forward)
    return nn.ModuleDict({str(stage): ChainStage(chains[stage], signature) for stage in mine})


class ChainStage(nn.Sequential):
    def __init__(self, layers: Iterable[nn.Module], signature: inspect.Signature) -> None:
        super().__init__(*layers)
        self.signature = signature

    def forward(self, inputs: Any, received: Any = None) -> Any:
        return super().forward(_sole_argument(self.signature, inputs) if received is None else received)


def _sole_argument(signature: inspect.Signature, inputs: Any) -> Any:
    """A dict or a tuple of one is unpacked where a call to the whole model would unpack it."""
    if not isinstance(inputs, dict | tuple | list) or len(inputs) != 1:
        return inputs
    try:
        bound = signature.bind(**inputs) if isinstance(inputs, dict) else signature.bind(*inputs)
    except TypeError:
        return inputs
    return bound.args[0] if bound.args else inputs


def _chains(model: nn.Module, stages: int, split: Sequence[int] | None) -> list[nn.Sequential]:
    if not _declares_chain(model) and (main_blocks(model) or hasattr(model, "as_sequential")):
        raise ValueError(
            f"This {type(model).__name__} has a forward or hooks of its own, so a pipeline must watch it run. "
            "Give split=plan_cut(model, schedule, inputs), from parlab.parallel.pipeline."
        )
    return cut_stages(model, stages, split)


def _declares_chain(model: nn.Module) -> bool:
    """Whether nothing has changed what a call does since the model was said to be a chain."""
    if has_module_hooks(model) or type(model).__call__ is not nn.Module.__call__:
        return False
    for owner in (model, *type(model).__mro__):
        if "as_sequential" in vars(owner) or owner is nn.Sequential:
            return True
        if "forward" in vars(owner) and not is_recomputed(vars(owner)["forward"]):
            break
    return False


def _is_chain(model: nn.Module, inputs: Any) -> bool:
    if not _declares_chain(model):
        return False
    maker = getattr(model, "as_sequential", None)
    if maker is None or (
        getattr(maker, "__module__", "").startswith("parlab.") and isinstance(inputs, Tensor)
    ):
        return True
    with experiment(), torch.no_grad():
        whole, chain = replica(model).eval(), nn.Sequential(*layers_of(replica(model).eval()))
        try:
            inputs, _ = find_sample(model, inputs)
            reseed(0)
            expected = call(whole, copied(inputs))
        except Exception:
            return True  # the chain is all that there is to go by
        try:
            reseed(0)
            output = chain(_sole_argument(inspect.signature(model.forward), copied(inputs)))
        except Exception:
            return False
    return not first_difference(output, expected)


def _no_blocks(model: nn.Module) -> str:
    return (
        f"A pipeline cannot tell where to split a {type(model).__name__}. Keep its blocks in an nn.ModuleList or an "
        "nn.Sequential, or give the model an as_sequential() method that returns one made of its own layers."
    )


def layers_of(model: nn.Module) -> list[nn.Module]:
    sequence: Any = model.as_sequential() if hasattr(model, "as_sequential") else model  # type: ignore[operator]
    if type(sequence).forward is not nn.Sequential.forward:
        raise ValueError(_no_blocks(model))
    return list(sequence)


def default_split(model: nn.Module, stages: int) -> list[int]:
    """Equal counts. A model's `blocks` are what is counted: the layers round them join the end stages."""
    layers, blocks = layers_of(model), getattr(model, "blocks", ())
    inner = [i for i, layer in enumerate(layers) if isinstance(blocks, nn.ModuleList) and layer in blocks]
    if len(inner) < stages:
        return equal_split(len(layers), stages)
    edges = [inner[i] for i in accumulate(equal_split(len(inner), stages)[:-1])]
    return [end - start for start, end in pairwise([0, *edges, len(layers)])]


def cut_stages(model: nn.Module, stages: int, split: Sequence[int] | None = None) -> list[nn.Sequential]:
    layers = layers_of(model)
    counts = _checked(split, default_split(model, stages))
    return [nn.Sequential(*layers[start:end]) for start, end in pairwise([0, *accumulate(counts)])]


def _checked(split: Sequence[int] | None, usual: list[int]) -> list[int]:
    split = usual if split is None else list(split)
    if len(split) != len(usual) or any(n != int(n) or n < 1 for n in split) or sum(split) != sum(usual):
        raise ValueError(
            f"split={split} does not fit: it needs {len(usual)} counts, each 1 or more, that add up to "
            f"the model's {sum(usual)} layers, such as {usual}."
        )
    return split


def mark_tied(
    stages: Sequence[Iterable[nn.Parameter]], owner: Mapping[int, int], group: dist.ProcessGroup | None
) -> None:
    """Each rank that holds a tied weight sees only part of its gradient: record who must sum it."""
    holders: dict[nn.Parameter, set[int]] = defaultdict(set)
    for stage, parameters in enumerate(stages):
        for parameter in parameters:
            holders[parameter].add(owner[stage])
    tied = {parameter: tuple(sorted(ranks)) for parameter, ranks in holders.items() if len(ranks) > 1}
    if not tied:
        return
    # Every rank must take part in making every group, so each has to know the other pipelines too.
    pipelines: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(pipelines, tuple(dist.get_process_group_ranks(group or dist.group.WORLD)))
    for ranks in sorted(set(tied.values())):
        members = [[pipeline[rank] for rank in ranks] for pipeline in sorted(set(pipelines))]
        mine, _ = dist.new_subgroups_by_enumeration(members)
        for parameter in (p for p in tied if tied[p] == ranks and dist.get_rank(group) in ranks):
            set_shard_info(parameter, shard_info(parameter).summed_over(mine))
