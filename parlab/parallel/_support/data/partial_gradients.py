"""Finishes gradients that another strategy left partial, such as that of a weight that is tied across stages."""

from __future__ import annotations

import torch.distributed as dist
from torch import nn
from torch.distributed import ProcessGroup

from parlab.parallel._support.data.buffers import buffers_for
from parlab.parallel._support.data.gradients import GradientPacker
from parlab.parallel._support.shard import shard_info


def sum_partial_gradients(parameters: list[nn.Parameter]) -> None:
    found: dict[tuple, tuple[ProcessGroup, list[nn.Parameter]]] = {}
    for parameter in parameters:
        if not parameter.requires_grad:
            continue
        for turn, group in enumerate(shard_info(parameter).partial_over):
            key = (turn, tuple(dist.get_process_group_ranks(group)), str(parameter.dtype))
            found.setdefault(key, (group, []))[1].append(parameter)
    for key in sorted(found):  # one order on all ranks
        group, members = found[key]
        members.sort(key=lambda member: shard_info(member).name)
        packer = GradientPacker(members)
        with buffers_for("partial", "gradients"):
            gradients = packer.pack()
            dist.all_reduce(gradients, group=group)
        packer.unpack(gradients, members)
