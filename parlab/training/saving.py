"""A run's checkpoints: where it resumes from, whether it can save, and saving without risking the result."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim import Optimizer

from parlab._shortages import absolute
from parlab.parallel._support.data.runner import Runner
from parlab.training.batches import Batch, fingerprint

if TYPE_CHECKING:
    from parlab.training.job import Job

Folder = str | os.PathLike[str]


def _checkpoint() -> Any:
    return import_module("parlab.parallel.checkpoint")  # slow to import, and most runs save nothing


def resolved(folder: Folder | None) -> Path | None:
    return None if folder is None else absolute(Path(folder).expanduser()).resolve()


def step_to_resume(folder: Path | None, model: nn.Module) -> int:
    return 0 if folder is None else _checkpoint().saved_step(folder, model)


def data_warning(folder: Path | None, step: int, last_skipped: Batch | None) -> str:
    """A loader that shuffles anew would repeat some samples and skip others, with no other sign."""
    if folder is None or last_skipped is None:
        return ""
    saved = _checkpoint().read_extra(folder).get("batch")
    if saved in (None, fingerprint(last_skipped)):
        return ""
    return (
        f"Batch {step - 1} is not the batch that the saved run had there, so this run differs from an unbroken "
        "one. To get the same order again, seed the loader, as in DataLoader(generator=torch.manual_seed(0))."
    )


@contextmanager
def reserved(save_to: Path | None, resume_from: Path | None) -> Iterator[None]:
    """Refuse a folder that this run could not save to, and keep other runs out of it."""
    if save_to is None:
        yield
        return
    with _checkpoint().reserve(save_to):
        if (save_to / "checkpoint.json").exists() and save_to != resume_from:
            raise ValueError(
                f"{save_to} holds another run's checkpoint, which saving would replace. "
                "Go on from it with resume_from=, or save to another folder."
            )
        yield


class Saver:
    """On a rank. Making it loads the checkpoint that the job resumes from."""

    def __init__(self, job: Job, runner: Runner, optimizer: Optimizer) -> None:
        self._folder, self._runner, self._optimizer = job.save_to, runner, optimizer
        self._saved_step: int | None = None
        self.failure = ""
        if job.resume_from is not None:
            # A stock optimizer's settings never change by themselves, so those given now are the user's wish.
            _checkpoint().load(job.resume_from, runner, optimizer, settings=not job.recipe.is_stock)

    def save(self, step: int, batch: Batch) -> None:
        if self._folder is None or step == self._saved_step:
            return
        try:
            _checkpoint().save(
                self._folder, self._runner, self._optimizer, step, {"batch": fingerprint(batch)}
            )
        except (OSError, ValueError) as error:  # every rank gets it, so all go on together
            self.failure = f"The checkpoint of step {step} could not be saved to {self._folder}: {error}"
        else:
            self._saved_step = step
