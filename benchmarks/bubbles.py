"""Measured pipeline bubbles beside the formula and the simulator, and two checks of the replay itself."""

import time
from statistics import median

import torch
from torch import nn

import parlab
from benchmarks.harness import Row, print_table
from parlab.experiments.schedules import equal_stages, try_schedule
from parlab.parallel.pipeline import Pipeline
from parlab.schedules import SCHEDULES, Schedule, schedule, simulate

NAP = 0.025


class Nap(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        time.sleep(NAP)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        time.sleep(2 * NAP)
        return gradient


def sleep_through(plan: Schedule) -> None:
    """Stages that only sleep need no core, so the wall clock is right however few cores there are."""
    model = nn.Sequential(*(nn.Identity() for _ in range(plan.stages)))
    for layer in model:
        layer.forward = Nap.apply
    pipeline, inputs = Pipeline(model, plan), [torch.ones(4, requires_grad=True)] * plan.microbatches
    for _ in range(3):
        torch.distributed.barrier()
        with parlab.step():
            pipeline.step(inputs, inputs, lambda out, *_: out.sum())


def measure() -> list[Row]:
    off = [abs(try_schedule("1f1b", 4, 8).measured.bubble - 3 / 11) for _ in range(3)]
    rows = [Row("1F1B's bubble, 4 equal stages × 8 microbatches: distance from 3/11", off, "", at_most=0.05)]

    trials = [try_schedule(name, 4, 8, steps=21) for name in SCHEDULES]
    gaps = {trial.schedule.name: abs(trial.measured.bubble - trial.predicted.bubble) for trial in trials}
    worst = max(gaps, key=gaps.__getitem__)
    name = "Own-device bubble, 4 ranks: distance from the simulator at the measured mean costs"
    rows.append(
        Row(name, [gaps[worst]], "", at_most=0.03, note=f"the worst of {len(gaps)} schedules: {worst}")
    )

    gaps = {}
    for name in "gpipe", "1f1b", "zb-v":
        model, batch = equal_stages(plan := schedule(name, 2, 4), rows=1024)
        trace = try_schedule(plan, model=model, batch=batch).trace
        steps = [
            [trace.timeline(clock, step).bubble for clock in ("own-device", "wall")] for step in range(1, 6)
        ]
        gaps[name] = median(abs(replayed - real) for replayed, real in steps)
    name = "Own-device bubble, 2 ranks with a core each: distance from the wall clock's"
    rows.append(Row(name, [max(gaps.values())], "", at_most=0.02, note=f"the worst of {', '.join(gaps)}"))

    from_wall, from_simulator = [], []
    for name in "gpipe", "1f1b", "interleaved":
        trace = parlab.run(
            sleep_through, plan := schedule(name, 4, 4), ranks=4, device="cpu", quiet=True
        ).trace
        replayed = trace.timeline("own-device", durations="wall").bubble
        from_wall.append(abs(replayed - trace.timeline("wall").bubble))
        from_simulator.append(abs(replayed - simulate(plan).bubble))
    name, note = "Replayed bubble, 4 stages that only sleep: distance from", "the worst of 3 schedules"
    rows.append(Row(f"{name} the wall clock's", [max(from_wall)], "", at_most=0.03, note=note))
    rows.append(Row(f"{name} the simulator's", [max(from_simulator)], "", at_most=0.03, note=note))
    return rows


if __name__ == "__main__":
    print_table(measure())
