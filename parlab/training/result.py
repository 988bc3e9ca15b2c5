"""What training gives back, put together from the ranks' parts."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from parlab import _torch
from parlab.layout import Layout
from parlab.parallel._support.weights import Piece, assemble
from parlab.timeline import Trace
from parlab.training.job import Job
from parlab.training.routing import RoutedTokens, add_up


@dataclass(frozen=True)
class Memory:
    """One rank's live tensors in one step, in bytes by kind (see `parlab.parallel.memory.KINDS`)."""

    step: int  # which step of the trace was measured
    after_backward: dict[str, int]
    at_peak: dict[str, int]
    process: int  # the operating system's figure for the whole process, after backward
    allocator_peak: int | None = None  # on a GPU, PyTorch's own figure

    @property
    def model_state(self) -> int:
        """What ZeRO's formulas count."""
        return sum(self.after_backward[kind] for kind in ("parameters", "gradients", "optimizer_state"))

    @property
    def peak(self) -> int:
        return sum(self.at_peak.values())


@dataclass
class History:
    """One rank's part of each figure. The ranks' parts add up."""

    losses: list[float] = field(default_factory=list)
    squared_norms: list[float] = field(default_factory=list)
    eval_losses: dict[int, float] = field(default_factory=dict)  # by the number of steps taken


class RankResult(NamedTuple):
    history: History
    pieces: list[Piece]
    memory: Memory
    has_bf16: bool  # in hardware
    routed: dict[str, Tensor]  # this rank's part of each layer's `RoutedTokens`
    failed_save: str
    buffer_digests: dict[str, bytes]


class Verdict(NamedTuple):
    """What the check of the first step found. Both are empty if no check was wanted."""

    summary: str = ""
    difference: str = ""


@dataclass(repr=False)
class Trained:
    """`losses` has one number for each step, and `memory` an entry for each rank. `state_dict` is whole, on the CPU."""

    layout: Layout
    losses: list[float]
    state_dict: dict[str, Tensor]
    trace: Trace
    memory: list[Memory]
    placement: str = ""
    notes: list[str] = field(default_factory=list)
    first_step: int = 0  # above 0 in a resumed run
    trips: dict[str, RoutedTokens] = field(default_factory=dict)  # the released name of `routed`
    grad_norms: list[float] = field(default_factory=list)  # before clipping
    eval_losses: list[float] = field(default_factory=list)
    eval_steps: list[int] = field(default_factory=list)  # how many steps had been taken at each of those
    verdict: Verdict = field(default_factory=Verdict)
    warnings: list[str] = field(default_factory=list)  # those of the notes that must not be missed

    @property
    def routed(self) -> dict[str, RoutedTokens]:
        """By layer, for a model with experts."""
        return self.trips

    def __repr__(self) -> str:
        losses = f"loss {self.losses[0]:.4f} to {self.losses[-1]:.4f}"
        peak = max(memory.peak for memory in self.memory) / 1e6
        checked = f". {self.verdict.summary}" if self.verdict.summary else ""
        return f"<Trained ({self.layout}): {len(self.losses)} steps, {losses}, peak {peak:.1f} MB per rank{checked}>"


def combine(
    job: Job, results: list[RankResult], trace: Trace, placement: str, verdict: Verdict | None = None
) -> Trained:
    verdict = verdict or Verdict()
    state = _state_dict(job.model, assemble(piece for result in results for piece in result.pieces))
    histories = [result.history for result in results]
    warnings = [
        warning for warning in (verdict.difference, job.data_warning, results[0].failed_save) if warning
    ]
    if job.recipe.was_changed_here():
        warnings.append(
            "A learning rate was changed in this process, as by a scheduler in on_step. That does not reach the "
            "ranks, which have optimizers of their own. Use lr_schedule=."
        )
    return Trained(
        layout=job.layout,
        losses=_added(history.losses for history in histories),
        state_dict=state,
        trace=trace,
        memory=[result.memory for result in results],
        placement=placement,
        notes=[*_remarks(job, state, results, trace), *warnings],
        first_step=job.first_step,
        trips=add_up(job.model, [result.routed for result in results]),
        grad_norms=[math.sqrt(total) for total in _added(history.squared_norms for history in histories)],
        eval_losses=_added(history.eval_losses.values() for history in histories),
        eval_steps=list(histories[0].eval_losses),
        verdict=verdict,
        warnings=warnings,
    )


def _added(by_rank: Iterable[Iterable[float]]) -> list[float]:
    return [sum(parts) for parts in zip(*by_rank, strict=True)]


def _remarks(job: Job, state: dict[str, Tensor], results: list[RankResult], trace: Trace) -> Iterator[str]:
    """What is known beforehand to differ from one process, or to be emulated."""
    layout = job.layout
    changed = [
        name
        for name, buffer in job.model.named_buffers()
        if name in state and not buffer.is_meta and not torch.equal(buffer.cpu(), state[name])
    ]
    if layout.microbatches == 1:
        # A buffer that is the same on all ranks, as spectral norm's is, saw no batch.
        changed = [name for name in changed if _differs_between_ranks(name, results)]
    if changed and layout.data * layout.cp * layout.microbatches > 1:
        yield (
            f"Buffers such as {changed[0]} come from the first rank's pieces of each batch, and batch "
            "statistics are taken piece by piece, so this run differs from one process."
        )
    if job.context_plan and job.context_plan.whole_output:
        yield (
            "The loss, or a layer before it, needs several positions at once, so each context-parallel rank ran that "
            "part on all of them. The result is the same, but its activations did not fall with cp."
        )
    if layout.precision and not all(result.has_bf16 for result in results):
        lacking = "most CPUs emulate it" if trace.device == "cpu" else "this GPU has no bf16 units"
        yield f"The bytes and the rounding of bf16 are real. Its speed is not: {lacking}."
    if layout.precision == "fp8":
        yield "Weights were gathered in fp8 and widened to bf16. No arithmetic was done in fp8."
    if any(map(_torch.is_compiled, job.model.modules())):
        yield "torch.compile was not applied: the ranks ran the model eagerly, with the same results."


def _differs_between_ranks(buffer: str, results: list[RankResult]) -> bool:
    digests = {result.buffer_digests[buffer] for result in results if buffer in result.buffer_digests}
    return len(digests) > 1


def _state_dict(model: nn.Module, whole: dict[str, Tensor]) -> dict[str, Tensor]:
    first_name = {id(parameter): name for name, parameter in model.named_parameters()}
    state = model.state_dict(keep_vars=True)
    for key, before in state.items():
        if isinstance(before, Tensor):
            after = whole.get(first_name.get(id(before), key))
            # A frozen weight comes back as it was given, not as bf16 rounded it.
            if after is None or (not before.is_meta and torch.equal(before.to(after.dtype), after)):
                after = before.detach().clone()
            state[key] = after.to(before.dtype)
    return state
