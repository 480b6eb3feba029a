"""Keeps Python's garbage collector away from the libraries' million lasting objects."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def paused() -> Iterator[None]:
    """Collections find nothing while torch and transformers are imported, and take a quarter of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def settle() -> None:
    """For a process that now begins to serve, where a full collection would stall every stream."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000)  # A step's own objects come and go by the thousand, and hold no cycles.
