"""Giving memory to tensors and taking it away, with the memory meter kept informed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from parlab.comm.recording.annotate import label
from parlab.parallel.memory import count_as, making

_KINDS = {"gradients": "gradients", "weights": "gathered"}


@contextmanager
def buffers_for(bucket: str, contents: str) -> Iterator[None]:
    """Name the calls that are made inside for the timeline, and the new tensors for the meter."""
    with label(f"{bucket} {contents}"), making(_KINDS[contents]):
        yield


def allocate(tensors: list[Tensor]) -> None:
    for tensor in tensors:
        tensor.untyped_storage().resize_(tensor.nbytes)
    count_as("gathered", tensors)


def release(tensors: list[Tensor], keep: Tensor | None = None) -> None:
    """Free the memory now, whoever still refers to it: autograd, or a transport's thread."""
    kept = None if keep is None else keep.untyped_storage()
    for tensor in tensors:
        storage = tensor.untyped_storage()
        if storage is not kept and storage.resizable():  # it is not, once a user's hook has called .numpy()
            storage.resize_(0)
    count_as(None, tensors)
