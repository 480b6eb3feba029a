"""Runs a workload through the real router, roles, scheduler and hand-off protocol.

Only the model and the wires are stood in for: a step takes what the profile says, a transfer takes
its bytes over the link's speed, and a message takes no time.
"""

import math
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np

from cluster.control.layout import Layout, WorkerSlot, plan_layout
from cluster.control.role_balancer import RoleBalancer
from cluster.protocol.messages import Command, Heartbeat, LeaderAddress, PrefillStarted, Ready, Status
from cluster.protocol.worker_config import EngineConfig
from cluster.routing.dispatch import Deliver, Send
from cluster.routing.placement import PlacementConfig
from cluster.routing.router import Router
from cluster.routing.workers import WorkerState
from cluster.timeline import Timeline
from engine.models.adapters.weights import InstallAdapterLayer
from engine.scheduling.blocks import BLOCK_SIZE
from engine.scheduling.request import Request, Token
from engine.scheduling.sequence import Sequence
from engine.scheduling.tiers.copies import Copy, CopySpeeds, Peer
from kvtransfer.protocol import Connect, Disconnect, LinkUp, Transfer
from twinpool.bench.report import Slos, Summary, Tally
from twinpool.bench.workload import Item, Workload
from twinpool.planning.profiles.profile import Profile
from twinpool.planning.simulation.activity import Activity
from twinpool.planning.simulation.clock import Clock
from twinpool.planning.simulation.copies import SimulatedCopies
from twinpool.planning.simulation.deployment import Deployment, limits_of
from twinpool.planning.simulation.links import SimulatedLinks
from twinpool.planning.simulation.worker import SimulatedWorker, Surroundings

_ONLY_SHOWN = (Status, PrefillStarted)  # The router decides nothing by them.
_BLOCKS_PER_REQUEST = 10  # At least, on average. Long requests get larger blocks, which are quicker to count.
_VERY_LONG = 50_000
_TICK_S, _CONNECT_S = 0.25, 1.0  # The latter for a link that is made after the start.
_OWN_TOKENS = 1 << 31  # Ids from here stand for text that no other prompt has.


@dataclass(slots=True)
class _Client:
    item: Item
    arrived_s: float
    first_token_s: float = 0.0
    last_token_s: float = 0.0
    late_tokens: int = 0
    counted: bool = True  # Not if it came to warm the cluster up.
    on_end: Callable[[], None] | None = None


