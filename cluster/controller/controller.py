"""The controller: carries out what the router and the supervisor decide."""

import asyncio
import dataclasses
import logging
import os
import socket
import time
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, get_args

from cluster import calls
from cluster.calls import Call, Reply
from cluster.control.admin import Admin
from cluster.control.autoscaler import Autoscaler
from cluster.control.role_balancer import RoleBalancer
from cluster.control.rollout import Rollout
from cluster.control.supervisor import End, Launch, Supervisor
from cluster.controller.checkpoint import Checkpoint, Checkpoints
from cluster.controller.config import ControllerConfig
from cluster.controller.description import take_snapshot
from cluster.controller.fleet import Fleet
from cluster.controller.front_ends import Callbacks, FrontEnds
from cluster.controller.gateway import FrontEndDoor, Gateway
from cluster.controller.rank_configs import RankConfigs
from cluster.errors import NoSuchWorkerError, NotNowError
from cluster.launchers import Launcher
from cluster.protocol.connection import address_of
from cluster.protocol.messages import (
    Event,
    Heartbeat,
    LeaderAddress,
    LifecycleEvent,
    Notice,
    Ready,
    StepTimed,
)
from cluster.protocol.worker_config import DEFAULT_TTFT_SLO_MS
from cluster.routing.dispatch import Send
from cluster.routing.intake import Caller, Intake
from cluster.routing.placement import PlacementConfig
from cluster.routing.router import Router
from cluster.snapshot import ClusterSnapshot, WeightsSnapshot
from engine.errors import SetupError, ShortOfMemoryError

log = logging.getLogger("twinpool")

_TICK_S = 0.25
_LINKS_TIMEOUT_S = 150.0
# Requests wait this long for an earlier controller's workers, so that they are placed where their KV is.
_ADOPTION_WAIT_S = 1.0
_FOR_ROUTER = set(get_args(Event)) - {*get_args(LifecycleEvent), Notice, LeaderAddress, StepTimed}


