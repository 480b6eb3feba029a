"""Runs a workload through the real router, roles, scheduler and hand-off protocol.

Only the model and the wires are stood in for: a step takes what the profile says, a transfer takes
its bytes over the link's speed, and a message takes no time.
"""

import heapq
import math
import random
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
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
from cluster.worker.policy import Input, WorkerPolicy
from engine.models.adapters.weights import InstallAdapterLayer
from engine.scheduling.blocks import BLOCK_SIZE
from engine.scheduling.plan import Plan
from engine.scheduling.request import Request, Sample, Token
from engine.scheduling.sequence import Sequence
from engine.scheduling.tiers.copies import Copy, CopySpeeds, Peer
from kvtransfer.protocol import MIN_LAYER_PIECES, Connect, Disconnect, LinkUp, Transfer, TransferEnded
from twinpool.bench.report import ATTAINMENT, Slos, Summary, Tally
from twinpool.bench.workload import Item, Workload
from twinpool.planning.profiles.profile import Profile
from twinpool.planning.simulation.activity import Activity
from twinpool.planning.simulation.copies import SimulatedCopies
from twinpool.planning.simulation.deployment import Deployment, limits_of
from twinpool.planning.simulation.fast_forward import FastForwardDecodeRole

_SAMPLE = Sample(0)
_ONLY_SHOWN = (Status, PrefillStarted)  # The router decides nothing by them.
_QUICK, _LEARN_EVERY_STEPS = 0.7, 16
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


