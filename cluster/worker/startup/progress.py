"""Tells a slow start from one that hangs, from within the starting process.

Importing, loading weights and compiling all change the process's resident memory, and a download writes to
the hub's cache. CPU time is no sign of progress, since NCCL spins while it waits for a peer.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from huggingface_hub import constants

from cluster.protocol.messages import Event
from cluster.protocol.worker_config import ModelSource

SendEvents = Callable[[list[Event]], None]  # To the router.

_POLL_EVERY_S = 0.5
_LEAST_MEMORY_CHANGE_BYTES = 1 << 20  # The threads of a hung process still allocate a little.


class StartProgress:
    def __init__(self, model: ModelSource) -> None:
        # Any process's writes count, since one worker on a node downloads while the others wait for it.
        self._downloads = [_download_folder(each) for each in (model, model.draft) if each]
        self._memory_bytes = psutil.Process().memory_info().rss
        self._written_ns = self._last_write_ns()

    def has_advanced(self) -> bool:
        """Whether memory or a download has changed since the last call that returned True."""
        memory_bytes = psutil.Process().memory_info().rss
        written_ns = self._last_write_ns()
        memory_changed = abs(memory_bytes - self._memory_bytes) >= _LEAST_MEMORY_CHANGE_BYTES
        if not memory_changed and written_ns <= self._written_ns:
            return False
        self._memory_bytes = memory_bytes
        self._written_ns = written_ns
        return True

    def _last_write_ns(self) -> int:
        last_ns = 0
        for folder in self._downloads:
            with suppress(OSError):  # Nothing is downloaded, or a file has just been renamed.
                last_ns = max([last_ns, *(path.stat().st_mtime_ns for path in folder.iterdir())])
        return last_ns


def _download_folder(model: ModelSource) -> Path:
    cache = Path(model.download_dir or constants.HF_HUB_CACHE).expanduser()
    return cache / f"models--{model.name.replace('/', '--')}" / "blobs"


@contextmanager
def reporting_progress(model: ModelSource, report: Callable[[], None]) -> Iterator[None]:
    """Calls `report`, from a thread of its own, whenever the start has advanced."""
    progress = StartProgress(model)
    ended = threading.Event()

    def watch() -> None:
        while not ended.wait(_POLL_EVERY_S):
            if progress.has_advanced():
                report()

    threading.Thread(target=watch, name="start-progress", daemon=True).start()
    try:
        yield
    finally:
        ended.set()
