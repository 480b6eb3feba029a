"""The controller's process. It imports no model code, so that it is back in about a second."""

import asyncio
import signal
import socket
import sys
from contextlib import suppress
from dataclasses import dataclass

from cluster.controller.config import ControllerConfig
from cluster.controller.controller import Controller
from cluster.launchers.kept import KeptLauncher
from engine import collector
from engine.errors import SetupError
from twinpool.processes.children import Line


@dataclass(frozen=True)
class ControllerLaunch:
    config: ControllerConfig
    port_descriptor: int
    launcher_descriptor: int
    nodes_may_change: bool


async def _control(line: Line) -> None:
    launch = line.config
    launcher = KeptLauncher(launch.launcher_descriptor, launch.nodes_may_change)
    controller = Controller(launcher, socket.socket(fileno=launch.port_descriptor), launch.config)

    async def work() -> None:
        await controller.start()
        collector.settle()
        line.say_ready()
        reason = await asyncio.shield(controller.broken)
        if not controller.has_crashed:
            raise SetupError(reason)
        sys.exit(1)

    task = asyncio.create_task(work())
    line.on_closed = task.cancel
    with suppress(asyncio.CancelledError):
        await task


if __name__ == "__main__":
    # A service manager may signal every process at once, and front ends cannot drain without this one.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with collector.paused():
        line = Line()
    line.run(_control(line))
