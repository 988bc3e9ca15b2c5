"""`dry_run`, `dry_train` and `dry_script`: choose the ranks to run, and start a process for each."""

from __future__ import annotations

import contextlib
import math
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from parlab._checks import check_whole
from parlab.dry.result import DryRun
from parlab.errors import RankError
from parlab.layout import Layout
from parlab.planner.hardware import Cluster
from parlab.planner.kernels import Costs
from parlab.ranks import preload
from parlab.ranks.session import Session
from parlab.scripts.running import as_main, command_line

if TYPE_CHECKING:
    from torch import nn

SMALL_WORLD = 8  # ranks; all of them are run
SMALL_MODEL = 100_000_000  # parameters; `dry_train` runs one rank of each stage for a larger one
MOST_STAGES = 16  # that `dry_run` finds by itself
_WHOLE = "No step was found, so the whole program counts as one. Mark a step with `with parlab.step():`."
_FIRST = "The program takes one step, which also makes the optimizer's state. Take three for a typical step."


def dry_run(
    fn: Callable[..., Any],
    *args: Any,
    cluster: Cluster,
    ranks: Iterable[int] | None = None,
    steps: int = 3,
    timeout: float | None = None,
) -> DryRun:
    """Model `fn(*args)` on every GPU of `cluster`, by running it on tensors that have shapes and no values.

    `ranks` names those to run, in place of the usual choice. The function is stopped after `steps` training
    steps, and the last one is reported.
    """
    if not callable(fn):
        raise ValueError(
            f"Give the function itself, as in parlab.dry_run(work, cluster=...), not {fn!r:.60}."
        )
    return _program(fn, args, True, cluster, ranks, steps, timeout)


def dry_script(
    script: str | os.PathLike[str],
    args: Sequence[str] = (),
    *,
    cluster: Cluster,
    ranks: Iterable[int] | None = None,
    steps: int = 3,
    timeout: float | None = None,
    module: bool = False,
) -> DryRun:
    """`dry_run` for a script that was written for torchrun."""
    return _program(
        as_main, (command_line(script, args, module), module), False, cluster, ranks, steps, timeout
    )


def dry_train(
    model: nn.Module,
    batch: Any,
    layout: Layout,
    cluster: Cluster,
    loss: Callable[[Any, Any], Any] | None = None,
    optimizer: Callable[..., Any] | None = None,
    clip_norm: float | None = None,
    tp_plan: dict[str, str] | None = None,
    *,
    ranks: Iterable[int] | None = None,
    timeout: float | None = None,
    **options: Any,
) -> DryRun:
    """Model one step of `parlab.train(model, [batch], layout)` on `cluster`. The model is not changed.

    `batch` is one global batch. It and the model may be on the meta device. The other arguments are `train`'s.
    """
    from parlab.dry import inputs  # which loads torch
    from parlab.training.libraries import preload_libraries_of

    _check_cluster(cluster)
    if not isinstance(layout, Layout):
        raise ValueError(f"layout is {layout!r}. Give a Layout, such as parlab.Layout(fsdp={cluster.gpus}).")
    if layout.ranks != cluster.gpus:
        raise ValueError(
            f"{layout!r} has {layout.ranks:,} ranks, but the cluster has {cluster.gpus:,} GPUs. Make them equal."
        )
    options = inputs.job_options(
        options, loss=loss, optimizer=optimizer, clip_norm=clip_norm, tp_plan=tp_plan
    )
    model = inputs.on_meta_device(model)
    batch, samples, notes = inputs.example(batch)
    is_small = cluster.gpus <= SMALL_WORLD and sum(p.numel() for p in model.parameters()) <= SMALL_MODEL
    # Under a causal mask, the last rank of a ring of context has the most to compute.
    first = layout.group("cp", 0)[-1] if layout.cp_method == "ring" else 0
    running = _chosen(ranks, cluster) or (
        list(range(cluster.gpus)) if is_small else layout.group("pp", first)
    )
    room = _room(cluster, layout)
    preload_libraries_of(model)
    reports = _launch(
        _train, (model, batch, samples, layout, options), cluster, running, room, False, timeout
    )
    for report in reports:
        if isinstance(report, ValueError):
            raise report
    return DryRun(reports, cluster, room, str(layout), notes)


def _program(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    join: bool,
    cluster: Cluster,
    ranks: Iterable[int] | None,
    steps: int,
    timeout: float | None,
) -> DryRun:
    _check_cluster(cluster)
    check_whole(steps=steps)
    world, room = cluster.gpus, _room(cluster, Layout(dp=cluster.gpus))
    running = _chosen(ranks, cluster) or list(range(world if world <= SMALL_WORLD else 1))
    call = (steps, join, fn, args)
    reports = _launch(_run, call, cluster, running, room, ranks is None, timeout)
    if isinstance(peer := reports[0], int):  # rank 0 has a neighbour, as in a pipeline
        stride = math.gcd(peer, world)
        running = list(range(0, world, stride)) if world // stride <= MOST_STAGES else running
        reports = _launch(_run, call, cluster, running, room, False, timeout)
    notes = {0: [_WHOLE], 1: [_FIRST]}.get(reports[0].steps, [])
    calls = (call for report in reports for call in report.calls.values())
    if any(call.direction and call.peer not in running for call in calls):
        notes.append(
            "A message from a rank that was not run is taken to be ready at once. Choose ranks with ranks=."
        )
    return DryRun(reports, cluster, room, notes=notes)


def _check_cluster(cluster: Cluster) -> None:
    if not isinstance(cluster, Cluster):
        raise ValueError(f"cluster is {cluster!r:.60}. Give one such as parlab.planner.Cluster('H100', 64).")


def _chosen(ranks: Iterable[int] | None, cluster: Cluster) -> list[int]:
    if ranks is None:
        return []
    if not isinstance(ranks, Iterable) or not (chosen := list(ranks)):
        raise ValueError(
            f"ranks={ranks!r} must list the ranks to run, as in [0, 8]. The cluster gives their number."
        )
    for rank in chosen:
        check_whole(rank=rank, least=0, most=cluster.gpus - 1)
    return sorted(set(map(int, chosen)))


def _room(cluster: Cluster, layout: Layout) -> float:
    return cluster.gpu.memory - Costs(cluster).runtime(layout)


def _launch(
    work: Callable[..., Any],
    args: tuple[Any, ...],
    cluster: Cluster,
    running: list[int],
    room: float,
    asks_for_peers: bool,
    timeout: float | None,
) -> list[Any]:
    preload("parlab.dry.training")
    with (
        tempfile.TemporaryDirectory(prefix="parlab-dry-") as folder,
        contextlib.closing(Session(len(running), "cpu", "gloo", quiet=True)) as session,
    ):
        order = (cluster, running, room, Path(folder), asks_for_peers)
        try:
            return session.call(work, (order, *args), timeout, lasting=False, join=False).results
        except RankError as error:
            # The processes count from 0. Their trace has no meaning.
            words = re.sub(r"^rank (\d+)", lambda found: f"rank {running[int(found[1])]}", str(error))
            words = re.sub(r"\nAfter it, .* failed too\.", "", words)
            rank = None if error.rank is None else running[error.rank]
            raise RankError(f"In the dry run, {words}", rank, error.cause) from None


def _run(order: tuple, *args: Any) -> Any:
    from parlab.dry import rank  # this loads torch, which the caller need not

    return rank.run_program(rank.Order(*order), *args)


def _train(order: tuple, *args: Any) -> Any:
    from parlab.dry import rank, training

    return training.run_training(rank.Order(*order), *args)
