"""The life of a worker, or of one of its ranks, in a Ray actor or a process of its own.

The worker calls the controller, and exits when it is fenced or nobody claims it. So however the server ends,
even by SIGKILL while a model loads, no worker is left behind.
"""

import fcntl
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from importlib import import_module
from typing import NoReturn

from pydantic import TypeAdapter

from cluster.protocol.messages import StartFailed, Starting
from cluster.protocol.worker_config import WorkerConfig
from cluster.worker.network import Network, exit_with
from cluster.worker.startup.progress import reporting_progress
from engine import collector
from engine.errors import SetupError, ShortOfMemoryError, first_line

CONFIG_JSON = TypeAdapter(WorkerConfig)
_DRAIN_POLL_S = 0.5
_QUIET_TORCH = ("TORCH_CPP_LOG_LEVEL", "ERROR")  # It warns of each failed reverse lookup.


def _drain_when_written(path: str, network: Network) -> None:
    """Drains the worker once the file is not empty. The file stays share-locked until the worker exits.

    So to drain a node, write to the file and then wait for an exclusive lock on it.
    """
    with open(path, "ab") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        while not os.fstat(file.fileno()).st_size:
            time.sleep(_DRAIN_POLL_S)
        network.leave()
        network.thread.join()


def run_worker(config: WorkerConfig) -> NoReturn:
    """Starts one rank, and then leads the worker or follows its leader until the process ends."""
    os.environ.setdefault(*_QUIET_TORCH)
    network = Network(config)
    signal.signal(signal.SIGTERM, lambda number, frame: network.leave())
    if path := os.environ.get("TWINPOOL_DRAIN_FILE"):
        threading.Thread(target=_drain_when_written, args=(path, network), name="drain", daemon=True).start()
    try:
        with collector.paused(), reporting_progress(config.model, lambda: network.send([Starting()])):
            network.send([Starting("importing torch")])
            from cluster.worker.setup import build_worker, prepare_rank  # It takes seconds.

            network.send([Starting("setting up its device")])
            rank = prepare_rank(config, network.send, network.leader)
            built = build_worker(rank, network.send) if config.shard.is_leader else None
    except Exception as error:
        if not isinstance(error, SetupError | MemoryError):
            traceback.print_exc()
        short_of_memory = isinstance(error, ShortOfMemoryError | MemoryError)
        network.send([StartFailed(first_line(error), short_of_memory)])
        network.thread.join()
        raise
    collector.settle()
    threading.excepthook = lambda failure: exit_with("".join(traceback.format_exception(failure.exc_value)))
    try:
        if not built:
            network.send([Starting("waiting for its leader rank")])
            rank.rank_group.follow(rank.runner, rank.links, rank.copier)
        worker, ready = built
        network.serve(ready, worker.handle, worker.is_advancing)
        worker.run()
    finally:
        exit_with(traceback.format_exc())


def _import_early() -> None:
    """While the config is still to come. A fault is left for `run_worker` to meet again, and report."""
    with collector.paused(), suppress(Exception):
        import_module("cluster.worker.setup")
        import_module("engine.kernels.cpu.kernels")
        import_module("engine.kernels.cpu.jit").prepare()
    collector.settle()  # Now, so that it has little to do when the start ends.


if __name__ == "__main__":
    os.environ.setdefault(*_QUIET_TORCH)
    if "--import-early" in sys.argv:
        _import_early()
    if config_json := sys.stdin.buffer.read():  # It is empty if the server has ended first.
        run_worker(CONFIG_JSON.validate_json(config_json))
