"""What a rank keeps of its first step, for `verify` to hold to one process."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from torch import Tensor

from parlab import _torch
from parlab.comm.recording import recorder
from parlab.parallel._support.data.runner import Runner
from parlab.parallel._support.shard import shard_info
from parlab.parallel._support.weights import Piece, assemble, first_holders, portable
from parlab.training.job import Job


class FirstStepPart(NamedTuple):
    loss: float
    before: list[Piece]
    gradients: list[Piece]
    after: list[Piece]
    peak_bytes: int = 0


class FirstStep(NamedTuple):
    """By name. The gradients are those before clipping. `before` is empty if the caller has those weights."""

    loss: float
    before: dict[str, Tensor]
    gradients: dict[str, Tensor]
    after: dict[str, Tensor]
    peak_bytes: int  # of all ranks together

    @classmethod
    def of(cls, parts: Sequence[FirstStepPart]) -> FirstStep:
        return cls(
            loss=sum(part.loss for part in parts),
            before=assemble(piece for part in parts for piece in part.before),
            gradients=assemble(piece for part in parts for piece in part.gradients),
            after=assemble(piece for part in parts for piece in part.after),
            peak_bytes=sum(part.peak_bytes for part in parts),
        )


class FirstStepRecorder:
    def __init__(self, runner: Runner, job: Job) -> None:
        self._runner = runner
        self._is_first = first_holders(info for info, _ in runner.pieces())
        self._frozen = {shard_info(shard).name for shard in runner.parameters() if not shard.requires_grad}
        self._before = [] if job.caller_has_first_weights else self._copies(self._pieces())

    def before_update(self) -> None:
        shards = zip(self._runner.parameters(), self._is_first, strict=False)  # the buffers come last
        self._gradients = self._copies(
            (shard_info(shard), shard.grad.to_dense())
            for shard, is_first in shards
            if is_first and shard.grad is not None
        )

    def after_update(self, loss: float) -> None:
        after = self._copies(piece for piece in self._pieces() if piece[0].name not in self._frozen)
        self.part = FirstStepPart(loss, self._before, self._gradients, after)

    def _pieces(self) -> list[Piece]:
        pieces = zip(self._runner.pieces(), self._is_first, strict=False)
        return [piece for piece, is_first in pieces if is_first]

    def _copies(self, pieces: Iterable[Piece]) -> list[Piece]:
        """They are no part of training, so neither the timeline nor the memory meter counts them."""
        off_the_clock = recorder.current.paused() if recorder.current else nullcontext()
        with off_the_clock, _torch.outside_dispatch_modes():
            return portable(pieces)
