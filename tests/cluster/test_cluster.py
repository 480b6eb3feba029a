"""What a bug in supervision does to a running cluster. Its one worker is played by the test."""

import asyncio
from contextlib import asynccontextmanager, closing
from dataclasses import replace
from unittest.mock import Mock

import pytest

from cluster.cluster import Cluster
from cluster.control.layout import Node
from cluster.controller import fleet
from cluster.controller.config import ControllerConfig, TimeoutConfig, open_controller_port
from cluster.controller.controller import Controller
from cluster.errors import UnservedError
from cluster.protocol.messages import Hello, Status
from cluster.protocol.worker_config import EngineConfig, ModelSource
from cluster.topology import TopologyConfig
from engine.models.config import built_in_spec
from engine.scheduling.request import Request
from tests.cluster.controller.test_gateway import join
from tests.support.policy import ready
from tests.support.server import wait_until


@asynccontextmanager
async def running(launcher):
    model = ModelSource("dummy", built_in_spec("qwen3-0.6b"))
    config = ControllerConfig(
        TopologyConfig("colocated", workers=1), model, EngineConfig(), TimeoutConfig(600, 600, 0)
    )
    cluster = Cluster(Controller(launcher, open_controller_port(launcher)[0], config))
    starting = asyncio.create_task(cluster.start())
    await asyncio.to_thread(wait_until, lambda: launcher.launch.called)
    ((config, _),) = launcher.launch.call_args.args[0]
    worker, _ = await join(config.controller_address, config.controller_token)
    worker.send(Hello(1))
    worker.send(replace(ready(), max_model_len=100))
    await starting
    try:
        yield cluster, worker
    finally:
        await cluster.stop()
        worker.close()


@pytest.fixture
def launcher(monkeypatch):
    monkeypatch.setattr(fleet, "_POLL_S", 0.01)
    nodes = [Node("here", "127.0.0.1", 2, 0, is_here=True)]
    return Mock(nodes_may_change=True, **{"nodes.return_value": nodes, "exit_reason.return_value": None})


@pytest.mark.parametrize(
    ("part", "method"),
    [
        ("router", "tick"),
        ("router", "handle"),
        ("router", "take_outbox"),
        ("supervisor", "follow"),
        ("supervisor", "closed"),
    ],
)
def test_a_bug_in_supervision_is_logged_ends_requests_and_blames_no_worker(launcher, caplog, part, method):
    async def scenario():
        async with running(launcher) as (cluster, worker):
            with closing(cluster.generate([Request((1,), 5)])) as stream:
                assert cluster.serving
                setattr(getattr(cluster._controller, f"_{part}"), method, Mock(side_effect=KeyError("a bug")))
                worker.close() if method == "closed" else worker.send(Status())
                with pytest.raises(UnservedError):
                    await stream.read()
            assert "KeyError('a bug')" in cluster.broken.result() and not cluster.serving
            assert (await cluster.snapshot()).workers[0].last_error is None

    asyncio.run(asyncio.wait_for(scenario(), 60))
    (logged,) = [each for each in caplog.records if each.name == "twinpool" and each.levelname != "INFO"]
    assert logged.levelname == "CRITICAL" and logged.exc_info[0] is KeyError


def test_a_launcher_that_fails_stops_nothing_while_a_worker_is_left(launcher, caplog):
    async def scenario():
        async with running(launcher) as (cluster, worker):
            launcher.nodes.side_effect = ConnectionError("the head is gone")
            await asyncio.to_thread(wait_until, lambda: "about the nodes: the head is gone" in caplog.text)
            assert cluster.serving
            worker.close()
            assert (await cluster.broken).startswith("no worker is left")

    asyncio.run(asyncio.wait_for(scenario(), 60))
