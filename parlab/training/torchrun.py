"""Training on ranks that are there already: torchrun's, on any number of machines, or those of `parlab run`.

Every rank has run the same script up to `parlab.train`, and every rank gets the same result back.
"""

from __future__ import annotations

import copy
import re
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from parlab._checks import check_positive
from parlab.parallel._support.weights import copy_of
from parlab.ranks.torchrun import World
from parlab.training.batches import Batch
from parlab.training.job import Job
from parlab.training.result import Trained, combine
from parlab.training.stream import BatchStream
from parlab.training.trainer import OnStep, Trainer
from parlab.training.verify import judge

TRACED_STEPS = 20  # timing holds the host at every call, so a long run is timed only at its start

Prepare = Callable[[], tuple[Job, BatchStream]]


def join(
    prepare: Prepare, device: str, transport: str, on_step: OnStep | None, timeout: float | None = None
) -> tuple[Trained, BatchStream]:
    """Train as one of the ranks. Rank 0's weights and batches are used, and only it calls `on_step`."""
    check_positive(timeout=timeout, optional=True)
    world = World(device, transport)
    with world.watching(timeout) as step_ended:
        return _train(prepare, world, on_step, step_ended)


def _train(
    prepare: Prepare, world: World, on_step: OnStep | None, step_ended: Callable[[], None]
) -> tuple[Trained, BatchStream]:
    job, stream = _agree(prepare, world)
    if job.save_to is not None:
        _check_is_shared(job.save_to, world)
    own = _as_on_rank_0(job, world)
    reporting = world.gather(on_step is not None)[0]
    gpus = [world.device] if world.device.type == "cuda" else []

    def report(news: tuple[int, float]) -> None:
        step, part = news
        step_ended()
        if step + 1 - job.first_step == TRACED_STEPS:
            stop_recording()
        if reporting:
            loss = torch.tensor(part, dtype=torch.float64, device="cpu")
            dist.all_reduce(loss, group=world.cpu_group)
            if on_step and dist.get_rank() == 0:
                on_step(step, loss.item())

    with world.recording() as stop_recording:
        # Training seeds the generators by rank. The script's own random numbers must go on as if it had not.
        with torch.random.fork_rng(gpus):
            trainer = Trainer(own, report)
            trainer.train(own.batches)
        # Every rank checks, so that none waits, and in case the model itself makes calls.
        verdicts = world.gather(judge(job, world.gather(trainer.hand_over_first_step()), on_gpu=bool(gpus)))
        must_stop = verdicts[0].difference and job.verify is True
        for chunk in () if must_stop else _chunks_of_rank_0(stream, world):
            with torch.random.fork_rng(gpus):
                trainer.train(chunk)
        with torch.random.fork_rng(gpus):
            result = trainer.finish()
    results = world.gather(result)
    trace, placement = world.finish(truncated=len(result.history.losses) > TRACED_STEPS)
    done = combine(job, results, trace, placement, verdicts[0])
    done.notes.extend(world.notes)
    return done, stream


def _agree(prepare: Prepare, world: World) -> tuple[Job, BatchStream]:
    """This rank's job. If any rank refuses its own, all do, so that none is left waiting."""
    try:
        job, stream = prepare()
        if job.layout.ranks != (ranks := dist.get_world_size()):
            raise ValueError(
                f"{job.layout!r} needs {job.layout.ranks} ranks, but {ranks} were launched. "
                "Make dp × fsdp × cp × tp × pp equal to --nnodes × --nproc-per-node."
            )
        tensors = [*job.model.parameters(), *job.model.buffers()]
        saves = job.save_to is None, job.save_every
        mine: Any = {
            "layout": re.sub(r" at 0x\w+", "", str(job.layout)),  # a function's address is its process's own
            "model": [
                (tensor.shape, tensor.dtype, tensor.requires_grad, tensor.is_meta) for tensor in tensors
            ],
            "checkpoint to resume from": job.first_step,
            "setting": (job.clip_norm, job.tp_plan, saves, job.evaluate_every, job.verify, list(job.hooks)),
        }
    except ValueError as error:
        mine = str(error)
    everyone = world.gather(mine)
    for rank, theirs in enumerate(everyone):
        if isinstance(theirs, str):
            raise ValueError(
                theirs if everyone.count(theirs) == len(everyone) else f"On rank {rank}: {theirs}"
            )
        if differs := [name for name, value in theirs.items() if value != everyone[0][name]]:
            raise ValueError(f"Ranks 0 and {rank} have a different {differs[0]}. Give every rank the same.")
    return job, stream


def _check_is_shared(folder: Path, world: World) -> None:
    marker = folder / _from_rank_0(f".seen-{uuid.uuid4().hex}", world)
    if dist.get_rank() == 0:
        marker.touch()
    dist.barrier(world.cpu_group)
    seen = world.gather(marker.exists())
    if dist.get_rank() == 0:
        marker.unlink()
    if not all(seen):
        raise ValueError(
            f"Rank {seen.index(False)} cannot see what rank 0 writes to its save_to folder. "
            "Save to a folder that all nodes share."
        )


def _as_on_rank_0(job: Job, world: World) -> Job:
    """A script with no seed builds another model, and shuffles its data another way, on each rank."""
    shared = job.batches, job.evaluate, job.seed, job.checks_first_step
    job.batches, job.evaluate, job.seed, job.checks_first_step = _from_rank_0(shared, world)
    job = copy.copy(job)
    job.model = copy_of(job.model)
    for tensor in [*job.model.parameters(), *job.model.buffers()]:
        if not tensor.is_meta:
            tensor.data = tensor.data.contiguous()
            dist.broadcast(tensor.data.view(-1).view(torch.uint8), 0, world.cpu_group)
    return job


def _chunks_of_rank_0(stream: BatchStream, world: World) -> Iterator[list[Batch]]:
    mine = iter(stream if dist.get_rank() == 0 else ())
    while chunk := _from_rank_0(next(mine, None), world):
        yield chunk
    if (reason := _from_rank_0(stream.error and repr(stream.error), world)) and not stream.error:
        stream.error = ValueError(f"Rank 0 could not read its next batch: {reason}")


def _from_rank_0(value: Any, world: World) -> Any:
    holder = [value]
    dist.broadcast_object_list(holder, 0, world.cpu_group)
    return holder[0]
