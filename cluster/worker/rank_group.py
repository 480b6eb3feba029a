"""A worker's ranks: how they find each other, and how the leader rank's orders reach the others.

Only the leader has a policy. It sends each step and each transfer to every other rank, in order, and they
report what their shard routes have done. No rank outlives another: the controller replaces the whole worker.
"""

import socket
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import islice
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from queue import SimpleQueue
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from cluster.protocol import wire
from cluster.protocol.messages import Event, LeaderAddress
from cluster.protocol.worker_config import WorkerConfig
from cluster.worker.step_codec import EncodedStep, StepDecoder, StepEncoder
from engine.distributed.parallel import Shard
from engine.distributed.process_groups import ProcessGroups
from engine.execution.runner import Runner
from engine.models.adapters.weights import InstallAdapterLayer
from engine.platforms.cpu import gloo_group
from engine.platforms.device import LayerProgress
from engine.platforms.registry import platform_of
from engine.scheduling.plan import Plan
from engine.scheduling.tiers.copies import Copy, CopyEnded
from kvtransfer.channel import LinkSettings
from kvtransfer.groups import listen, open_rendezvous
from kvtransfer.protocol import Connect, Disconnect, LinkReport, RouteReport, Transfer
from kvtransfer.tiers.copier import Copier
from kvtransfer.transport import Transport

# Long enough for a rank that downloads and loads weights. The controller notices one that is stuck.
_TIMEOUT = timedelta(hours=6)


_Order = EncodedStep | Connect | Disconnect | Transfer | Copy


@dataclass(frozen=True, slots=True)
class _Route:
    link_id: int
    route: int


# An order is followed by how many of the steps before it the leader has yet to commit.
_ORDERS = wire.Codec[Any](_Order | int)
# A link's report is followed by its route.
_REPORTS = wire.Codec[Any](CopyEnded | LinkReport | _Route)


