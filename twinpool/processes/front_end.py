"""The process of one of several front ends."""

import socket
from dataclasses import dataclass

from cluster.cluster import RemoteConfig
from engine import collector
from twinpool.processes.children import Line
from twinpool.runtime import open_front_end
from twinpool.server import FrontEnd, Ports
from twinpool.serving.model import Model
from twinpool.settings.declaration import Settings


@dataclass(frozen=True)
class FrontEndLaunch:
    settings: Settings
    model: Model
    remote: RemoteConfig
    http_descriptor: int
    grpc_port: int | None


def _main() -> None:
    with collector.paused():
        line = Line()
    launch = line.config
    ports = Ports(socket.socket(fileno=launch.http_descriptor), launch.grpc_port, are_shared=True)

    async def serve() -> None:
        front_end = FrontEnd(runtime, ports, lambda grpc_port: line.say_ready())
        line.on_drain, line.on_closed = front_end.drain, front_end.stop
        await front_end.run()

    with open_front_end(launch.settings, launch.model, launch.remote) as runtime:
        line.run(serve())


if __name__ == "__main__":
    _main()