@dataclass(eq=False)
class _Worker:
    state: WorkerState
    policy: WorkerPolicy
    decode: FastForwardDecodeRole
    profile: Profile
    streams_s: Callable[[int], float]  # A step of decodes, without their contexts.
    stages_free_s: list[float]
    steps: int = 0  # Under way.
    late_steps: int = 0
    alarm_s: float | None = None
    port_free_s: float = 0.0
    transfers: dict[int, deque[tuple[Transfer, float]]] = field(default_factory=dict)  # By link.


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
        self._activity = activity
        self._profile, self._items, self._exact = profile, workload.items, exact
        self._router, self.tally, self._rng = Router(), Tally(slos), random.Random(0)
        self.now_s, self._order = 0.0, count()
        self._agenda: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._clients: dict[int, _Client] = {}  # By handle.
        self._workers: dict[str, _Worker] = {}
        self._stirred: dict[_Worker, None] = {}
        self._shares_text = any(item.block_ids for item in workload.items)
        self._max_model_len, self._quick_s = (
            math.inf,
            _QUICK * (deployment.engine_config.itl_slo_ms or 0) / 1000,
        )
        mean_tokens = sum(workload.mean_tokens)
        coarse = (
            not exact
            and profile.spec.kv_layout.groups == 1
            and profile.spec.kv_layout.group_windows == (None,)
        )
        doublings = int(math.log2(max(1, mean_tokens / _BLOCKS_PER_REQUEST / BLOCK_SIZE))) * coarse
        self._block_size = min(BLOCK_SIZE << doublings, 256 if mean_tokens < _VERY_LONG else 512)
        self._copies, self._free_copies = SimulatedCopies(), deployment.free_copies
        layout = plan_layout(deployment.topology, deployment.nodes, fill=False)
        self._router.placer.config = PlacementConfig(
            ttft_slo_s=(slos.ttft_slo_ms or math.inf) / 1000 - profile.request_s,
            adaptive=layout.adaptive,
            delays_first_token=True,
            prefix_aware=deployment.prefix_aware,
        )
        self.balancer = RoleBalancer(self._router)
        self._refusing, self._connect_s = deployment.early_refusal, 0.0
        for slot in layout.slots:
            self._add_worker(
                slot,
                layout,
                deployment.engine_config,
                (slot.initial_role == "prefill" and prefill_profile) or profile,
            )
        self._settle()
        self._run_until(0.0)
        self._connect_s = _CONNECT_S
        self._at(0.0, self._tick)

    def run(self, stretch: float = 1.0, give_up: bool = False, warm_up: int = 0) -> Summary:
        """Arrivals are `stretch` times as far apart. With `give_up`, it stops once too many have missed.

        The first `warm_up` requests only load the cluster, and are left out of the summary.
        """
        for item in self._items[:warm_up]:
            self._arrive_at(stretch * item.arrival_s, item)
        for client in self._clients.values():
            client.counted = False
        items, self.tally = self._items[warm_up:], Tally(self.tally.slos)
        most_misses = (1 - ATTAINMENT) * len(items) + 1e-6 if give_up else math.inf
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
    def workers(self) -> int:
        return len(self._workers)

    @property
    def requests_in_flight(self) -> int:
        return len(self._clients)

    @property
    def hit_tokens(self) -> Counter[str]:
        return sum(
            (Counter(worker.policy.scheduler.hit_tokens) for worker in self._workers.values()), Counter[str]()
        )

    def after(self, seconds: float, action: Callable[..., None], *arguments: Any) -> None:
        self._at(self.now_s + seconds, action, *arguments)

    def run_while(self, condition: Callable[[], bool]) -> None:
        while condition():
            self._run_until(self._agenda[0][0])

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
        policy = WorkerPolicy(
            role, replace(limits, pool=pool, tiers=tiers), profile.cost_model, FastForwardDecodeRole
        )
        assert isinstance(policy.decode, FastForwardDecodeRole)
        ready = Ready(pool.kv_blocks, longest, "", 0, "", policy.capacity, links)
        if policy.scheduler.tiers:
            self._copies.stores[slot.worker_id] = policy.scheduler.tiers
            ready = replace(
                ready, peer=Peer((slot.worker_id,), (), profile.parallel), parallel=profile.parallel
            )
        state = WorkerState(slot.worker_id, slot.initial_role, ready, slot.node.id if slot.node else "")
        streams_s = cache(lambda streams: profile.prices.step_s(streams, streams, 0, 0))
        worker = self._workers[state.id] = _Worker(
            state, policy, policy.decode, profile, streams_s, [0.0] * profile.parallel.pipeline
        )
        policy.decode.on_wake = lambda sequence, tokens: self._woken(worker, sequence, tokens)
        self._router.add_worker(state)
        if self._activity:
            self._activity.add_worker(state.id)

    # Time

    def _at(self, when_s: float, action: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._agenda, (when_s, next(self._order), action, arguments))

    def _run_until(self, end_s: float) -> None:
        agenda = self._agenda
        while agenda and agenda[0][0] <= end_s and (self._clients or end_s < math.inf):
            self.now_s, _, action, arguments = heapq.heappop(agenda)
            action(*arguments)
            if self._stirred:
                self._settle()

    def _tick(self) -> None:
        if self._router.placer.config.adaptive:
            self.balancer.tick(self.now_s)
        self._router.tick(self.now_s)
        self._settle()
        self._at(self.now_s + _TICK_S, self._tick)

    def _settle(self) -> None:
        """Passes messages until none is left, and starts a step wherever there is work and none runs."""
        while True:
            for effect in self._router.take_outbox():
                if isinstance(effect, Send):
                    self._command(self._workers[effect.worker_id], effect.command)
                elif isinstance(effect, Deliver) and isinstance(effect.item, Token):
                    self._deliver(effect.handle, effect.item)
            if not self._stirred:
                return
            stirred, self._stirred = self._stirred, {}
            for worker in stirred:
                for _ in range(len(worker.stages_free_s) - worker.steps):
                    self._start_step(worker)
                self._flush(worker)

    # Clients

    def _arrive_at(self, when_s: float, item: Item) -> None:
        self._run_until(when_s)
        self.now_s = when_s
        self.send(item)

    def _submit(self, client: _Client, may_refuse: bool) -> str | None:
        """Returns why not, if it did not."""
        item = client.item
        if item.input_tokens + item.output_tokens > self._max_model_len:
            return "longer than the context"
        prompt = (
            np.array(item.block_ids, object).repeat(item.block_lengths()).tolist() if item.block_ids else []
        )
        prompt += [_OWN_TOKENS + next(self._order) % _OWN_TOKENS] * (item.input_tokens - len(prompt))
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

    def _command(self, worker: _Worker, command: Command) -> None:
        if isinstance(command, Connect):
            up_s = self.now_s + self._connect_s
            self._at(up_s, self._router.handle, worker.state.id, LinkUp(command.link_id), up_s)
        elif not isinstance(command, Disconnect | Heartbeat | LeaderAddress | InstallAdapterLayer):
            self._tell(worker, command)

    def _tell(self, worker: _Worker, message: Input) -> None:
        worker.policy.handle(message, self.now_s)
        self._stirred[worker] = None

    def _flush(self, worker: _Worker) -> None:
        for item in worker.policy.take_outbox():
            if isinstance(item, Transfer):
                self._transfer(worker, item)
            elif isinstance(item, Copy):
                ends_s, ended = self._copies.start(worker.state.id, item, self.now_s)
                self._at(ends_s, self._tell, worker, ended)
            elif not isinstance(item, _ONLY_SHOWN):
                self._router.handle(worker.state.id, item, self.now_s)

    def _start_step(self, worker: _Worker) -> None:
        policy, decode = worker.policy, worker.decode
        if self._coast_on(worker):
            return
        plan = policy.plan(self.now_s)
        sequences = tokens = len(decode.fast_forwarding)
        if not plan and not sequences:
            if (deadline_s := policy.next_deadline_s) and (
                worker.alarm_s is None or deadline_s < worker.alarm_s
            ):
                worker.alarm_s = deadline_s
                self._at(deadline_s, self._alarm, worker)
            return
        context, pairs = decode.context_tokens, float(decode.context_tokens)
        for chunk in plan:
            size = len(chunk.token_ids)
            tokens, context = tokens + size, context + chunk.position + size
            pairs += size * (chunk.position + (size + 1) / 2)
        self._run_step(
            worker, plan, worker.profile.prices.step_s(sequences + len(plan), tokens, context, pairs)
        )

    def _coast_on(self, worker: _Worker) -> bool:
        decode = worker.decode
        if not (worker.policy.prefill.is_idle and decode.continue_fast_forward()):
            return False
        prices = worker.profile.prices
        self._run_step(
            worker,
            [],
            worker.streams_s(len(decode.fast_forwarding))
            + (prices.context_s + prices.pair_s) * decode.context_tokens,
        )
        return True

    def _run_step(self, worker: _Worker, plan: Plan, step_s: float) -> None:
        if self._profile.measured:
            step_s *= self._rng.choice(self._profile.noise)
        ends_s, free_s = self.now_s, worker.stages_free_s
        for stage in range(len(free_s)):
            free_s[stage] = ends_s = max(ends_s, free_s[stage]) + step_s / len(free_s)
        if self._activity:
            stage_s, has_prefill = step_s / len(free_s), any(len(chunk.token_ids) > 1 for chunk in plan)
            self._activity.add_step(worker.state.id, ends_s - stage_s, stage_s, has_prefill)
        worker.steps += 1
        worker.decode.step += 1
        heapq.heappush(self._agenda, (ends_s, next(self._order), self._end_step, (worker, plan, step_s)))

    def _end_step(self, worker: _Worker, plan: Plan, step_s: float) -> None:
        policy, decode = worker.policy, worker.decode
        worker.steps -= 1
        if streams := len(decode.fast_forwarding):
            worker.late_steps += self.tally.add_itl(step_s, streams)
            worker.state.load_tokens += streams
        if not plan:
            # Far under the ITL SLO, a step's time tells the worker little that the last one's did not.
            if step_s > self._quick_s or not decode.step % _LEARN_EVERY_STEPS:
                policy.scheduler.budget.open(streams, decode.context_tokens)
                policy.learn_from(policy.scheduler.budget.spent(), step_s)
            if not self._coast_on(worker):
                self._stirred[worker] = None
            return
        sampled = {chunk.request_id for chunk in plan if chunk.sampling}
        policy.commit([_SAMPLE] * len(sampled), step_s, self.now_s)
        for sequence in [each for each in decode.running if each.id in sampled]:
            if not self._exact and len(worker.stages_free_s) == 1 and decode.fast_forward(sequence):
                self._clients[sequence.request.arrival].late_tokens -= worker.late_steps
        self._stirred[worker] = None

    def _woken(self, worker: _Worker, sequence: Sequence, tokens: int) -> None:
        client = self._clients[sequence.request.arrival]
        client.late_tokens += worker.late_steps
        if tokens:  # The last of them came with the step that has just ended.
            client.last_token_s = self.now_s
        worker.state.load_tokens -= tokens
        self._router.count_tokens(sequence.id, tokens)

    def _alarm(self, worker: _Worker) -> None:
        worker.alarm_s, self._stirred[worker] = None, None

    # Links

    def _transfer(self, worker: _Worker, transfer: Transfer) -> None:
        link = self._router.links.get(transfer.link_id)
        assert link, "no link is cut in a simulation"
        sender = self._workers[link.sender]
        queue = sender.transfers.setdefault(link.id, deque())
        if worker is sender:
            queue.append((transfer, worker.stages_free_s[-1] if transfer.during_step else 0.0))
            self._tell(self._workers[link.receiver], transfer.announce)
            return
        sent, written_s = queue.popleft()
        tokens = len(sent.blocks) * self._block_size // self._profile.spec.kv_layout.token_groups
        size_bytes = tokens * self._profile.kv_bytes_per_token
        routes = min(end.profile.parallel.ranks for end in (sender, worker))
        moving_s = size_bytes / (routes * self._profile.link_bytes_per_s)
        for end in (sender, worker):
            end.port_free_s = max(end.port_free_s, self.now_s) + moving_s
        ends_s = max(sender.port_free_s, worker.port_free_s, written_s + moving_s / MIN_LAYER_PIECES)
        self._at(ends_s, self._end_transfer, (sender, worker), TransferEnded(sent.request_id, size_bytes))

    def _end_transfer(self, ends: tuple[_Worker, _Worker], ended: TransferEnded) -> None:
        for worker in ends:
            self._tell(worker, ended)
