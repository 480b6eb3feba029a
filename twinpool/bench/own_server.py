"""A server on this machine, for the commands that measure one."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

from cluster.launchers.local import LocalLauncher
from twinpool.bench.client import Endpoint
from twinpool.runtime import OwnController, Runtime
from twinpool.server import Ports, listen, open_ports
from twinpool.serving.service import Service
from twinpool.settings.declaration import Settings

# Whatever the config file says, it is for the command's own use, on a free port.
OWN_USE = {
    "launcher": "local",
    "host": "127.0.0.1",
    "port": 0,
    "grpc_port": None,
    "controller_address": None,
    "front_ends": None,
    "api_key": (),
    "tenants_file": None,
    "ssl_certfile": None,
    "ssl_keyfile": None,
    "min_workers": None,
    "max_workers": None,
    "log_requests": False,
}


@asynccontextmanager
async def own_server(
    runtime: Runtime, settings: Settings, time_steps: bool = False
) -> AsyncIterator[tuple[Service, Endpoint]]:
    """New workers with these settings, for the model that `runtime` has described."""
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(listen(settings))
        assert isinstance(runtime.controller, OwnController)
        controller = replace(runtime.controller, launcher=LocalLauncher())
        service = replace(runtime, settings=settings, controller=controller).service()
        if time_steps:
            service.cluster.time_steps()
        stack.push_async_callback(service.cluster.stop)
        await open_ports(stack, settings, service, Ports(listener, None))
        await service.cluster.start()
        yield service, Endpoint(f"127.0.0.1:{listener.getsockname()[1]}", service.model.names[0])
