"""A rank's thread for the network: its connection to the controller, and those to the front ends."""

import asyncio
import os
import sys
import threading
import traceback
from collections.abc import Callable
from itertools import count
from queue import SimpleQueue
from typing import NoReturn

import uvloop

from cluster.protocol import wire
from cluster.protocol.connection import Connection, connect
from cluster.protocol.joining import HEARTBEAT_EVERY_S, Join, RefusedError, Uplink
from cluster.protocol.messages import (
    Command,
    Direct,
    Event,
    Heartbeat,
    Hello,
    LeaderAddress,
    Leaving,
    Ready,
    Reset,
    TokenPort,
)
from cluster.protocol.worker_config import WorkerConfig
from cluster.worker.diversion import Diversion

_BEATS_TO_A_REPORT = 2


class Network:
    """Events and heartbeats go out, and commands come in. It ends the process once nobody claims it."""

    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        self._leader: SimpleQueue[LeaderAddress] = SimpleQueue()
        self._on_commands: Callable[[list[Command]], None] = lambda commands: None
        self._is_advancing: Callable[[], bool] = lambda: True
        self._introduction: list[Event] = [Hello(os.getpid())]  # What each new controller is told.
        join = Join(config.controller_token, wire.COMMANDS.digest + wire.EVENTS.digest)
        self._uplink = Uplink(config.controller_address, join, config.silence_timeout_s)
        self._has_joined = threading.Event()
        self._diversion = Diversion()
        self._to_front_ends: dict[TokenPort, Callable[[Direct], None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._loop = uvloop.new_event_loop()
        self._loop.set_exception_handler(lambda loop, context: _exit_after(context.get("exception")))
        self.thread = threading.Thread(target=self._run, name="network", daemon=True)
        self.thread.start()
        self._has_joined.wait()

    def send(self, events: list[Event]) -> None:
        """For any thread."""
        self._loop.call_soon_threadsafe(self._send, events)

    def leader(self) -> LeaderAddress:
        """Waits for the leader rank's address, which is all that the other ranks are told."""
        return self._leader.get()

    def serve(
        self, ready: Ready, on_commands: Callable[[list[Command]], None], is_advancing: Callable[[], bool]
    ) -> None:
        self._on_commands, self._is_advancing = on_commands, is_advancing
        self._loop.call_soon_threadsafe(self._announce, ready)

    def leave(self) -> None:
        self._loop.call_soon_threadsafe(self._announce, Leaving())

    def _run(self) -> NoReturn:
        self._tasks.add(self._loop.create_task(self._send_heartbeats()))
        try:
            self._loop.run_until_complete(self._uplink.follow(self._on_joined, self._config.claim_timeout_s))
        except (OSError, RefusedError) as error:
            if not self._has_joined.is_set() or self._config.claim_timeout_s:
                exit_with(f"{self._config.id} has no controller, and exits: {error or 'timed out'}")
        except Exception as error:
            _exit_after(error)
        os._exit(0)

    def _on_joined(self, connection: Connection) -> None:
        # A later controller must hear `Ready` together with what `Reset` reports, so both take one queue.
        self.send(self._introduction.copy())
        if self._has_joined.is_set():
            self._receive([Reset()])
        connection.start(wire.COMMANDS, wire.EVENTS, self._receive)
        self._has_joined.set()

    def _announce(self, event: Event) -> None:
        self._introduction.append(event)
        self._uplink.send(event)

    def _receive(self, commands: list[Command]) -> None:
        for_worker: list[Command] = []
        for command in commands:
            if isinstance(command, LeaderAddress):
                self._leader.put(command)
            elif not isinstance(command, Heartbeat):
                for_worker.append(command)
        if for_worker:
            self._diversion.note(for_worker)
            self._on_commands(for_worker)

    def _send(self, events: list[Event]) -> None:
        to_router, direct = self._diversion.split(events)
        for event in to_router:
            self._uplink.send(event)
        for port, tokens in direct.items():
            send = self._to_front_ends.get(port) or self._open(port)
            for token in tokens:
                send(token)

    def _open(self, port: TokenPort) -> Callable[[Direct], None]:
        """Gives what takes the port's tokens until it is connected."""
        waiting: list[Direct] = []

        async def keep_open() -> None:
            try:
                connection = await connect(port.address, self._config.silence_timeout_s)
                connection.limit_stall(self._config.silence_timeout_s)
                connection.say(Join(port.token, wire.DIRECT.digest))
                connection.start(wire.DIRECT, wire.DIRECT, lambda nothing: None)
                self._to_front_ends[port] = connection.send
                while waiting:
                    connection.send(waiting.pop(0))
                await connection.closed
            except OSError:
                pass
            del self._to_front_ends[port]
            self._send([*self._diversion.port_failed(port)])

        self._tasks.add(task := self._loop.create_task(keep_open()))
        task.add_done_callback(self._tasks.discard)
        self._to_front_ends[port] = waiting.append
        return waiting.append

    async def _send_heartbeats(self) -> None:
        for beat in count():
            if self._is_advancing():
                self._uplink.send(Heartbeat())
            if beat % _BEATS_TO_A_REPORT == 0 and (report := self._diversion.take_report()):
                self._uplink.send(report)
            await asyncio.sleep(HEARTBEAT_EVERY_S)


def exit_with(reason: str) -> NoReturn:
    """Exits at once: other threads may be deep in a kernel or a transfer, and nothing needs saving."""
    try:
        print(reason, file=sys.stderr, flush=True)
    finally:
        os._exit(1)


def _exit_after(error: BaseException | None) -> NoReturn:
    exit_with("".join(traceback.format_exception(error)))