class RankGroup:
    """One rank's connections: the leader's to all others, or another's to the leader."""

    def __init__(
        self,
        groups: ProcessGroups | None = None,
        connections: list[Connection] | None = None,
        store: dist.Store | None = None,
    ) -> None:
        self.groups = groups or ProcessGroups()
        self._connections = connections or []
        self._store = store  # The leader serves it, and NCCL uses it as late as a group's first call.
        self._writing = threading.RLock()
        self._running_steps = 0
        self._encoder = StepEncoder()

    def __bool__(self) -> bool:
        """Whether the worker has more than one rank."""
        return bool(self._connections)

    @classmethod
    def gather(
        cls,
        config: WorkerConfig,
        device: torch.device,
        send: Callable[[list[Event]], None],
        leader: Callable[[], LeaderAddress],
    ) -> "RankGroup":
        """Connects all of a worker's ranks. `leader` blocks until the controller relays its address."""
        shard, secret = config.shard, config.link_secret.encode()
        if shard.parallel.ranks == 1:
            return cls()
        if shard.is_leader:
            connections: list[Connection] = []
            store = open_rendezvous(config.host)
            store.set_timeout(_TIMEOUT)
            with listen(config.host) as listener:
                send([LeaderAddress(config.host, store.port, listener.getsockname()[1])])
                while len(connections) < shard.parallel.ranks - 1:
                    with suppress(AuthenticationError, EOFError, ConnectionError):
                        accepted, _ = listener.accept()
                        connections.append(_authenticated(accepted, secret, is_leader=True))
        else:
            address = leader()
            to_leader = socket.create_connection((address.host, address.orders_port))
            connections = [_authenticated(to_leader, secret, is_leader=False)]
            store = dist.TCPStore(address.host, address.store_port, timeout=_TIMEOUT)
        return cls(_process_groups(shard, store, config.host, device), connections, store)

    def exchange(self, name: str, text: str, shard: Shard) -> list[str]:
        """Every rank's text, in order of rank. All must call it."""
        if not self._store:
            return [text]
        self._store.set(f"{name}-{shard.rank}", text)
        return [self._store.get(f"{name}-{rank}").decode() for rank in range(shard.parallel.ranks)]

    # On the leader rank

    def order(self, order: _Order) -> None:
        """Sends an order to every other rank."""
        with self._writing:
            self._write(_ORDERS.encode([order, self._running_steps]))
            if isinstance(order, EncodedStep):
                self._running_steps += 1

    def announce(self, plan: Plan, adapter_layers: Sequence[InstallAdapterLayer] = ()) -> None:
        """Has the other ranks install those layers, and then run their shards of a step."""
        if self:
            self.order(replace(self._encoder.encode(plan), adapter_layers=tuple(adapter_layers)))

    def step_committed(self) -> None:
        if self:
            with self._writing:
                self._running_steps -= 1

    def listen(self, on_report: Callable[[RouteReport | CopyEnded], None]) -> None:
        """Passes on what the other ranks report of their shard routes and copies."""

        def on_data(data: bytes) -> None:
            report, *routes = _REPORTS.decode(data)
            on_report(RouteReport(routes[0].link_id, routes[0].route, report) if routes else report)

        for connection in self._connections:
            _read_forever(connection, on_data)

    # On the other ranks

    def follow(self, runner: Runner, links: LinkSettings, copier: Copier | None = None) -> NoReturn:
        """Runs the leader's orders for good: steps on this thread, and transfers beside them.

        A transfer first waits for the steps that the leader had committed. This rank may still be in the
        last of those, since a step that samples nothing writes its last layer's KV after its last collective.
        """
        device, shard = runner.cache.storage.device, runner.model.shard
        transport = Transport(runner.cache, links, shard, self._report)
        steps: SimpleQueue[tuple[EncodedStep, LayerProgress | None, LayerProgress]] = SimpleQueue()
        progress: LayerProgress | None = None  # Of the next step, if a transfer follows it.
        # Newest first. A step runs in each stage, one more is launched ahead, and the one before has ended.
        recent_ends: deque[LayerProgress] = deque(maxlen=shard.parallel.pipeline + 2)

        def on_order(data: bytes) -> None:
            nonlocal progress
            order, running_steps = _ORDERS.decode(data)
            last_committed = next(islice(recent_ends, running_steps, None), None)
            match order:
                case EncodedStep():
                    recent_ends.appendleft(LayerProgress(device))
                    steps.put((order, progress, recent_ends[0]))
                    progress = None
                case Connect():
                    transport.connect(order)
                case Disconnect():
                    transport.disconnect(order.link_id)
                case Transfer(during_step=True):
                    progress = progress or LayerProgress(device)
                    transport.start(order, progress)
                case Transfer():
                    transport.start(order, last_committed)
                case Copy() if copier:
                    copier.start(order, self._report, last_committed)

        _read_forever(self._connections[0], on_order)
        decoder = StepDecoder(runner.model.spec.kv_layout.groups)
        while True:
            step, step_progress, step_end = steps.get()
            for layer in step.adapter_layers:
                runner.model.adapters.install(layer)
            runner.follow(decoder.decode(step), step_progress)
            step_end.all_layers_done()

    def _report(self, report: RouteReport | CopyEnded) -> None:
        if isinstance(report, RouteReport):
            self._write(_REPORTS.encode([report.report, _Route(report.link_id, report.route)]))
        else:
            self._write(_REPORTS.encode([report]))

    def _write(self, data: bytes) -> None:
        with self._writing:
            for connection in self._connections:
                connection.send_bytes(data)


def _authenticated(raw: socket.socket, secret: bytes, is_leader: bool) -> Connection:
    """Each end proves that it has the cluster's secret. Only bytes are read, so nothing is unpickled."""
    raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    connection = Connection(raw.detach())
    if is_leader:
        deliver_challenge(connection, secret)
        answer_challenge(connection, secret)
    else:
        answer_challenge(connection, secret)
        deliver_challenge(connection, secret)
    return connection


def _read_forever(connection: Connection, on_message: Callable[[bytes], None]) -> None:
    def read() -> None:
        with suppress(EOFError, ConnectionError):  # The controller learns of that rank's death by itself.
            while True:
                on_message(connection.recv_bytes())

    threading.Thread(target=read, name="rank-group", daemon=True).start()


def _process_groups(shard: Shard, store: dist.Store, host: str, device: torch.device) -> ProcessGroups:
    def group(name: str, rank: int, size: int) -> object:
        return platform_of(device).process_group(dist.PrefixStore(name, store), rank, size, host, _TIMEOUT)

    parallel, stage, tp_rank = shard.parallel, shard.stage, shard.tp_rank
    in_stage = group(f"stage-{stage}", tp_rank, parallel.tensor) if parallel.tensor > 1 else None
    return ProcessGroups(
        world=gloo_group(dist.PrefixStore("world", store), shard.rank, parallel.ranks, host, _TIMEOUT),
        tensor_parallel=None if parallel.data else in_stage,
        data_parallel=in_stage if parallel.data else None,
        previous_stage=group(f"tp-{tp_rank}-into-{stage}", rank=1, size=2) if stage else None,
        next_stage=None if shard.is_last_stage else group(f"tp-{tp_rank}-into-{stage + 1}", rank=0, size=2),
    )