class Simulation:
    """`exact` gives up both shortcuts: fast-forwarding, and blocks larger than the real ones.

    `prefill_profile` is for a prefill pool of another shape. `activity` is told of every step.
    """

    def __init__(
        self,
        profile: Profile,
        deployment: Deployment,
        workload: Workload,
        slos: Slos,
        exact: bool = False,
        prefill_profile: Profile | None = None,
        activity: Activity | None = None,
    ) -> None:
        self._profile, self._items = profile, workload.items
        self._router, self.tally, self._clock, self._texts = Router(), Tally(slos), Clock(), count()
        self._clients: dict[int, _Client] = {}  # By handle.
        self._workers: dict[str, SimulatedWorker] = {}
        self._world = Surroundings(
            self._clock, random.Random(0), activity, {}, exact, self._set_aside, self._stepped, self._woken
        )
        self._shares_text = any(item.block_ids for item in workload.items)
        self._max_model_len = math.inf
        mean_tokens = sum(workload.mean_tokens)
        coarse = (
            not exact
            and profile.spec.kv_layout.groups == 1
            and profile.spec.kv_layout.group_windows == (None,)
        )
        doublings = int(math.log2(max(1, mean_tokens / _BLOCKS_PER_REQUEST / BLOCK_SIZE))) * coarse
        self._block_size = min(BLOCK_SIZE << doublings, 256 if mean_tokens < _VERY_LONG else 512)
        self._links = SimulatedLinks(self._clock, profile, self._block_size)
        self._copies, self._free_copies = SimulatedCopies(), deployment.free_copies
        layout = plan_layout(deployment.topology, deployment.nodes, fill=False)
        self._router.placer.config = PlacementConfig(
            ttft_slo_s=(slos.ttft_slo_ms or math.inf) / 1000 - profile.request_s,
            adaptive=layout.adaptive,
            delays_first_token=True,
            prefix_aware=deployment.prefix_aware,
        )
        self.balancer = RoleBalancer(self._router, deployment.topology.starts_at_a_given_split)
        self._refusing, self._connect_s = deployment.early_refusal, 0.0
        for slot in layout.slots:
            self._add_worker(
                slot,
                layout,
                deployment.engine_config,
                (slot.initial_role == "prefill" and prefill_profile) or profile,
            )
        self._settle()
        self._clock.at(0.0, self._tick)
        self._run_until(0.0)
        self._connect_s = _CONNECT_S

    def run(self, stretch: float = 1.0, give_up: bool = False, warm_up: int = 0) -> Summary:
        """Arrivals are `stretch` times as far apart. With `give_up`, it stops once too many have missed.

        The first `warm_up` requests only load the cluster, and are left out of the summary.
        """
        for item in self._items[:warm_up]:
            self._arrive_at(stretch * item.arrival_s, item)
        for client in self._clients.values():
            client.counted = False
        items, self.tally = self._items[warm_up:], Tally(self.tally.slos)
        most_misses = (1 - self.tally.slos.attainment) * len(items) + 1e-6 if give_up else math.inf
        for item in items:
            self._arrive_at(stretch * item.arrival_s, item)
            if self.tally.missed > most_misses:
                self.tally.errors["not simulated"] = len(items) - self.tally.met - self.tally.missed
                break
        else:
            self._run_until(math.inf)
        return self.tally.summary(self.now_s - stretch * items[0].arrival_s)

    # For a closed loop

    @property
    def now_s(self) -> float:
        return self._clock.now_s

    @property
    def workers(self) -> int:
        return len(self._workers)

    @property
    def requests_in_flight(self) -> int:
        return len(self._clients)

    @property
    def hit_tokens(self) -> Counter[str]:
        ranks = (rank for worker in self._workers.values() for rank in worker.ranks)
        return sum((Counter(rank.scheduler.hit_tokens) for rank in ranks), Counter[str]())

    def after(self, seconds: float, action: Callable[..., None], *arguments: Any) -> None:
        self._clock.at(self.now_s + seconds, action, *arguments)

    def run_while(self, condition: Callable[[], bool]) -> None:
        while condition():
            self._run_until(self._clock.next_s)

    def send(
        self,
        item: Item,
        counted: bool = True,
        on_end: Callable[[], None] | None = None,
        may_refuse: bool = True,
    ) -> None:
        if why_not := self._submit(
            _Client(item, self.now_s - self._profile.request_s, counted=counted, on_end=on_end), may_refuse
        ):
            self.tally.errors[why_not] += counted
            if on_end:
                self.after(_TICK_S, on_end)
        self._settle()

    def _add_worker(
        self, slot: WorkerSlot, layout: Layout, engine_config: EngineConfig, profile: Profile
    ) -> None:
        role, links = layout.role_for_limits(slot), layout.max_links(slot)
        limits, longest = limits_of(profile, engine_config, role)
        pool = replace(
            limits.pool,
            block_size=self._block_size,
            kv_blocks=limits.pool.kv_blocks * BLOCK_SIZE // self._block_size,
            prefix_caching=limits.pool.prefix_caching and self._shares_text,
        )
        fits = math.inf if any(pool.group_windows) else pool.kv_tokens
        self._max_model_len = min(self._max_model_len, longest, fits)
        tiers = limits.tiers if pool.prefix_caching else None
        tiers = replace(tiers, speeds=CopySpeeds()) if tiers and self._free_copies else tiers
        tiers = tiers and tiers.with_larger_blocks(self._block_size // BLOCK_SIZE)
        worker = SimulatedWorker(
            slot.worker_id, role, replace(limits, pool=pool, tiers=tiers), profile, self._world
        )
        self._workers[worker.id] = worker
        ready = Ready(len(worker.ranks) * pool.kv_blocks, longest, "", 0, "", worker.policy.capacity, links)
        if store := worker.ranks[0].scheduler.tiers:
            self._copies.stores[worker.id] = store
            ready = replace(ready, peer=Peer((worker.id,), (), profile.parallel), parallel=profile.parallel)
        self._router.add_worker(
            WorkerState(worker.id, slot.initial_role, ready, slot.node.id if slot.node else "")
        )
        if self._world.activity:
            self._world.activity.add_worker(worker.id)

    # Time

    def _run_until(self, end_s: float) -> None:
        clock, stirred = self._clock, self._world.stirred
        while clock.next_s <= end_s and (self._clients or end_s < math.inf):
            clock.run_next()
            if stirred:
                self._settle()

    def _tick(self) -> None:
        if self._router.placer.config.adaptive:
            self.balancer.tick(self.now_s)
        self._router.tick(self.now_s)
        self._settle()
        self._clock.at(self.now_s + _TICK_S, self._tick)

    def _settle(self) -> None:
        """Passes messages until none is left, and starts a step wherever there is work and none runs."""
        while True:
            for effect in self._router.take_outbox():
                if isinstance(effect, Send):
                    self._command(self._workers[effect.worker_id], effect.command)
                elif isinstance(effect, Deliver) and isinstance(effect.item, Token):
                    self._deliver(effect.handle, effect.item)
            if not (stirred := list(self._world.stirred)):
                return
            self._world.stirred.clear()
            for worker in stirred:
                worker.start_steps()
                self._flush(worker)

    # Clients

    def _arrive_at(self, when_s: float, item: Item) -> None:
        self._run_until(when_s)
        self._clock.now_s = when_s
        self.send(item)

    def _submit(self, client: _Client, may_refuse: bool) -> str | None:
        """Returns why not, if it did not."""
        item = client.item
        if item.input_tokens + item.output_tokens > self._max_model_len:
            return "longer than the context"
        prompt = (
            np.array(item.block_ids, object).repeat(item.block_lengths()).tolist() if item.block_ids else []
        )
        prompt += [_OWN_TOKENS + next(self._texts) % _OWN_TOKENS] * (item.input_tokens - len(prompt))
        request = Request(tuple(prompt), item.output_tokens, session=item.session.encode())
        placement = self._router.placer.choose(request)
        if self._refusing and may_refuse and placement and placement.too_late:
            self._router.refuse(placement)
            return "refused"
        self._clients[self._router.submit(request, Timeline(self.now_s), placement)] = client
        return None

    def _deliver(self, handle: int, token: Token) -> None:
        client = self._clients[handle]
        if client.first_token_s:
            client.late_tokens += self.tally.add_itl(self.now_s - client.last_token_s)
        else:
            client.first_token_s = self.now_s
            self.tally.cached_tokens += token.cached_tokens if client.counted else 0
        client.last_token_s = self.now_s
        if token.finish_reason and client.on_end:
            self.after(0.0, client.on_end)
        if token.finish_reason and self._clients.pop(handle).counted:
            item, arrived_s = client.item, client.arrived_s
            times_s = (client.first_token_s - arrived_s, self.now_s - arrived_s)
            self.tally.add_request(*times_s, item.input_tokens, item.output_tokens, client.late_tokens)

    # Workers

    def _command(self, worker: SimulatedWorker, command: Command) -> None:
        if isinstance(command, Connect):
            up_s = self.now_s + self._connect_s
            self._clock.at(up_s, self._router.handle, worker.id, LinkUp(command.link_id), up_s)
        elif not isinstance(command, Disconnect | Heartbeat | LeaderAddress | InstallAdapterLayer):
            worker.tell(command)

    def _flush(self, worker: SimulatedWorker) -> None:
        for item in worker.policy.take_outbox():
            if isinstance(item, Transfer):
                link = self._router.links.get(item.link_id)
                assert link, "no link is cut in a simulation"
                start = self._links.send if worker.id == link.sender else self._links.receive
                start(self._workers[link.sender], self._workers[link.receiver], item)
            elif isinstance(item, Copy):
                ends_s, ended = self._copies.start(worker.id, item, self.now_s)
                self._clock.at(ends_s, worker.tell, ended)
            elif not isinstance(item, _ONLY_SHOWN):
                self._router.handle(worker.id, item, self._clock.now_s)

    # Streams that are fast-forwarded

    def _set_aside(self, worker: SimulatedWorker, sequence: Sequence) -> None:
        self._clients[sequence.request.arrival].late_tokens -= worker.late_steps

    def _stepped(self, worker: SimulatedWorker, step_s: float, streams: int) -> None:
        worker.late_steps += self.tally.add_itl(step_s, streams)
        self._router.workers[worker.id].load_tokens += streams

    def _woken(self, worker: SimulatedWorker, sequence: Sequence, tokens: int) -> None:
        client = self._clients[sequence.request.arrival]
        client.late_tokens += worker.late_steps
        if tokens:  # The last of them came with the step that has just ended.
            client.last_token_s = self.now_s
        self._router.workers[worker.id].load_tokens -= tokens
        self._router.count_tokens(sequence.id, tokens)
