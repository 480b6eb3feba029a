"""A process that the keeper keeps running, and the line between the two.

The line is an unnamed socket pair, on the child's standard input. The child first reads its config from it.
It then writes heartbeats, and `ready`, or why it has failed for good. It reads `drain`, and when the line
closes it stops at once.
"""

import asyncio
import logging
import pickle
import socket
import sys
import time
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import uvloop

from engine.errors import SetupError
from engine.platforms.host import child_environment
from twinpool.observability import logs

log = logging.getLogger("twinpool")

_HEARTBEAT_EVERY_S = 0.5
_LAUNCH_TIMEOUT_S = 300.0  # Until its first heartbeat.
_STOP_TIMEOUT_S = 10.0
_MOST_RESTARTS, _WITHIN_S = 10, 60.0  # Beyond that, restarting does not help.
_READY, _FAILED, _DRAIN = b"ready\n", b"failed ", b"drain\n"


@dataclass(frozen=True)
class Launch:
    config: object  # It is pickled.
    descriptors: Sequence[int]  # That the child inherits.
    on_spawned: Callable[[], object] = lambda: None


class Child:
    """The keeper's end."""

    def __init__(
        self, name: str, module: str, launch: Callable[[], Launch], silence_timeout_s: float
    ) -> None:
        self._name, self._module, self._launch = name, module, launch
        self._silence_timeout_s = silence_timeout_s
        self.ready = asyncio.Event()
        self._line: asyncio.StreamWriter | None = None
        self._is_draining = False

    async def keep(self) -> None:
        """Returns once it has drained. Raises `SetupError` if it cannot be kept running."""
        restarts = deque[float](maxlen=_MOST_RESTARTS)
        while not self._is_draining:
            ending = await self._run_once()
            if self._is_draining:
                return
            if len(restarts) == _MOST_RESTARTS and time.monotonic() - restarts[0] < _WITHIN_S:
                raise SetupError(f"{self._name} {ending}, after {_MOST_RESTARTS} restarts in {_WITHIN_S:g} s")
            restarts.append(time.monotonic())
            log.warning("%s %s, and is started again", self._name, ending)

    def drain(self) -> None:
        self._is_draining = True
        if self._line and not self._line.is_closing():
            self._line.write(_DRAIN)

    async def _run_once(self) -> str:
        launch, (ours, theirs) = self._launch(), socket.socketpair()
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", self._module),
                stdin=theirs.fileno(),
                pass_fds=launch.descriptors,
                env=child_environment(),
                start_new_session=True,  # Ctrl-C is for the keeper.
            )
        launch.on_spawned()
        reader, line = await asyncio.open_connection(sock=ours)
        try:
            config = pickle.dumps((logs.current_options(), launch.config))
            line.write(len(config).to_bytes(8) + config)
            self._line = line
            if self._is_draining:
                self.drain()
            if not await self._listen(reader):
                process.kill()
                return f"with pid {process.pid} made no progress"
            code = await process.wait()
            return f"with pid {process.pid} ended with " + (
                f"status {code}" if code >= 0 else f"signal {-code}"
            )
        finally:
            line.close()
            with suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), _STOP_TIMEOUT_S)
            if process.returncode is None:
                process.kill()

    async def _listen(self, reader: asyncio.StreamReader) -> bool:
        """Until the line closes. False if it falls silent first."""
        silent_s, limit_s = 0.0, _LAUNCH_TIMEOUT_S
        while silent_s < limit_s:  # Counted in waits, so that a stall of this process is blamed on nobody.
            try:
                said = await asyncio.wait_for(reader.readline(), _HEARTBEAT_EVERY_S)
            except TimeoutError:
                silent_s += _HEARTBEAT_EVERY_S
                continue
            except ConnectionError:
                return True
            if not said:
                return True
            if said.startswith(_FAILED):
                raise SetupError(said.removeprefix(_FAILED).decode().strip())
            if said == _READY:
                self.ready.set()
            silent_s, limit_s = 0.0, self._silence_timeout_s
        return False


class Line:
    """The child's end."""

    def __init__(self) -> None:
        self._socket = socket.socket(fileno=sys.stdin.fileno())
        self._socket.setblocking(True)
        size_bytes = int.from_bytes(self._socket.recv(8, socket.MSG_WAITALL))
        data = self._socket.recv(size_bytes, socket.MSG_WAITALL)
        if not data or len(data) < size_bytes:
            sys.exit()  # The keeper has stopped meanwhile.
        log_options, self.config = pickle.loads(data)
        logs.configure(*log_options)
        self.on_drain: Callable[[], object] = lambda: None
        self.on_closed: Callable[[], object] = lambda: None

    def run(self, main: Coroutine[Any, Any, None]) -> None:
        """Runs the child's event loop. `main` sets the two callbacks before it first waits."""

        async def beside_the_line() -> None:
            tasks = [asyncio.create_task(job) for job in (self._send_heartbeats(), self._listen())]
            try:
                await main
            finally:
                for task in tasks:
                    task.cancel()

        try:
            uvloop.run(beside_the_line())
        except SetupError as error:
            self._say(_FAILED + " ".join(str(error).splitlines()).encode() + b"\n")

    def say_ready(self) -> None:
        self._say(_READY)

    def _say(self, data: bytes) -> None:
        with suppress(OSError):
            self._socket.send(data, socket.MSG_DONTWAIT)

    async def _send_heartbeats(self) -> None:
        while True:
            self._say(b"\n")
            await asyncio.sleep(_HEARTBEAT_EVERY_S)

    async def _listen(self) -> None:
        self._socket.setblocking(False)
        with suppress(ConnectionError):
            while await asyncio.get_running_loop().sock_recv(self._socket, len(_DRAIN)):
                self.on_drain()
        self.on_closed()
