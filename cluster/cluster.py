"""A running cluster: carries out what the router and the supervisor decide."""

import asyncio
import dataclasses
import logging
import secrets
import time
from collections.abc import Coroutine
from contextlib import AbstractContextManager
from typing import Any, Literal

from cluster.control.admin import Admin
from cluster.control.autoscaler import Autoscaler
from cluster.control.layout import Node, WorkerSlot, plan_layout
from cluster.control.role_balancer import RoleBalancer
from cluster.control.rollout import Rollout
from cluster.control.supervisor import End, Launch, Supervisor
from cluster.description import take_snapshot
from cluster.errors import UnservedError, Why
from cluster.fleet import Fleet
from cluster.launchers import Launcher
from cluster.protocol.gateway import Gateway
from cluster.protocol.messages import Event, LeaderAddress, Notice, StepTimed
from cluster.protocol.worker_config import DEFAULT_TTFT_SLO_MS, EngineConfig, ModelSource, WorkerConfig
from cluster.routing.dispatch import Deliver, Fail, Send
from cluster.routing.load import Placement
from cluster.routing.placement import PlacementConfig
from cluster.routing.router import Router
from cluster.snapshot import ClusterSnapshot, PlannedWorkers, WeightsSnapshot
from cluster.stream import Stream, Streams
from cluster.timeline import PlacementReport
from cluster.topology import TopologyConfig
from engine.errors import SetupError, ShortOfMemoryError
from engine.models.adapters.weights import AdapterWeights
from engine.scheduling.request import Adapter, Request, Token
from kvtransfer.routes import most_routes

log = logging.getLogger("twinpool")

_TICK_S = 0.25
_LINKS_TIMEOUT_S = 150.0
_LATE_BY_TIMEOUTS = 3


@dataclasses.dataclass(frozen=True)
class TimeoutConfig:
    worker_timeout_s: float
    outage_timeout_s: float
    drain_grace_s: float
    ttft_slo_ms: float | None = None


def planned_workers(launcher: Launcher, topology: TopologyConfig) -> PlannedWorkers:
    layout = plan_layout(topology, launcher.nodes(), fill=launcher.nodes_may_change)
    return PlannedWorkers(layout.device, [slot.initial_role for slot in layout.slots])


