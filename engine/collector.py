"""Keeps Python's garbage collector away from the libraries' million lasting objects."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def paused() -> Iterator[None]:
    """Turns collection off. While torch is imported it finds nothing, and takes a quarter of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def freeze() -> None:
    """Takes what has been imported out of later collections, which would each spend 0.2 s to find little."""
    gc.freeze()


def settle() -> None:
    """Freezes what start-up has made, since a full collection while serving would stall every stream."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000)  # A step's own objects come and go by the thousand, and hold no cycles.
