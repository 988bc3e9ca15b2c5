"""Our pipeline step beside torch.distributed.pipelining's, and the price of splitting the backward pass."""

import copy
import time
from functools import partial
from itertools import product
from statistics import geometric_mean, median

import torch
import torch.distributed as dist
from torch.distributed import pipelining

import parlab
from benchmarks.harness import Row, print_table, seconds, stock_group
from parlab.models.decoder import Decoder
from parlab.parallel.pipeline import Pipeline
from parlab.parallel.pipeline.split_backward import SplitBackward, accumulate
from parlab.parallel.pipeline.stages import cut_stages
from parlab.schedules import schedule

MICROBATCHES, ROUNDS, WIDTHS = 8, 9, (64, 384)
PEERS = {
    "gpipe": pipelining.ScheduleGPipe,
    "1f1b": pipelining.Schedule1F1B,
    "interleaved": pipelining.ScheduleInterleaved1F1B,
    "zb-v": pipelining.ScheduleZBVZeroBubble,
}


def race(name: str, width: int) -> list[list[float]]:
    """PyTorch's time on stock gloo over ours: on stock gloo too, and on this run's transport. A pair a round."""
    torch.manual_seed(0)
    plan, rank = schedule(name, dist.get_world_size(), MICROBATCHES), dist.get_rank()
    twin, gloo = Decoder(width=width, layers=max(4, plan.stages)), stock_group()
    inputs, targets = torch.randint(256, (2, MICROBATCHES, 32))
    models = [copy.deepcopy(twin) for _ in range(2)]
    pipelines = [Pipeline(model, plan, group) for model, group in zip(models, (gloo, None), strict=True)]
    modules, mine = cut_stages(twin, plan.stages), plan.held[rank]
    stages = [
        pipelining.PipelineStage(modules[s], s, plan.stages, torch.device("cpu"), group=gloo) for s in mine
    ]
    peer = PEERS[name](stages if plan.chunks > 1 else stages[0], MICROBATCHES, twin.loss, scale_grads=False)

    def ours(pipeline: Pipeline) -> None:
        pipeline.step(
            inputs.chunk(MICROBATCHES), targets.chunk(MICROBATCHES), lambda x, y, _: twin.loss(x, y)
        )
        dist.barrier()

    def theirs() -> None:
        last = plan.stages - 1 in mine
        peer.step(*[inputs] * (0 in mine), target=targets if last else None, return_outputs=False)
        dist.barrier()

    steps = [theirs, *(partial(ours, pipeline) for pipeline in pipelines)]
    times = []
    for _ in range(ROUNDS + 1):
        for model in (twin, *models):
            model.zero_grad()
        times.append([seconds(step) for step in steps])
    for model in models:
        for a, b in zip(model.parameters(), twin.parameters(), strict=True):
            torch.testing.assert_close(a.grad, b.grad, rtol=1e-3, atol=1e-3)
    return [[peers / on_gloo, peers / by_default] for peers, on_gloo, by_default in times[1:]]


def split_over_whole() -> list[float]:
    torch.manual_seed(0)
    whole, tokens = Decoder(width=128, layers=2), torch.randint(256, (4, 32))
    split = SplitBackward(halves := copy.deepcopy(whole))

    def backward(model: Decoder) -> float:
        loss = model.loss(model(tokens), tokens)
        started = time.thread_time()
        loss.backward()
        accumulate(split.take())
        return time.thread_time() - started

    return [backward(halves) / backward(whole) for _ in range(31)][1:]


def measure() -> list[Row]:
    ratios = parlab.run(split_over_whole, ranks=1, device="cpu", quiet=True).results[0]
    rows = [Row("Split backward, I + W, over the whole backward", ratios, at_most=1.2)]
    for name, ranks in product(PEERS, (2, 4)):
        widths = [
            parlab.run(race, name, width, ranks=ranks, device="cpu", quiet=True).results[0]
            for width in WIDTHS
        ]
        for side, (target, note) in enumerate([(1, "both on stock gloo"), (1.1, "parlab's defaults")]):
            ratios = [[pair[side] for pair in rounds] for rounds in widths]
            each = " and ".join(
                f"{median(one):.2f} at width {w}" for one, w in zip(ratios, WIDTHS, strict=True)
            )
            means = [geometric_mean(pair) for pair in zip(*ratios, strict=True)]
            rows.append(
                Row(
                    f"{name} step against PyTorch's, {ranks} ranks",
                    means,
                    at_least=target,
                    note=f"{note}: {each}",
                )
            )
    return rows


if __name__ == "__main__":
    print_table(measure())