class Cluster:
    """The facade: all that the rest of Twinpool uses of a cluster. It lives on one event loop."""

    def __init__(
        self,
        launcher: Launcher,
        topology: TopologyConfig,
        model: ModelSource,
        engine_config: EngineConfig,
        timeouts: TimeoutConfig,
    ) -> None:
        self._topology, self._engine_config = topology, engine_config
        self._revisions = [model]
        self._router = Router(timeouts.outage_timeout_s, model.spec.lora.slots if model.spec.lora else 0)
        self._supervisor = Supervisor(
            self._router,
            timeouts.worker_timeout_s,
            timeouts.drain_grace_s,
            launches_may_wait=launcher.nodes_may_change,
        )
        self._balancer = RoleBalancer(self._router)
        self._rollout = Rollout(self._supervisor)
        self._autoscaler = (
            Autoscaler(topology.min_workers or 1, topology.max_workers) if topology.max_workers else None
        )
        self._admin = Admin(self._supervisor, self._balancer, self._autoscaler)
        self._fleet = Fleet(launcher, self._supervisor, self._carry_out)
        self._streams = Streams(self._router, self._carry_out)
        here = next(node for node in launcher.nodes() if node.is_here)
        self._gateway = Gateway(self._fleet.address_of(here), self._on_events, self._on_closed)

        # These three are known once the first workers have started.
        self.max_model_len = 0
        self.itl_slo_ms = 0.0
        self.ttft_slo_ms = timeouts.ttft_slo_ms or 0.0
        # Gets the reason, if the cluster can never serve again.
        self.broken: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self.timed_steps: list[StepTimed] | None = None  # Set it to a list before `start` to collect them.

        self._timeouts = timeouts
        self._admitting, self._ended = True, False
        self._link_secret = secrets.token_hex(16)
        # What `refuse_if_late` chose. `generate` reuses it, unless the router's state has changed since.
        self._screened: tuple[Request, Placement | None] | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def refusal(self) -> Why | None:
        """Why a request would be turned away now."""
        return "stopping" if not self._admitting else None if self.max_model_len else "starting"

    @property
    def serving(self) -> bool:
        return not self.refusal and self._router.has_worker

    async def start(self) -> None:
        """Returns when every worker that has a node is ready or has failed, and every link is warm."""
        await self._gateway.start()
        layout = await self._fleet.plan(self._topology)
        workers = len(layout.slots) - layout.spare_slots
        log.info("%s on %d %s worker(s): %s", layout.mode, workers, layout.device, layout.reason)
        self.ttft_slo_ms = self.ttft_slo_ms or DEFAULT_TTFT_SLO_MS["cuda" if layout.on_gpus else "cpu"]
        self._router.placer.config = PlacementConfig(
            ttft_slo_s=self.ttft_slo_ms / 1000,
            adaptive=layout.adaptive,
            delays_first_token=bool(self._timeouts.ttft_slo_ms),
        )
        self._supervisor.follow(layout, time.monotonic())
        self._spawn(self._tick_forever())
        self._spawn(self._watch_fleet())
        await self._wait_for_workers_and_links()
        self.max_model_len = min(each.ready.max_model_len for each in self._router.workers.values())
        self.itl_slo_ms = max(each.ready.itl_slo_ms for each in self._router.workers.values())
        # A later worker must take every request that was admitted, or not start.
        self._engine_config = dataclasses.replace(self._engine_config, max_model_len=self.max_model_len)
        self._supervisor.max_model_len = self.max_model_len

    async def _wait_for_workers_and_links(self) -> None:
        supervisor = self._supervisor
        deadline = time.monotonic() + _LINKS_TIMEOUT_S
        while True:
            workers_are_up = supervisor.first_launches_are_over and self._router.workers
            if workers_are_up and self._router.links.all_up:
                return
            if reason := self.broken.result() if self.broken.done() else supervisor.reason_to_give_up:
                short_of_memory = any(each.short_of_memory for each in supervisor.slot_states.values())
                raise ShortOfMemoryError(reason) if short_of_memory else SetupError(reason)
            if not workers_are_up:
                deadline = time.monotonic() + _LINKS_TIMEOUT_S
            elif time.monotonic() > deadline:
                raise SetupError("the workers cannot connect to each other; the warnings above say why")
            await asyncio.sleep(0.02)

    def stop_admitting(self) -> None:
        self._admitting = False

    def end_requests(self) -> None:
        """Refuses new requests, and ends those under way with an error."""
        self._admitting, self._ended = False, True
        self._streams.end_all("stopping")

    async def stop(self) -> None:
        self.end_requests()
        for task in self._tasks:
            task.cancel()
        self._gateway.fence_all()
        self._fleet.close()
        await self._gateway.stop()

    def refuse_if_late(self, request: Request, fraction_ahead: float = 1.0) -> PlacementReport | None:
        """Early refusal. If the request would miss the TTFT SLO, counts it and returns its best placement.

        It would wait for `fraction_ahead` of the queue, and pass the rest.
        """
        placement = self._router.placer.choose(request)
        if placement and self._router.placer.is_too_late(placement.estimate, fraction_ahead):
            self._router.refuse(placement)
            return placement.report()
        self._screened = (request, placement)
        return None

    def generate(
        self, requests: list[Request], timeout_s: float | None = None, n: int = 1, turn: int = 0
    ) -> AbstractContextManager[Stream]:
        """Each run of `n` requests has one prompt. Leaving the block cancels them, wherever they are."""
        if self._ended:
            raise UnservedError("stopping")
        if not self._router.adapters.can_serve(requests[0]):
            raise UnservedError("adapter_gone")
        screened, placement = self._screened or (None, None)
        return self._streams.open(
            requests, n, timeout_s, placement if screened is requests[0] else None, turn
        )

    def snapshot(self) -> ClusterSnapshot:
        return take_snapshot(self._router, self._supervisor, self._balancer, self.weights, time.monotonic())

    @property
    def weights(self) -> WeightsSnapshot:
        model, rollout = self._revisions[revision := self._supervisor.revision], self._rollout
        return WeightsSnapshot(revision, model.name, model.commit, rollout.state, rollout.error)

    def update_weights(self, model: ModelSource) -> None:
        """Begins a rolling update. The model must have the same spec and tokenizer."""
        self._revisions.append(model)
        log.info("updating the workers to revision %d, %s", revision := len(self._revisions) - 1, model.name)
        self._rollout.begin(revision)
        self._tick()

    @property
    def adapters(self) -> dict[str, Adapter]:
        return self._router.adapters.by_name

    def add_adapter(self, name: str, source: str, weights: AdapterWeights) -> None:
        self._router.adapters.add(name, source, weights)
        self._carry_out()

    def remove_adapter(self, name: str) -> None:
        """Its running requests go on to their end."""
        self._router.adapters.remove(name)

    def add_worker(self) -> None:
        self._admin.add_worker()
        self._tick()

    def drain_worker(self, worker_id: str) -> None:
        self._admin.drain_worker(worker_id, time.monotonic())
        self._tick()

    def set_role(self, worker_id: str, role: Literal["prefill", "decode", "auto"]) -> None:
        self._admin.set_role(worker_id, role, time.monotonic())
        self._tick()

    def _tick(self) -> None:
        now, supervisor = time.monotonic(), self._supervisor
        if not self.refusal:
            self._balancer.tick(now)
            self._rollout.tick(now)
            if self._autoscaler:
                self._resize(self._autoscaler.wanted(self._balancer.busy_workers, supervisor.size, now))
        supervisor.tick(now, replacing=not supervisor.reason_to_give_up)
        self._router.tick(now)
        self._carry_out()

    def _resize(self, workers: int) -> None:
        if workers != self._supervisor.size:
            log.info(
                "going to %d worker(s), as the load would keep %.1f busy",
                workers,
                self._balancer.busy_workers,
            )
            self._supervisor.resize(workers)

    # Inputs

    def _on_events(self, worker_id: str, events: list[Event], rank: int) -> None:
        now = time.monotonic()
        try:
            for event in events:
                if not isinstance(event, Token):
                    self._on_lifecycle_event(worker_id, rank, event, now)
                self._router.handle(worker_id, event, now)
        except Exception as error:
            self._crash(error)
        self._carry_out()

    def _on_lifecycle_event(self, worker_id: str, rank: int, event: Event, now_s: float) -> None:
        if isinstance(event, Notice):
            _log(event, f"{worker_id}: ")
        elif isinstance(event, LeaderAddress):
            self._gateway.send(worker_id, event)
        elif isinstance(event, StepTimed) and self.timed_steps is not None:
            self.timed_steps.append(event)
        else:
            self._supervisor.handle(worker_id, event, now_s, rank)

    def _on_closed(self, worker_id: str) -> None:
        try:
            self._supervisor.closed(worker_id, time.monotonic())
        except Exception as error:
            self._crash(error)
        self._carry_out()

    async def _tick_forever(self) -> None:
        while True:
            self._tick()
            await asyncio.sleep(_TICK_S)

    async def _watch_fleet(self) -> None:
        self._break(await self._fleet.watch(asks_for_nodes=self._autoscaler is not None))

    # Outputs

    def _carry_out(self) -> None:
        self._screened = None
        try:
            self._carry_out_orders()
            self._carry_out_effects()
        except Exception as error:  # The effects that had been taken from the outboxes are lost.
            self._crash(error)

    def _carry_out_orders(self) -> None:
        for order in (
            self._supervisor.take_outbox() + self._balancer.take_outbox() + self._rollout.take_outbox()
        ):
            match order:
                case Launch(slot):
                    ranks = [
                        (self._worker_config(slot, rank, node), node)
                        for rank, node in enumerate(slot.rank_nodes)
                    ]
                    self._spawn(self._fleet.launch(slot.worker_id, ranks))
                case End(worker_id):
                    self._gateway.fence(worker_id)
                    self._fleet.end(worker_id)
                case Notice():
                    _log(order)

    def _carry_out_effects(self) -> None:
        while effects := self._router.take_outbox():
            for effect in effects:
                match effect:
                    case Deliver():
                        stream, index = self._streams.by_handle[effect.handle]
                        stream.put(index, effect.item)
                    case Send(worker_id, command):
                        self._gateway.send(worker_id, command)
                    case Fail(handle, why):
                        stream, _ = self._streams.by_handle[handle]
                        stream.fail(why)
                    case Notice():
                        _log(effect)

    def _worker_config(self, slot: WorkerSlot, rank: int, node: Node) -> WorkerConfig:
        layout = self._supervisor.layout
        model = self._revisions[self._supervisor.slot_states[slot.worker_id].revision]
        sending = slot.initial_role == "prefill"
        peer = layout.topology.parallel("decode" if sending else "prefill")
        return WorkerConfig(
            id=slot.worker_id,
            role=layout.role_for_limits(slot),
            model=model,
            engine_config=self._engine_config,
            device=layout.device,
            cores=node.cores // layout.ranks_by_node[node],
            ranks_on_node=layout.ranks_by_node[node],
            ranks_on_gpu=layout.ranks_on_gpu(node),
            links=layout.max_links(slot),
            late_timeout_s=_LATE_BY_TIMEOUTS * self._timeouts.worker_timeout_s,
            host=self._fleet.address_of(node),
            router_address=self._gateway.address,
            router_token=self._gateway.invite(slot.worker_id, rank, is_leader=rank == slot.parallel.leader),
            link_secret=self._link_secret,
            times_steps=self.timed_steps is not None,
            parallel=slot.parallel,
            rank=rank,
            context_is_agreed=bool(self.max_model_len),
            routes_per_link=most_routes(model.spec, slot.parallel, peer, sending),
        )

    def _spawn(self, job: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(job))
        task.add_done_callback(self._reap)

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._crash(error)

    def _crash(self, error: BaseException) -> None:
        """After a bug in the router or the supervisor, their state cannot be trusted."""
        if not self.broken.done():
            log.critical("the front end cannot go on after an internal error", exc_info=error)
            self._break(f"internal error in the front end: {error!r}")

    def _break(self, reason: str) -> None:
        if not self.broken.done():
            self.broken.set_result(reason)
        self.end_requests()


def _log(notice: Notice, prefix: str = "") -> None:
    log.log(logging.WARNING if notice.warning else logging.INFO, "%s%s", prefix, notice.text)
