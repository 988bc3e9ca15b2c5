"""A whole AdamW step under each data strategy, beside PyTorch's DDP and FSDP2 on stock gloo."""

from collections.abc import Callable
from functools import partial
from itertools import product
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
ALONE = "no communication"  # each rank trains by itself, which no data-parallel runner can beat

Entry = tuple[str, str]  # a runner and its transport
Times = dict[Entry, list[float]]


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
    elif name == ALONE:
        optimizer = torch.optim.AdamW(model.parameters())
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


def race(width: int, layers: int, rounds: int) -> Times:
    """Seconds a step. The runners take turns, so that drift in the machine hits them all."""
    groups = {"gloo": stock_group(), "default": None}
    entries = [(name, "gloo") for name in [*OURS, *PEER.values()]] + [(name, "default") for name in TARGETS]
    steps = {(name, on): stepper(name, groups[on], width, layers) for name, on in entries}
    losses = [[step(), step()][1] for step in steps.values()]
    assert max(losses) - min(losses) < 1e-3, "the runners are not doing the same work"
    steps[ALONE, "none"] = stepper(ALONE, None, width, layers)
    steps[ALONE, "none"]()
    times = [[seconds(step) for step in steps.values()] for _ in range(rounds)]
    return dict(zip(steps, map(list, zip(*times, strict=True)), strict=True))


def speedups(times: Times, ours: Entry, peer: str) -> list[float]:
    return [theirs / own for theirs, own in zip(times[peer, "gloo"], times[ours], strict=True)]


def mean_speedups(shapes: list[Times], ours: Entry, peer: str) -> list[float]:
    ratios = [speedups(times, ours, peer) for times in shapes]
    return [geometric_mean(one_round) for one_round in zip(*ratios, strict=False)]


def measure() -> list[Row]:
    rows = []
    for ranks in 2, 4:
        runs = {
            shape: parlab.run(race, *sizes, ranks=ranks, device="cpu", quiet=True)
            for shape, sizes in SHAPES.items()
        }
        for (shape, run), name in product(runs.items(), OURS):
            times, note = run.results[0], "both on stock gloo"
            if name.startswith("ZeRO"):
                note += f"; {median(speedups(times, (name, 'gloo'), 'DDP')):.2f} against plain DDP"
            what = f"{name} step against {PEER[name]}, {ranks} ranks, {shape}"
            rows.append(Row(what, speedups(times, (name, "gloo"), PEER[name]), at_least=1, note=note))
        both = [run.results[0] for run in runs.values()]
        for name, target in TARGETS.items():
            what = f"{name} step with parlab's defaults against {PEER[name]}, {ranks} ranks"
            note = f"geometric mean of both widths; {run.trace.transport} against stock gloo"
            rows.append(
                Row(what, mean_speedups(both, (name, "default"), PEER[name]), at_least=target, note=note)
            )
        what = f"A step with {ALONE} against DDP, {ranks} ranks"
        rows.append(
            Row(what, mean_speedups(both, (ALONE, "none"), "DDP"), note="geometric mean of both widths")
        )
    return rows


if __name__ == "__main__":
    print_table(measure())