class Controller:
    def __init__(self, launcher: Launcher, port: socket.socket, config: ControllerConfig) -> None:
        """Call it on the event loop that will run it."""
        self._launcher, self._config = launcher, config
        topology, timeouts, apart, spec = config.topology, config.timeouts, config.apart, config.model.spec
        self._checkpoints = Checkpoints(launcher, apart.settings_digest) if apart else None
        saved = self._checkpoints.load() if self._checkpoints else None
        # Ids begin at the epoch. It is in microseconds, and no controller uses ids as fast as those pass.
        epoch = max(time.time_ns() // 1000, saved[0].epoch + 1 if saved else 0) if apart else 1
        self._router = Router(timeouts.outage_timeout_s, spec.lora.slots if spec.lora else 0, epoch)
        self._intake = Intake(self._router)
        self._supervisor = Supervisor(
            self._router,
            timeouts.worker_timeout_s,
            timeouts.drain_grace_s,
            launches_may_wait=launcher.nodes_may_change,
        )
        self._balancer = RoleBalancer(self._router, topology.starts_at_a_given_split)
        self._rollout = Rollout(self._supervisor)
        self._autoscaler = (
            Autoscaler(topology.min_workers or 1, topology.max_workers) if topology.max_workers else None
        )
        self._admin = Admin(self._supervisor, self._balancer, self._autoscaler)
        self._fleet = Fleet(launcher, self._supervisor, self._carry_out)
        self._front_ends = FrontEnds(Callbacks(self._on_calls, self._on_gone), timeouts.worker_timeout_s)
        door = FrontEndDoor(apart.key, apart.settings_digest, self._front_ends.serve) if apart else None
        self._gateway = Gateway(port, epoch, self._on_events, self._on_closed, door)
        address = apart.address if apart else address_of(port)
        self._ranks = RankConfigs(config, self._supervisor, self._gateway, launcher, address)

        # Gets the reason, if this controller can never serve again.
        self.broken: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self.timed_steps: list[StepTimed] | None = None  # Set it to a list before `start` to collect them.
        self._itl_slo_ms = 0.0
        self.has_crashed = False  # It is broken by a bug, and another might do better.
        self._is_carrying_out = False
        self._tasks: set[asyncio.Task[None]] = set()
        if saved:
            self._restore(saved[0])
            self._router.adapters.restore(saved[1])
        else:
            for name, (source, weights) in config.adapters.items():
                self._router.adapters.add(name, source, weights)

    @property
    def has_started(self) -> bool:
        """Whether the first workers have, under this controller or an earlier one."""
        return bool(self._supervisor.max_model_len)

    def attach(self, on_reply: Callable[[Reply], None]) -> Callable[[Call], None]:
        return self._front_ends.attach(on_reply)

    async def start(self) -> None:
        """Returns when every worker that has a node is ready or has failed, and every link is warm.

        A controller that takes over returns as soon as the workers are back.
        """
        supervisor, workers = self._supervisor, self._router.workers.values()
        await self._gateway.start()
        if self.has_started:
            self._begin()
            deadline = time.monotonic() + _ADOPTION_WAIT_S
            while supervisor.awaits_workers and time.monotonic() < deadline:  # noqa: ASYNC110
                await asyncio.sleep(0.02)
            self._front_ends.may_join.set()
            return
        self._front_ends.may_join.set()
        layout = await self._fleet.plan(self._config.topology)
        count = len(layout.slots) - layout.spare_slots
        log.info("%s on %d %s worker(s): %s", layout.mode, count, layout.device, layout.reason)
        supervisor.follow(layout, time.monotonic())
        self._begin()
        await self._wait_for_workers_and_links()
        supervisor.max_model_len = min(each.ready.max_model_len for each in workers)
        self._itl_slo_ms = max(each.ready.itl_slo_ms for each in workers)
        self._tick()

    def _begin(self) -> None:
        self._router.placer.config = PlacementConfig(
            ttft_slo_s=self._ttft_slo_ms / 1000,
            adaptive=self._supervisor.layout.adaptive,
            delays_first_token=bool(self._config.timeouts.ttft_slo_ms),
        )
        self._spawn(self._tick_forever())
        self._spawn(self._watch_fleet())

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

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._gateway.close()
        self._fleet.close()

    @property
    def _ttft_slo_ms(self) -> float:
        default = DEFAULT_TTFT_SLO_MS["cuda" if self._supervisor.layout.on_gpus else "cpu"]
        return self._config.timeouts.ttft_slo_ms or default

    @property
    def _weights(self) -> WeightsSnapshot:
        model, rollout = self._ranks.revisions[revision := self._supervisor.revision], self._rollout
        return WeightsSnapshot(revision, model.name, model.commit, rollout.state, rollout.error)

    def _snapshot(self) -> ClusterSnapshot:
        snapshot = take_snapshot(
            self._router, self._supervisor, self._balancer, self._weights, time.monotonic()
        )
        return dataclasses.replace(snapshot, controller_pid=os.getpid(), epoch=self._gateway.epoch)

    def _publish(self) -> None:
        view = calls.View(
            max_model_len=self._supervisor.max_model_len,
            ttft_slo_ms=self._ttft_slo_ms,
            itl_slo_ms=self._itl_slo_ms,
            has_worker=self._router.has_worker,
            caches_prefixes=self._router.placer.caches_prefixes,
            spans_nodes=self._launcher.nodes_may_change,
            weights=self._weights,
            adapters=self._router.adapters.by_name,
            front_ends=self._front_ends.infos,
        )
        self._front_ends.publish(view)

    def _save(self) -> None:
        if not (self.has_started and (checkpoints := self._checkpoints)):
            return
        supervisor = self._supervisor.record()
        serving = [worker_id for worker_id, slot in supervisor.slots.items() if slot.serving]
        checkpoint = Checkpoint(
            epoch=self._gateway.epoch,
            link_secret=self._ranks.link_secret,
            itl_slo_ms=self._itl_slo_ms,
            revisions=tuple(self._ranks.revisions),
            supervisor=supervisor,
            rollout=self._rollout.record(),
            invitations=tuple(each for worker_id in serving for each in self._gateway.invitations(worker_id)),
        )
        self._fleet.in_background(partial(checkpoints.save, checkpoint, self._router.adapters.record()))

    def _restore(self, checkpoint: Checkpoint) -> None:
        log.info("taking over from an earlier controller")
        self._ranks.link_secret, self._itl_slo_ms = checkpoint.link_secret, checkpoint.itl_slo_ms
        self._ranks.revisions = list(checkpoint.revisions)
        self._supervisor.restore(checkpoint.supervisor)
        self._rollout.restore(checkpoint.rollout)
        for invitation in checkpoint.invitations:
            self._gateway.expect(invitation)

    def _tick(self) -> None:
        now, supervisor = time.monotonic(), self._supervisor
        if self.has_started and not supervisor.awaits_workers:
            self._balancer.tick(now)
            self._rollout.tick(now)
            if self._autoscaler:
                self._resize(self._autoscaler.wanted(self._balancer.busy_workers, supervisor.size, now))
        supervisor.tick(now, replacing=not supervisor.reason_to_give_up)
        self._router.tick(now)
        self._intake.tick()
        self._carry_out()
        self._publish()
        self._save()

    def _resize(self, workers: int) -> None:
        if workers != self._supervisor.size:
            log.info(
                "going to %d worker(s), as the load would keep %.1f busy",
                workers,
                self._balancer.busy_workers,
            )
            self._supervisor.resize(workers)

    # Inputs

    def _on_calls(self, caller: Caller, messages: list[Call]) -> None:
        now = time.monotonic()
        try:
            for call in messages:
                if isinstance(call, calls.RequestCall):
                    self._intake.handle(caller, call, now)
                elif isinstance(call, calls.Describe):
                    caller.send(calls.Outcome(self._snapshot()))
                elif isinstance(call, calls.Change):
                    caller.send(self._try_change(call, now))
                elif not isinstance(call, Heartbeat):
                    self._front_ends.handle(caller, call)
                    if isinstance(call, calls.Introduce):
                        self._publish()
        except Exception as error:
            self._crash(error)
        self._carry_out()

    def _try_change(self, change: calls.Change, now_s: float) -> calls.Outcome:
        try:
            self._change(change, now_s)
        except NoSuchWorkerError as error:
            return calls.Outcome(problem="no_such_worker", message=str(error))
        except NotNowError as error:
            return calls.Outcome(problem="not_now", message=str(error))
        self._tick()
        return calls.Outcome()

    def _change(self, change: calls.Change, now_s: float) -> None:
        match change:
            case calls.AddWorker():
                self._admin.add_worker()
            case calls.DrainWorker(worker_id):
                self._admin.drain_worker(worker_id, now_s)
            case calls.SetRole(worker_id, role):
                self._admin.set_role(worker_id, role, now_s)
            case calls.AddAdapter(name, source, weights):
                self._router.adapters.add(name, source, weights)
            case calls.RemoveAdapter(name):
                self._router.adapters.remove(name)
            case calls.UpdateWeights(name):
                revision = self._ranks.add_revision(change)
                log.info("updating the workers to revision %d, %s", revision, name)
                self._rollout.begin(revision)

    def _on_gone(self, caller: Caller) -> None:
        self._intake.drop(caller)
        self._carry_out()
        self._publish()

    def _on_events(self, worker_id: str, events: list[Event], rank: int) -> None:
        now = time.monotonic()
        try:
            for event in events:
                if type(event) in _FOR_ROUTER:
                    self._router.handle(worker_id, event, now)
                else:
                    self._on_lifecycle_event(worker_id, rank, event, now)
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
            if isinstance(event, Ready):  # A successor would otherwise start this worker again.
                self._save()

    def _on_closed(self, worker_id: str) -> None:
        try:
            self._supervisor.closed(worker_id, time.monotonic())
        except Exception as error:
            self._crash(error)
        self._carry_out()

    async def _tick_forever(self) -> None:
        while True:
            self._tick()
            self._gateway.send_heartbeats()
            await asyncio.sleep(_TICK_S)

    async def _watch_fleet(self) -> None:
        self._break(await self._fleet.watch(asks_for_nodes=self._autoscaler is not None))

    # Outputs

    def _carry_out(self) -> None:
        if self._is_carrying_out:  # A front end in this process has answered an effect with a call.
            return
        self._is_carrying_out = True
        try:
            self._carry_out_orders()
            self._carry_out_effects()
        except Exception as error:  # The effects that had been taken from the outboxes are lost.
            self._crash(error)
        self._is_carrying_out = False

    def _carry_out_orders(self) -> None:
        orders = self._supervisor.take_outbox() + self._balancer.take_outbox() + self._rollout.take_outbox()
        if orders:
            self._publish()
        for order in orders:
            match order:
                case Launch(slot):
                    ranks = self._ranks.for_launch(slot, times_steps=self.timed_steps is not None)
                    self._spawn(self._fleet.launch(slot.worker_id, ranks))
                case End(worker_id):
                    self._gateway.fence(worker_id)
                    self._fleet.end(worker_id)
                case Notice():
                    _log(order)

    def _carry_out_effects(self) -> None:
        while effects := self._router.take_outbox():
            for effect in effects:
                if isinstance(effect, Send):
                    self._gateway.send(effect.worker_id, effect.command)
                elif isinstance(effect, Notice):
                    _log(effect)
                else:
                    self._intake.pass_on(effect)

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
            log.critical("the controller cannot go on after an internal error", exc_info=error)
            self.has_crashed = True
            self._break(f"internal error in the controller: {error!r}")

    def _break(self, reason: str) -> None:
        if not self.broken.done():
            self.broken.set_result(reason)


def _log(notice: Notice, prefix: str = "") -> None:
    log.log(logging.WARNING if notice.warning else logging.INFO, "%s%s", prefix, notice.text)
