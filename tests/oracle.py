"""The oracle: every layout must equal one process, in float64, under plain SGD.

    assert_equal_to_one_process([Case(decoder(), tokens(), Layout(fsdp=3)), ...])

Cases with the same number of ranks share one launch. On the CPU they run as strictly as a GPU would treat
them: on the `ordered` transport, and with `meta` as the default device. PARLAB_TRANSPORT=gloo runs them on
another transport, and tests/training/test_mixes.py takes every runner through each. PARLAB_ORACLE_DEVICE=cuda
runs them on GPUs.
"""

import os
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import nn

import parlab
from parlab.comm.transports.choice import ENGINE_IS_TESTED
from parlab.layout import Layout
from parlab.models.decoder import Decoder
from parlab.models.moe import MoEDecoder, mixtures_in
from parlab.parallel._support.weights import copy_of
from parlab.training.batches import collect
from parlab.training.job import Job
from parlab.training.reference import train_alone
from parlab.training.result import combine
from parlab.training.trainer import train_rank

TRANSPORTS = ["gloo", "preemptive", "ordered"] if ENGINE_IS_TESTED else ["gloo"]
# Adam would hide a wrong gradient scale. Weight decay shows a gradient of zero where there should be none.
sgd = partial(torch.optim.SGD, lr=0.1, momentum=0.5, weight_decay=0.01)


@dataclass
class Case:
    model: nn.Module
    batches: list
    layout: Layout
    loss: Any = None
    optimizer: Any = sgd
    clip_norm: float | None = None
    tp_plan: dict | None = None

    def job(self):
        model, batches = copy_of(self.model), collect(self.batches, None)
        return Job(model, batches, self.layout, self.loss, self.optimizer, self.clip_norm, self.tp_plan)

    def alone(self):
        pieces = self.layout if mixtures_in(self.model) else None
        return train_alone(self.model, self.batches, self.loss, self.optimizer, self.clip_norm, pieces)

    def __str__(self):
        return f"{type(self.model).__name__} under {self.layout!r}, clip_norm={self.clip_norm}"


@contextmanager
def meta_as_default_device():
    """A tensor made without a device then fails, as it would on a GPU."""

    def backward(tensors, gradients=None, retain_graph=False):
        # PyTorch's own would drop the default device for the hooks.
        tensors = (tensors,) if isinstance(tensors, torch.Tensor) else tuple(tensors)
        gradients = (gradients,) if isinstance(gradients, torch.Tensor) else gradients
        gradients = tuple(map(torch.ones_like, tensors) if gradients is None else gradients)
        run = torch.autograd.graph._engine_run_backward
        run(tensors, gradients, retain_graph, False, (), allow_unreachable=True, accumulate_grad=True)

    with (
        torch.device("meta"),
        mock.patch.object(torch.Tensor, "backward", backward),
        mock.patch.object(torch.autograd, "backward", backward),
    ):
        yield


def train_each(jobs, meta):
    results = []
    for job in jobs:
        try:
            with meta_as_default_device() if meta else nullcontext():
                results.append(train_rank(job))
        except Exception as error:
            error.add_note(f"while training {type(job.model).__name__} under {job.layout!r}")
            raise
    return results


def train_cases(cases, transport="auto", meta=False, device="cpu"):
    """A result for each case. Its trace is that of the whole launch."""
    parlab.ranks.preload(__name__)
    jobs, done = [case.job() for case in cases], {}
    for ranks in sorted({job.layout.ranks for job in jobs}):
        chosen = {at: job for at, job in enumerate(jobs) if job.layout.ranks == ranks}
        options = {"ranks": ranks, "device": device, "transport": transport, "quiet": True}
        run = parlab.run(train_each, list(chosen.values()), meta, **options)
        for (at, job), results in zip(chosen.items(), zip(*run.results, strict=True), strict=True):
            done[at] = combine(job, list(results), run.trace, run.placement)
    return [done[at] for at in range(len(jobs))]


def assert_same(done, expected, tolerance=1e-9, what=""):
    close = partial(torch.testing.assert_close, rtol=0, atol=tolerance, msg=lambda text: f"{what}\n{text}")
    close(torch.tensor(done.losses, dtype=torch.float64), torch.tensor(expected.losses, dtype=torch.float64))
    assert list(done.state_dict) == list(expected.state_dict), what
    close(dict(done.state_dict), dict(expected.state_dict))


def assert_equal_to_one_process(cases, tolerance=1e-9, **options):
    # A test that names a transport is about the CPU's.
    options.setdefault(
        "device", "cpu" if "transport" in options else os.environ.get("PARLAB_ORACLE_DEVICE", "cpu")
    )
    if options["device"] == "cpu":
        options = {"transport": os.environ.get("PARLAB_TRANSPORT", TRANSPORTS[-1]), "meta": True} | options
    else:
        options["meta"] = False
    results = train_cases(cases, **options)
    for case, done in zip(cases, results, strict=True):
        assert_same(done, case.alone(), tolerance, str(case))
    return results


def awkward(model, frozen=(), seed=0):
    """In float64, with no bias of 0 or gain of 1 to hide a mistake, and with the named parameters frozen."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.double().parameters():
        parameter.data = 0.3 * torch.randn(parameter.shape, generator=generator, dtype=torch.float64)
    for name in frozen:
        model.get_parameter(name).requires_grad_(False)
    return model


def decoder(**changes):
    """Sizes that divide by nothing, biases, a tied head and a frozen weight. tp may be 2, 3 or 4."""
    shape = {"vocab": 13, "width": 10, "layers": 4, "heads": 12, "head_dim": 2, "ffn": 17}
    model = (MoEDecoder if "experts" in changes else Decoder)(
        **shape | {"tied": True, "bias": True} | changes
    )
    return awkward(model, frozen=["blocks.0.mlp_norm.weight"])


def tokens(steps=3, batch=7, length=5, vocab=13, seed=0):
    """Batches padded unevenly. The second sample of each is nothing but padding."""
    generator = torch.Generator().manual_seed(seed)
    batches = []
    for _ in range(steps):
        inputs, targets = torch.randint(vocab, (2, batch, length), generator=generator)
        real = torch.randint(1, length + 1, (batch, 1), generator=generator)
        real[1:2] = 0
        batches.append((inputs, targets.masked_fill(torch.arange(length) >= real, -100)))
    return batches


def mlp():
    """A Sequential from 5 features to 3, with a weight tied across its layers and a frozen bias."""
    sizes = [(5, 7), (7, 7), (7, 11), (11, 7), (7, 7)]
    model = nn.Sequential(*(nn.Sequential(nn.Linear(*size), nn.Tanh()) for size in sizes), nn.Linear(7, 3))
    model[4][0].weight = model[1][0].weight
    return awkward(model, frozen=["2.0.bias"])


def vectors(steps=3, batch=7, inputs=5, outputs=3, seed=0):
    generator = torch.Generator().manual_seed(seed)
    random = partial(torch.randn, generator=generator, dtype=torch.float64)
    return [(random(batch, inputs), random(batch, outputs)) for _ in range(steps)]
