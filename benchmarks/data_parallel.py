"""A whole AdamW step under each data strategy, beside PyTorch's DDP and FSDP2 on stock gloo."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import geometric_mean, median

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import parlab
from benchmarks.harness import Row, print_table, seconds, stock_group
from parlab.models import Decoder
from parlab.parallel.data import DataParallel
from parlab.parallel.fsdp import FSDP
from parlab.parallel.zero import ZeRO

SHAPES = {"width 64": (64, 4, 41), "width 384": (384, 2, 15)}  # width, layers, rounds
OURS = {"DataParallel": DataParallel, "ZeRO-1": ZeRO, "ZeRO-2": partial(ZeRO, stage=2), "FSDP": FSDP}
# Each peer is PyTorch's way to shard the same things.
PEER = {
    "DataParallel": "DDP",
    "ZeRO-1": "DDP with ZeroRedundancyOptimizer",
    "ZeRO-2": "FSDP2 without resharding",
    "FSDP": "FSDP2",
}
TARGETS = {"DataParallel": 1.2, "FSDP": 1.5}


def stepper(
    name: str,
    group: dist.ProcessGroup | None,
    width: int,
    layers: int,
    length: int = 32,
    device: torch.device | str = "cpu",
) -> Callable[[], float]:
    torch.manual_seed(0)
    model = forward = Decoder(width=width, layers=layers).to(device)
    torch.manual_seed(1 + dist.get_rank())
    inputs, targets = torch.randint(256, (2, 2, length)).to(device)
    if name in OURS:
        optimizer = OURS[name](model, group).optimizer(torch.optim.AdamW)
    elif name.startswith("DDP"):
        forward = DistributedDataParallel(model, process_group=group)
        sharded = partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW, process_group=group)
        optimizer = (torch.optim.AdamW if name == "DDP" else sharded)(model.parameters())
    else:
        mesh = DeviceMesh.from_group(group, inputs.device.type)
        for module in [*model.blocks, model]:
            fully_shard(module, mesh=mesh, reshard_after_forward=None if name == "FSDP2" else False)
        optimizer = torch.optim.AdamW(model.parameters())

    def step() -> float:
        loss = model.loss(forward(inputs), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.barrier()
        return loss.item()

    return step


def race(width: int, layers: int, rounds: int) -> dict[tuple[str, str], list[float]]:
    """Seconds a step. The runners take turns, so that drift in the machine hits them all."""
    groups = {"gloo": stock_group(), "default": None}
    entries = [(name, "gloo") for name in [*OURS, *PEER.values()]] + [(name, "default") for name in TARGETS]
    steps = {(name, on): stepper(name, groups[on], width, layers) for name, on in entries}
    losses = [[step(), step()][1] for step in steps.values()]
    assert max(losses) - min(losses) < 1e-3, "the runners are not doing the same work"
    times = [[seconds(step) for step in steps.values()] for _ in range(rounds)]
    return dict(zip(steps, map(list, zip(*times, strict=True)), strict=True))


def measure() -> list[Row]:
    rows = []
    for ranks in 2, 4:
        by_default: dict[str, list[list[float]]] = {name: [] for name in TARGETS}
        for shape, sizes in SHAPES.items():
            run = parlab.run(race, *sizes, ranks=ranks, device="cpu", quiet=True)
            for (name, on), times in run.results[0].items():
                if name in OURS:
                    peers = run.results[0][PEER[name], "gloo"]
                    ratios = [theirs / ours for theirs, ours in zip(peers, times, strict=True)]
                    if on == "gloo":
                        what = f"{name} step against {PEER[name]}, {ranks} ranks, {shape}"
                        rows.append(Row(what, ratios, at_least=1, note="both on stock gloo"))
                        if name.startswith("ZeRO"):
                            ddp = run.results[0]["DDP", "gloo"]
                            over = median(theirs / ours for theirs, ours in zip(ddp, times, strict=True))
                            rows[-1] = replace(
                                rows[-1], note=f"both on stock gloo; {over:.2f} against plain DDP"
                            )
                    else:
                        by_default[name].append(ratios)
        for name, ratios in by_default.items():
            means = [geometric_mean(pair) for pair in zip(*ratios, strict=False)]
            what = f"{name} step with parlab's defaults against {PEER[name]}, {ranks} ranks"
            note = f"geometric mean of both widths; {run.trace.transport} against stock gloo"
            rows.append(Row(what, means, at_least=TARGETS[name], note=note))
    return rows


if __name__ == "__main__":
    print_table(measure())
