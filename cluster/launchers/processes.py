"""Starts a rank's process, perhaps before its config is known. It imports no torch."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from engine.platforms import host

RankProcess = subprocess.Popen[bytes]


def start_rank_process(variables: dict[str, str] | None = None, *arguments: str) -> RankProcess:
    """It waits for its config on standard input, since that holds a secret, which arguments would show."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "cluster.worker.process", *arguments],
        stdin=subprocess.PIPE,
        env=host.child_environment() | (variables or {}),
        start_new_session=True,  # Ctrl-C is for the server, which then ends the workers.
    )


@contextmanager
def started_early() -> Iterator[list[RankProcess]]:
    """A process that imports torch while this one does. It is ended unless a launcher has taken it."""
    waiting = [start_rank_process(None, "--import-early")]
    try:
        yield waiting
    finally:
        end_waiting(waiting)


def end_waiting(waiting: list[RankProcess]) -> None:
    while waiting:
        with waiting.pop() as process:
            process.kill()
