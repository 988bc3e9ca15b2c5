"""Makes a failure on one rank the same failure on every rank, so that none is left waiting."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException

from parlab.parallel._support.weights import from_every_rank


@contextmanager
def failing_together(action: str, advice: str) -> Iterator[None]:
    """Every rank enters this. If any fails inside, all raise the first one's error, as OSError or ValueError."""
    mine: Exception | None = None
    cause: BaseException | None = None
    try:
        yield
    except CheckpointException as error:  # it reaches every rank, and lists those that failed
        rank = min(error.failures)
        cause = error.failures[rank][0]
        mine = _portable(cause, f"{action} failed on rank {rank}", advice)
    except Exception as error:
        cause = error
        mine = _portable(cause, f"{action} failed on rank {dist.get_rank()}", advice)
    for failure in from_every_rank(mine):
        if failure is not None:
            raise failure from cause


def _portable(error: BaseException, what: str, advice: str) -> Exception:
    if isinstance(error, ValueError):
        return ValueError(str(error))
    # torch reports a full disk as a RuntimeError.
    return OSError(f"{what} ({error}). {advice}")
