"""A warm launch beside torchrun, and what an idle rank costs."""

import inspect
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

import parlab
from benchmarks.harness import Row, print_table, seconds


def one_step() -> None:
    import torch
    import torch.distributed as dist

    if not dist.is_initialized():
        dist.init_process_group("gloo")
    model = torch.nn.Linear(64, 64)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(8, 64)).sum().backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
    optimizer.step()


def measure() -> list[Row]:
    def ours() -> None:
        parlab.run(one_step, ranks=4, device="cpu", quiet=True)

    ours()
    ratios, times = [], []
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "step.py")).write_text(f"{inspect.getsource(one_step)}\none_step()")
        torchrun = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=4",
            "--master-addr=127.0.0.1",
        ]
        for _ in range(3):
            peer = seconds(
                lambda: subprocess.run([*torchrun, script], check=True, capture_output=True, timeout=120)
            )
            times += (warm := [seconds(ours) for _ in range(5)])
            ratios += [peer / time for time in warm]
    with parlab.Ranks(4, device="cpu", quiet=True) as ranks:
        ranks.run(one_step)
        memory = [psutil.Process(pid).memory_full_info() for pid in ranks.run(os.getpid).results]
    return [
        Row("Warm launch of 4 ranks through one AdamW step, against torchrun", ratios, at_least=50),
        Row("The same launch", times, "s"),
        Row(
            "An idle rank's proportional memory",
            [getattr(m, "pss", m.uss) / 1e6 for m in memory],
            "MB",
            at_most=80,
        ),
    ]


if __name__ == "__main__":
    print_table(measure())
