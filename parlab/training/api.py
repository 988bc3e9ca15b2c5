"""`parlab.train`: check a job, run it, and tell the user what they should know of the result."""

from __future__ import annotations

import traceback
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from parlab._checks import check_whole
from parlab._threads import few_threads
from parlab.errors import ParlabError
from parlab.layout import Layout
from parlab.ranks.processes import start_host_early
from parlab.ranks.settings import load_settings
from parlab.ranks.torchrun import launched_rank
from parlab.training import saving, torchrun
from parlab.training.batches import EMPTY, collect
from parlab.training.gradient_hooks import copy_with_hooks
from parlab.training.job import Job, check_first_values, check_model
from parlab.training.launched import launch
from parlab.training.result import Trained
from parlab.training.saving import Folder
from parlab.training.stream import BatchStream


def train(
    model: nn.Module,
    batches: Iterable[Any],
    layout: Layout,
    loss: Callable[[Any, Any], Tensor] | None = None,
    optimizer: Callable[..., Optimizer] | None = None,
    clip_norm: float | None = None,
    tp_plan: dict[str, str] | None = None,
    device: str = "auto",
    transport: str = "auto",
    *,
    steps: int | None = None,
    seed: int = 0,
    memory_cap: float | None = None,
    save_to: Folder | None = None,
    save_every: int | None = None,
    resume_from: Folder | None = None,
    on_step: Callable[[int, float], None] | None = None,
    timeout: float | None = None,
    quiet: bool = False,
    lr_schedule: Callable[[int], float] | None = None,
    evaluate: Iterable[Any] | None = None,
    evaluate_every: int | None = None,
    verify: bool | str = "auto",
) -> Trained:
    """Train a copy of `model` on real ranks, one step for each global batch in `batches`.

    A batch is `(inputs, targets)`, and `loss(model(inputs), targets)` is a mean; a built-in model has its own.
    Or it is a dict with "labels", and the loss is `model(**batch).loss`. `optimizer` maps parameters to a torch
    optimizer, AdamW unless given. `lr_schedule(step)` multiplies its learning rate. `steps` takes only the first
    batches. `seed` drives dropout, and the first values of a model on the meta device. `memory_cap` is the bytes
    of live tensors that a rank may hold. `on_step(step, loss)` is called here as each step ends, counting from 0.

    The batches of `evaluate` are scored at the end and every `evaluate_every` steps. A checkpoint is written to
    `save_to` at the end and every `save_every` steps; `resume_from` loads one and skips the batches it has seen.

    The first step is also taken in this process, and a difference gets a warning. `verify=True` makes it an
    error, and checks a model of any size. `verify=False` checks nothing.

    Under torchrun it starts no ranks, but joins those that are running. Each of them gets the result.
    """
    if not isinstance(layout, Layout):
        raise ValueError(f"layout is {layout!r}. Give a Layout, such as parlab.Layout(fsdp=4).")
    check_whole(steps=steps, optional=True)
    my_rank = launched_rank()
    save_to, resume_from = saving.resolved(save_to), saving.resolved(resume_from)

    def prepare() -> tuple[Job, BatchStream]:
        check_model(model)
        check_first_values(model)
        first_step = saving.step_to_resume(resume_from, model)
        stream = BatchStream(batches, steps, first_step)
        if not stream.first:
            raise ValueError(_no_batches(first_step, resume_from))
        job = Job(
            _on_cpu(model),
            stream.first,
            layout,
            loss,
            torch.optim.AdamW if optimizer is None else optimizer,
            clip_norm,
            tp_plan,
            seed=seed,
            memory_cap=memory_cap,
            save_to=save_to,
            save_every=save_every,
            resume_from=resume_from,
            first_step=first_step,
            lr_schedule=lr_schedule,
            evaluate=[] if evaluate is None else _held_out(evaluate),
            evaluate_every=evaluate_every,
            verify=verify,
            has_own_weights=my_rank is not None,
            data_warning=saving.data_warning(resume_from, first_step, stream.last_skipped),
            users_model=model,
        )
        if not my_rank:
            until_done.enter_context(saving.reserved(save_to, resume_from))
        return job, stream

    with ExitStack() as until_done:
        if my_rank is None:
            start_host_early()  # it loads torch while the job is checked
            until_done.enter_context(few_threads(load_settings().threads))
            job, stream = prepare()
            done = launch(job, stream, on_step, timeout, device=device, transport=transport, quiet=quiet)
        else:
            done, stream = torchrun.join(prepare, device, transport, on_step, timeout)
    if stream.error:
        raise _with_result(stream.error, done)
    if done.verdict.difference and verify is True:
        raise _with_result(ParlabError(done.verdict.difference), done)
    if not my_rank:
        _tell(done, quiet)
    return done


def _no_batches(first_step: int, resume_from: Folder | None) -> str:
    if not first_step:
        return EMPTY
    return (
        f"{resume_from} is at step {first_step}, and there are no more batches than that. "
        "Give the whole run's batches: those already done are skipped."
    )


def _held_out(batches: Iterable[Any]) -> list[Any]:
    try:
        # A DataLoader draws a seed, which would change later shuffles.
        with torch.random.fork_rng(devices=[]):
            return collect(batches, None)
    except ValueError as error:
        raise ValueError(f"In evaluate=: {error}") from None


def _on_cpu(model: nn.Module) -> nn.Module:
    """Unpickling a GPU's tensors would put a whole copy on that GPU in every rank."""
    on_gpu = any(parameter.is_cuda for parameter in model.parameters())
    return copy_with_hooks(model).cpu() if on_gpu else model


def _with_result(error: Exception, done: Trained) -> Exception:
    vars(error)["trained"] = done
    steps = done.first_step + len(done.losses)
    error.add_note(f"The run stopped after {steps} steps. Its result is in this error's `trained` attribute.")
    return error


def _tell(done: Trained, quiet: bool) -> None:
    caller = traceback.extract_stack(limit=3)[0]
    for note in done.notes:
        if note in done.warnings:  # `warn` would show it only the first time that a cell is run
            warnings.warn_explicit(note, RuntimeWarning, caller.filename, caller.lineno or 0)
        elif not quiet:
            print(note)
