"""What each rank does, whoever started it: the training loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from statistics import fmean
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from parlab import _torch
from parlab.comm.recording import annotate
from parlab.gpu import cuda
from parlab.parallel._support.block_names import show_blocks
from parlab.parallel._support.calls import call
from parlab.parallel._support.weights import buffer_pieces
from parlab.parallel.clip import squared_norm
from parlab.parallel.mesh import Mesh
from parlab.ranks.packing import digest
from parlab.training import gradient_hooks, losses, optimizers
from parlab.training.batches import Batch, Microbatch, microbatches_of, moved
from parlab.training.context import my_positions, with_shifted_labels
from parlab.training.first_step import FirstStepPart, FirstStepRecorder
from parlab.training.job import Job
from parlab.training.result import History, Memory, RankResult
from parlab.training.routing import RoutingCounter, average_balance
from parlab.training.saving import Saver
from parlab.training.strategies import parallelize

OnStep = Callable[[int, float], None]  # the user's, which gets the step and the whole loss
Report = Callable[[tuple[int, float]], None]  # gets (step, this rank's part of the loss)


def train_rank(job: Job, report: Report | None = None) -> RankResult:
    """Train `job.model` in place on `job.batches`, in a ready process group."""
    trainer = Trainer(job, report)
    trainer.train(job.batches)
    return trainer.finish()


@contextmanager
def plain_pytorch() -> Iterator[None]:
    # The strategies are hooks and tensors that come and go, which torch.compile cannot follow.
    with _torch.optimizers_without_cuda(), torch.compiler.set_stance("force_eager"):
        yield


def _seed(seed: int, device: torch.device) -> None:
    if device.type == "cpu":
        torch.default_generator.manual_seed(seed)
    else:
        torch.manual_seed(seed)  # slower, as it saves a traceback for each kind of device that is not in use


class Trainer:
    """One rank's part of a job. Call `train` for each chunk of batches, and then `finish`.

    A dry run's subclass replaces `measured_step`, `share_out`, `exact_means` and `update`.
    """

    @plain_pytorch()
    def __init__(self, job: Job, report: Report | None = None) -> None:
        self.job, self.report = job, report
        self.mesh, self.device = Mesh(job.layout), annotate.device()
        self.step = job.first_step
        self.history = History()
        self.memory: Memory | None = None
        # The meter slows a step, so it watches just one: the first that begins with the optimizer's state.
        self.measured_step = job.first_step + min(1, len(job.batches) - 1)

        gradient_hooks.remove_hooks(job.model)
        average_balance(job.model, job.layout.microbatches)  # the runners average over the data ranks
        # Tensor-parallel ranks all route the same tokens.
        self.routing = RoutingCounter(job.model, counts_here=self.mesh.index("tp") == 0)
        make_optimizer = job.recipe.prepare(list(job.model.parameters()))
        self.model, self.pipeline, self.runner, self.context = parallelize(job, self.mesh)
        if not self.pipeline:  # a pipeline's bars are told apart by stage
            show_blocks(self.model)
        self.loss: Any = job.model.loss if job.loss is None else job.loss
        if isinstance(job.loss, nn.Module):
            job.loss.to(self.device)
        self.optimizer = self.runner.optimizer(self._make_optimizer, make_optimizer)
        self.saver = Saver(job, self.runner, self.optimizer)
        self.first_step = FirstStepRecorder(self.runner, job) if job.checks_first_step else None
        self._counted = self.runner.weights.counted_here(None)

    def _make_optimizer(self, shards: list[nn.Parameter], make: optimizers.MakeOptimizer) -> Optimizer:
        optimizer = make(shards)
        self._base_rates = optimizers.rates_of(optimizer)
        if not self.job.recipe.is_stock:
            optimizers.take_empty_steps(optimizer, self.job.first_step)
        return optimizer

    @plain_pytorch()
    def train(self, batches: list[Batch]) -> None:
        job, self._last_batch = self.job, batches[-1]
        for batch in batches:
            loss = self._take_step(batch)
            self.history.losses.append(loss)
            if self.first_step and self.step == job.first_step:
                self.first_step.after_update(loss)
            self.step += 1
            if job.save_every and self.step % job.save_every == 0:
                self.saver.save(self.step, batch)
            if job.evaluate_every and self.step % job.evaluate_every == 0:
                self._evaluate()
            if self.report:
                self.report((self.step - 1, loss))

    def hand_over_first_step(self) -> FirstStepPart | None:
        """After the first chunk. The trainer keeps no copy."""
        if self.first_step is None or self.memory is None:
            return None
        part, self.first_step = self.first_step.part, None
        return part._replace(peak_bytes=self.memory.peak)

    @plain_pytorch()
    def finish(self) -> RankResult:
        self.saver.save(self.step, self._last_batch)
        if self.job.evaluate and self.step not in self.history.eval_losses:
            self._evaluate()
        assert self.memory is not None
        return RankResult(
            history=self.history,
            pieces=self.runner.weights.distinct_pieces(),
            memory=self.memory,
            has_bf16=cuda.has_bf16(self.device),
            routed=self.routing.by_layer(),
            failed_save=self.saver.failure,
            buffer_digests={info.name: digest(buffer) for info, buffer in buffer_pieces(self.model)},
        )

    def _take_step(self, batch: Batch) -> float:
        """Returns this rank's part of the batch's loss."""
        job = self.job
        # Dropout must differ between data and context ranks, and agree between tensor ranks. Seeding each step
        # afresh also lets a resumed run repeat an unbroken one.
        place = self.mesh.for_weights.index("data"), self.mesh.index("pp")
        _seed(hash((job.seed, self.step, *place)), self.device)
        if job.lr_schedule:
            optimizers.set_rates(self.optimizer, self._base_rates, job.lr_schedule(self.step))
        batch, pieces = self.share_out(batch)
        self.routing.begin_step()
        measured = self.step == self.measured_step
        metered = measured or job.memory_cap is not None
        metering = self.runner.meter(self.optimizer, job.memory_cap, job.layout) if metered else nullcontext()
        with annotate.step(), metering as meter:
            if meter:
                cuda.reset_allocator_peak()
            loss = self._compute_gradients(batch, pieces)
            if meter:
                state, process = meter.read(), psutil.Process().memory_info().rss
                meter.unclaimed = "scratch"
            squares = self.update()
            if meter and measured:
                state["optimizer_state"] = meter.read()["optimizer_state"]  # a first update makes it
                step = self.step - job.first_step
                self.memory = Memory(step, state, meter.at_peak, process, cuda.allocator_peak())
        self.history.squared_norms.append(squares)
        return self._my_part(loss)

    def share_out(self, batch: Batch) -> tuple[Batch, list[Microbatch]]:
        """The batch as its loss is taken, and this rank's pieces of it."""
        context = self.context
        if context:
            context.begin(context.plan.length_of(batch[0]))
            batch = with_shifted_labels(batch, context.plan)
        pieces = microbatches_of(batch, self.job.layout, self.mesh.index("data"))
        if context and not context.plan.whole_output:
            pieces = [my_positions(piece, context) for piece in pieces]
        return batch, [
            Microbatch(moved(inputs, self.device, self.job.dtype), moved(targets, self.device), share)
            for inputs, targets, share in pieces
        ]

    def _compute_gradients(self, batch: Batch, pieces: list[Microbatch]) -> Tensor:
        if self.pipeline:
            with self.runner.deferred():
                return self._run_pipeline(self.pipeline.step, batch, pieces)
        parts = []
        for number, piece in enumerate(pieces):
            microbatch = number if len(pieces) > 1 else None
            with self.runner.no_sync(number < len(pieces) - 1):
                with annotate.span("forward", "forward", microbatch):
                    loss = self._forward(batch, piece)
                with annotate.span("backward", "backward", microbatch):
                    loss.backward()
            parts.append(loss.detach())
        return torch.stack(parts).sum()

    def update(self) -> float:
        """Returns this rank's part of the gradient's squared norm, before clipping."""
        with annotate.span("optimizer", "optimizer"):
            self.runner.before_update()
            if self.job.hooks:
                gradient_hooks.call_hooks(self.job.hooks, self.runner.parameters())
            if self.first_step and self.step == self.job.first_step:
                self.first_step.before_update()
            squares = squared_norm(self.runner.parameters(), self._counted).item()
            if self.job.clip_norm is not None:
                self.runner.clip(self.job.clip_norm)
            self.optimizer.step()
            self.optimizer.zero_grad()
        return squares

    @torch.no_grad()
    def _evaluate(self) -> None:
        modes = {module: module.training for module in (*self.job.model.modules(), *self.model.modules())}
        for module in modes:
            module.training = False
        parts = []
        with annotate.span("evaluation"), self.runner.deferred() if self.pipeline else nullcontext():
            for batch, pieces in map(self.share_out, self.job.evaluate):
                if self.pipeline:
                    loss = self._run_pipeline(self.pipeline.evaluate, batch, pieces)
                else:
                    loss = torch.stack([self._forward(batch, piece) for piece in pieces]).sum()
                parts.append(self._my_part(loss))
        self.history.eval_losses[self.step] = fmean(parts)
        for module, training in modes.items():
            module.training = training

    # The loss of one piece

    def _forward(self, batch: Batch, piece: Microbatch) -> Tensor:
        with self.exact_means(batch, piece):
            output = call(self.model, piece.inputs)
            with self.runner.computing_loss():
                return self._piece_loss(output, piece)

    def _run_pipeline(self, run: Callable[..., Tensor], batch: Batch, pieces: list[Microbatch]) -> Tensor:
        return run(
            [piece.inputs for piece in pieces],
            [piece.targets for piece in pieces],
            lambda output, _, number: self._piece_loss(output, pieces[number]),
            around=lambda number: self.exact_means(batch, pieces[number]),
        )

    def exact_means(self, batch: Batch, piece: Microbatch) -> AbstractContextManager[Any]:
        return nullcontext() if self.job.has_built_in_loss else losses.exact_means(piece, batch)

    def _piece_loss(self, output: Any, piece: Microbatch) -> Tensor:
        if self.job.dtype and self.loss is not losses.own_loss:
            output = moved(output, self.device, torch.float32)
        # The runners average over data and context ranks, so a rank with an equal share has a weight of 1.
        layout = self.job.layout
        sharing = layout.data if self.context and self.context.plan.whole_output else layout.data * layout.cp
        return losses.weighted_loss(self.loss, output, piece) * sharing

    def _my_part(self, loss: Tensor) -> float:
        """The ranks' parts add up to the batch's loss. Tensor-parallel ranks all compute the same one."""
        layout = self.job.layout
        return loss.item() / (layout.data * layout.cp * layout.tp)
