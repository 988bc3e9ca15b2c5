"""Data parallelism: every rank holds the whole model and trains on its own share of the batch.

    gradient = (g₀ + g₁ + … + g_{d−1}) / d        one all-reduce; each rank sends 2N(d−1)/d elements

All ranks start from the same weights and apply the same update, so they stay the same. No weight is ever freed.
"""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from parlab._checks import check_positive
from parlab.comm.recording.annotate import label
from parlab.parallel._support.data.grouping import DataGroups, by_size
from parlab.parallel._support.data.runner import Runner
from parlab.parallel._support.shard import shard_info
from parlab.parallel.bucket import Bucket

__all__ = ["DataParallel", "average_gradients"]


def average_gradients(model: nn.Module, group: ProcessGroup | None = None) -> None:
    """The plain form: after backward, one blocking call for each parameter, while the device waits."""
    for name, parameter in model.named_parameters():
        if parameter.grad is not None:
            with label(name):
                dist.all_reduce(parameter.grad, group=group)
            parameter.grad /= dist.get_world_size(group)


class DataParallel(Runner):
    """The fast form: gradients go in buckets, and each is all-reduced as soon as backward has filled it.

    `Runner` calls `on_gradient` as each gradient is ready. When backward ends, it calls `send_remaining`, and
    then waits for every bucket. A bucket closes at `bucket_bytes`: unless given, a quarter of the model,
    between 1 and 25 MB.
    """

    def __init__(
        self,
        model: nn.Module,
        group: ProcessGroup | None = None,
        *,
        bucket_bytes: int | None = None,
        overlap: bool = True,
        **options: Any,
    ) -> None:
        check_positive(bucket_bytes=bucket_bytes, optional=True)
        super().__init__(model, group, **options)
        self.overlap = overlap
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        # Backward reaches the last layers first, so they fill the first bucket.
        contents = by_size(trained[::-1], bucket_bytes, self.groups_of)
        buckets = [self.new_bucket(f"bucket {at}", *content) for at, content in enumerate(contents)]
        self._bucket_of = {parameter: at for at, bucket in enumerate(buckets) for parameter in bucket.whole}
        self.begin(buckets)
        self._reset()

    def new_bucket(self, name: str, parameters: list[nn.Parameter], groups: DataGroups) -> Bucket:
        return Bucket(name, parameters, groups)

    def sends_now(self) -> bool:
        """Under gradient accumulation, only the last microbatch's backward sends anything."""
        return not self.accumulating

    def on_gradient(self, parameter: nn.Parameter) -> None:
        self.enter_backward()
        if self.overlap and self.sends_now() and not self.in_pipeline:
            at = self._bucket_of[parameter]
            if at < self._sent:
                raise _late_gradient(parameter)
            self._missing[at].discard(parameter)
            self.send_full_buckets()

    def send_full_buckets(self) -> None:
        # Strictly in order: ranks may fill their buckets in different orders, but calls must match.
        while self._sent < len(self.buckets) and not self._missing[self._sent]:
            self.send(self._sent)
            self._sent += 1

    def send_remaining(self) -> None:
        if self.sends_now():
            for at in range(self._sent, len(self.buckets)):
                self.send(at)
            self._reset()

    def send(self, at: int) -> None:
        self.buckets[at].send()  # starts the collective, and does not wait for it

    def _reset(self) -> None:
        self._sent = 0
        self._missing = [set(bucket.whole) for bucket in self.buckets]


def _late_gradient(parameter: Tensor) -> RuntimeError:
    return RuntimeError(
        f"{shard_info(parameter).name} got more gradient after its bucket was sent. Use overlap=False, "
        "or, if the last backward pass failed part-way, build the model and its runner again."
    )
