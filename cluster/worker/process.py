"""The life of a worker, or of one of its ranks, in a Ray actor or a process of its own.

The worker calls the router, and lives exactly as long as that one stream. However the front end
ends, even by SIGKILL while a model loads, no worker is left behind.
"""

import fcntl
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, NoReturn, cast

import grpc
from pydantic import TypeAdapter

from cluster.protocol import wire
from cluster.protocol.messages import (
    Command,
    Event,
    Events,
    Heartbeat,
    Hello,
    LeaderAddress,
    Leaving,
    StartFailed,
    Starting,
)
from cluster.protocol.worker_config import WorkerConfig
from cluster.worker.startup.progress import reporting_progress
from engine import collector
from engine.errors import SetupError, ShortOfMemoryError, first_line

CONFIG_JSON = TypeAdapter(WorkerConfig)
_HEARTBEAT_EVERY_S = 0.5
_DRAIN_POLL_S = 0.5


class RouterStream:
    """A rank's gRPC stream to the router: events and heartbeats go out, and commands come in."""

    def __init__(self, config: WorkerConfig) -> None:
        self._outbox: SimpleQueue[Events] = SimpleQueue()
        self._commands_before_ready: SimpleQueue[tuple[Command, ...]] = SimpleQueue()
        self.on_commands: Callable[[tuple[Command, ...]], None] = self._commands_before_ready.put
        self.is_advancing: Callable[[], bool] = lambda: True
        self._channel = grpc.insecure_channel(config.router_address, wire.WORKER_OPTIONS)
        join = self._channel.stream_stream(
            f"/{wire.SERVICE}/{wire.METHOD}", wire.EVENTS.encode, wire.COMMANDS.decode
        )
        headers = ((wire.TOKEN_HEADER, config.router_token), (wire.SCHEMA_HEADER, wire.SCHEMA_DIGEST))
        replies = join(iter(self._outbox.get, None), metadata=headers)
        self.receiver = threading.Thread(target=self._receive, args=(replies,), name="router", daemon=True)
        self.receiver.start()
        self.send([Hello(os.getpid())])
        threading.Thread(target=self._send_heartbeats, name="heartbeat", daemon=True).start()

    def send(self, events: list[Event]) -> None:
        self._outbox.put(Events.of(events))

    def leader(self) -> LeaderAddress:
        """Waits for the leader rank's address, which is the only command that the other ranks get."""
        return cast(LeaderAddress, self._commands_before_ready.get()[0])

    def _send_heartbeats(self) -> NoReturn:
        while True:
            if self.is_advancing():
                self.send([Heartbeat()])
            time.sleep(_HEARTBEAT_EVERY_S)

    def _receive(self, replies: Any) -> NoReturn:
        try:
            for commands in replies:
                self.on_commands(commands.items)
        except grpc.RpcError:
            _exit(f"the worker lost its front end: {replies.details()}")
        except Exception:
            _exit(traceback.format_exc())
        os._exit(0)


def _drain_when_written(path: str, stream: RouterStream) -> None:
    """Drains the worker once the file is not empty. The file stays share-locked until the worker exits.

    So to drain a node, write to the file and then wait for an exclusive lock on it.
    """
    with open(path, "ab") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        while not os.fstat(file.fileno()).st_size:
            time.sleep(_DRAIN_POLL_S)
        stream.send([Leaving()])
        stream.receiver.join()


def run_worker(config: WorkerConfig) -> NoReturn:
    """Starts one rank, and then leads the worker or follows its leader until the process ends."""
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # It warns of each failed reverse lookup.
    stream = RouterStream(config)
    signal.signal(signal.SIGTERM, lambda number, frame: stream.send([Leaving()]))
    if path := os.environ.get("TWINPOOL_DRAIN_FILE"):
        threading.Thread(target=_drain_when_written, args=(path, stream), name="drain", daemon=True).start()
    try:
        with collector.paused(), reporting_progress(config.model.name, lambda: stream.send([Starting()])):
            stream.send([Starting("importing torch")])
            from cluster.worker.setup import build_worker, prepare_rank  # It takes seconds.

            stream.send([Starting("setting up its device")])
            rank = prepare_rank(config, stream.send, stream.leader)
            built = build_worker(rank, stream.send) if config.shard.is_leader else None
    except Exception as error:
        if not isinstance(error, SetupError | MemoryError):
            traceback.print_exc()
        short_of_memory = isinstance(error, ShortOfMemoryError | MemoryError)
        stream.send([StartFailed(first_line(error), short_of_memory)])
        stream.receiver.join()
        raise
    collector.settle()
    threading.excepthook = lambda failure: _exit("".join(traceback.format_exception(failure.exc_value)))
    try:
        if not built:
            stream.send([Starting("waiting for its leader rank")])
            rank.rank_group.follow(rank.runner, rank.links, rank.copier)
        worker, ready = built
        stream.on_commands = worker.handle
        stream.is_advancing = worker.is_advancing
        stream.send([ready])
        worker.run()
    finally:
        _exit(traceback.format_exc())


def _exit(reason: str) -> NoReturn:
    """Exits at once: other threads may be deep in a kernel or a transfer, and nothing needs saving."""
    try:
        print(reason, file=sys.stderr, flush=True)
    finally:
        os._exit(1)


if __name__ == "__main__":
    run_worker(CONFIG_JSON.validate_json(sys.stdin.buffer.read()))
