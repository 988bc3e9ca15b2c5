"""For code that makes very many small objects and no cycles."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def in_bulk() -> Iterator[None]:
    """Pause the cycle collector, which would spend longer on a large schedule or trace than we do."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def lasting() -> Iterator[None]:
    """For objects that stay, such as a large import's. After a mere pause, each generation would go through them."""
    with in_bulk():
        yield
        if not gc.get_freeze_count():  # what the program has frozen must stay frozen
            gc.freeze()
            gc.unfreeze()  # which puts them straight into the oldest generation
