"""The real router and worker policies, with every message, step and transfer in a random order.

Burying a dead worker, replacing it and a client reading again come after random delays.

The model is a stand-in with real memory: a KV slot holds a hash of the tokens up to its own, and
each step checks every slot that attention would read. A block that is freed early, shared wrongly
or overwritten by a late transfer therefore fails at once.
"""

from collections import Counter, defaultdict, deque
from dataclasses import replace
from itertools import accumulate
from operator import attrgetter

from cluster.protocol.messages import Ready
from cluster.routing.dispatch import Deliver, Fail, Send
from cluster.routing.placement import PlacementConfig
from cluster.routing.prefix_index import ANYWHERE
from cluster.routing.router import Router
from cluster.routing.workers import WorkerState
from cluster.timeline import Timeline
from cluster.worker.policy import WorkerPolicy
from engine.distributed.parallel import WHOLE
from engine.scheduling.blocks import BLOCK_SIZE
from engine.scheduling.plan import PENDING
from engine.scheduling.request import PromptScores, Sample
from engine.scheduling.tiers.copies import Copy, Peer
from kvtransfer.protocol import Connect, Disconnect, LinkDown, LinkUp, Transfer, TransferEnded
from tests.support.policy import COST
from tests.support.simulated_tiers import SimulatedTiers

VOCABULARY = 50
POISON = b"poison"  # The cache salt of a request that kills the worker which draws its last token.
CONSTRAINED = b"x"  # That of one whose grammar's mask is sometimes late, so that a step gives no token.
COPYING = (
    b"copying"  # That of one whose tokens mostly repeat those three before, so that they can be guessed.
)


def prefix_hashes(tokens, salt):
    return list(accumulate(tokens, lambda before, token: hash((before, token)), initial=len(salt)))[1:]


def next_token(tokens, hashed, salt):
    return tokens[-3:][0] if salt == COPYING and hashed % 8 else hashed % VOCABULARY


def expected_output(request):
    tokens = list(request.prompt)
    while len(tokens) < len(request.prompt) + request.max_tokens:
        tokens.append(next_token(tokens, prefix_hashes(tokens, request.cache_salt)[-1], request.cache_salt))
        if tokens[-1] in request.stop_token_ids:
            break
    return tokens[len(request.prompt) :]


class SimulatedWorker:
    def __init__(self, id, role, limits, depth):
        self.id, self.limits, self.depth = id, limits, depth
        self.policy = WorkerPolicy(role, limits, COST)
        self.memory = [[None] * BLOCK_SIZE for _ in range(limits.pool.kv_blocks)]
        self.draft_memory = defaultdict(dict)  # By block, and then by slot.
        self.inbox, self.outbox = deque(), deque()
        self.transfers = defaultdict(deque)  # By link.
        self.announces = {}  # By link that it sends on: those that the receiver has yet to get.
        self.steps, self.awake, self.ran_out_of_memory = deque(), False, False
        self.failed_steps = []
        self.missed_a_mask = []
        self.frozen = self.poisoned = False
        self.tiers = None
        self.admitted, self.drawn, self.written_by = [], {}, {}
        admit = self.policy.scheduler.admit

        def record_admission(sequence, *args, **kwargs):
            if sequence not in self.admitted:
                self.admitted.append(sequence)
            return admit(sequence, *args, **kwargs)

        self.policy.scheduler.admit = record_admission

    def handle(self, message, now):
        self.policy.handle(message, now)
        self.awake = True
        self.flush()

    def flush(self):
        for item in self.policy.take_outbox():
            if isinstance(item, Copy):
                self.tiers.start(item)
                continue
            if isinstance(item, Transfer):
                self.written_by[id(item)] = self.steps[-1] if item.during_step else None
                if item.link_id in self.announces:
                    self.announces[item.link_id].append(item.announce)
            (self.transfers[item.link_id] if isinstance(item, Transfer) else self.outbox).append(item)
        self.check_blocks_are_conserved()

    def run_draft_step(self):
        """A draft model that is right three times in four, and checks its own KV. False if it has no step."""
        if not (plan := self.policy.plan_draft_step()):
            return False
        draft_model, samples = self.policy.draft_model, []
        for follower, chunk in draft_model._running:
            tokens = [*follower.own.tokens, *(each.token_id for each in follower.drafts)]
            salt, end = follower.own.request.cache_salt, chunk.position + len(chunk.token_ids)
            assert tokens[chunk.position : end] == chunk.token_ids
            hashes, (table,) = prefix_hashes(tokens, salt), chunk.block_tables
            window = self.limits.draft.pool.group_windows[0] or end
            for position in range(chunk.position, end):
                self.draft_memory[table[position // BLOCK_SIZE]][position % BLOCK_SIZE] = hashes[position]
            for position in range(max(0, chunk.position + 1 - window), end):
                stored = self.draft_memory[table[position // BLOCK_SIZE]][position % BLOCK_SIZE]
                assert stored == hashes[position], "the draft model read KV that is not this sequence's"
            if chunk.sampling:
                samples.append(
                    Sample(next_token(tokens, hashes[-1], salt) if hashes[-1] // 64 % 4 else 0, -0.2)
                )
        assert len({chunk.batch_slot for chunk in plan}) == len(plan)
        draft_model.commit(samples, draft_model.predicted_s)
        return True

    def start_step(self, now):
        if not self.steps and self.run_draft_step():
            return
        streams = [
            each
            for each in self.policy.decode.running
            if each.remaining_tokens <= 1 and each.computed_tokens + 1 < each.final_length and not each.loads
        ]
        preemptions = self.policy.decode.preemptions
        first = min(
            (each for each in self.admitted if each.admitted), key=attrgetter("priority_key"), default=None
        )
        plan = self.policy.plan(now)
        self.awake = bool(plan)
        if plan or not self.steps:  # A step may wait for the one before it, and then has them all.
            self.check_plan(plan, streams, first, self.policy.decode.preemptions - preemptions)
        if plan:
            self.steps.append(plan)
        self.flush()

    def end_step(self, now, slowdown, masks_are_late=False):
        plan, drawn = self.steps.popleft(), []
        for chunk in plan:
            sequence = next(
                each for each in reversed(self.admitted) if each.block_tables is chunk.block_tables
            )
            end = chunk.position + len(chunk.token_ids)
            tokens = sequence.tokens[: chunk.position]
            tokens += [self.drawn[chunk.request_id] if each == PENDING else each for each in chunk.token_ids]
            hashes = prefix_hashes(tokens, sequence.request.cache_salt)
            self.attend(chunk, hashes)
            if scoring := chunk.scoring:
                scores = tuple(map(Sample, scoring.token_ids, map(float, hashes[chunk.position :])))
                self.outbox.append(PromptScores(chunk.request_id, chunk.position + 1, scores))
            if sequence.request.cache_salt == POISON and end + 1 == sequence.final_length:
                self.frozen = self.poisoned = True
                return
            if chunk.sampling and masks_are_late and sequence.request.cache_salt == CONSTRAINED:
                drawn += [(chunk.request_id, PENDING)] * chunk.samples
                self.missed_a_mask.append(sequence)
            elif chunk.sampling:
                for last in range(end - chunk.samples, end):
                    token_id = next_token(tokens[: last + 1], hashes[last], sequence.request.cache_salt)
                    drawn.append((chunk.request_id, token_id))
        seconds = COST.shape_s([(chunk.position, len(chunk.token_ids)) for chunk in plan])
        self.drawn, self.awake = dict(drawn), True
        self.policy.commit([Sample(token_id) for _, token_id in drawn], slowdown * seconds, now)
        self.flush()

    def attend(self, chunk, hashes):
        end = chunk.position + len(chunk.token_ids)
        pool = self.limits.pool
        self.advance_states(chunk, hashes[chunk.position - 1], hashes[end - 1])
        groups = zip(chunk.block_tables, pool.group_windows, strict=False)
        for group, (table, window) in enumerate(groups):
            for position in range(chunk.position, end):
                self.memory[table[position // BLOCK_SIZE]][position % BLOCK_SIZE] = hashes[position] + group
            for position in range(max(0, chunk.position + 1 - (window or end)), end):
                stored = self.memory[table[position // BLOCK_SIZE]][position % BLOCK_SIZE]
                assert stored == hashes[position] + group, "attention read KV that is not this sequence's"

    def advance_states(self, chunk, before, after):
        """Each block of a state holds the hash of the tokens so far, and its own place in the state."""
        pool, (read, written) = self.limits.pool, chunk.state_entries
        for group, table in enumerate(chunk.block_tables[len(pool.group_windows) :]):
            for index in range(pool.state_blocks):
                if chunk.position:
                    stored = self.memory[table[read + index]]
                    assert stored == [(before, group, index)] * BLOCK_SIZE, "a step read another state"
                self.memory[table[written + index]] = [(after, group, index)] * BLOCK_SIZE

    def run_out_of_memory(self):
        """The newest step fails to launch. The one before it still ends."""
        if len(self.steps) == 2:
            self.end_step(0, 1)
        if self.frozen:
            return
        self.failed_steps.append(self.steps.pop())
        pool = self.limits.pool
        for chunk in self.failed_steps[-1]:
            for table in chunk.block_tables[len(pool.group_windows) :]:
                self.memory[table[chunk.state_entries[1]]] = ["half-advanced"] * BLOCK_SIZE
        self.policy.out_of_memory()
        self.awake = self.ran_out_of_memory = True
        self.flush()

    def can_send(self, transfer):
        return not any(step is self.written_by.get(id(transfer)) for step in self.steps)

    def read(self, transfer, block):
        """A failed step lets its transfer go at once, whether or not the blocks are written."""
        failed = any(step is self.written_by[id(transfer)] for step in self.failed_steps)
        return ["unwritten"] * BLOCK_SIZE if failed else list(self.memory[block])

    def check_plan(self, plan, streams, first, preempted):
        step, pool, prefill = self.limits.step, self.limits.pool, self.limits.prefill
        sizes = Counter()
        for chunk in plan:
            sizes.update({chunk.request_id: len(chunk.token_ids) - chunk.draft_tokens})
        drafts = [chunk.draft_tokens for chunk in plan]
        assert all(chunk.token_ids for chunk in plan)
        assert len(sizes) == len(plan) or pool.state_groups  # A snapshot cuts a chunk.
        assert max(drafts, default=0) <= step.speculative_tokens
        assert sum(sizes.values()) + sum(drafts) <= step.max_num_batched_tokens
        assert sum(size for size in sizes.values() if size > 1) <= step.max_batch_prefill_tokens
        stalled = sum(stream.id not in sizes for stream in streams)
        awaits_transfer = self.policy.scheduler.will_free_blocks and not self.policy.scheduler.kv.pool.free
        if step.stages == 1 and not awaits_transfer:
            assert stalled <= preempted, "a stream was stalled"
            assert first not in streams or first.id in sizes, "the first in rank did not advance"
        assert step.stages == 1 or all(chunk.token_ids != [PENDING] for chunk in plan)
        assert not (preempted and pool.kv_admission == "reserve")
        # A prompt that missed its mask was prefilled whole. It runs its last token again only to sample.
        partial = [
            each
            for each in self.policy.prefill.running
            if each.remaining_tokens > (each in self.missed_a_mask)
        ]
        assert len(partial) <= prefill.max_num_partial_prefills
        assert (
            sum(each in self.policy.prefill._long.running for each in partial)
            <= prefill.max_long_partial_prefills
        )
        assert step.chunking or self.ran_out_of_memory or not partial
        assert self.policy.scheduler.num_admitted <= pool.max_num_seqs

    def check_blocks_are_conserved(self):
        scheduler, pool = self.policy.scheduler, self.limits.pool
        holding = [each for each in self.admitted if each.admitted or each.pins]
        live = [
            (table[first:], window)
            for each in holding
            for table, first, window in zip(
                each.block_tables,
                each.first_blocks,
                pool.group_windows + (None,) * pool.state_groups,
                strict=True,
            )
        ]
        users = Counter(block for blocks, _ in live for block in blocks)
        users.update(self.tiers.pool_blocks if self.tiers else ())
        assert len({each.batch_slot for each in holding}) == len(holding)
        assert users == {block: count for block, count in enumerate(scheduler.kv.pool._users) if count}
        assert scheduler.kv.pool.in_use == len(users) and scheduler.num_admitted == len(holding)
        assert scheduler.num_releasing == sum(not each.admitted for each in holding)
        in_transfer = {block for queue in self.transfers.values() for each in queue for block in each.blocks}
        assert in_transfer <= set(users), "a block was freed under a transfer"
        reserves_whole_length = pool.kv_admission == "reserve" and pool.prefix_caching
        for blocks, window in live:
            if window and not reserves_whole_length:
                bound = BLOCK_SIZE + 2 * max(window, self.limits.step.max_batch_prefill_tokens)
                assert len(blocks) * BLOCK_SIZE <= bound


class Simulation:
    def __init__(self, rng, roles, limits, adaptive=False):
        self.rng, self.now, self.router = rng, 0.0, Router()
        self.router.placer.config = (
            PlacementConfig(rng.choice([0.1, 5, 1000]), True, True) if adaptive else PlacementConfig()
        )
        self.adaptive = adaptive
        self.limits, self.max_links, self.workers = limits, rng.choice([1, 8, 8]), {}
        self.empty_seats = {f"{role}-{n}" for n, role in enumerate(roles)}
        self.disks = defaultdict(dict)  # By worker id.
        self.copy_outcomes = set()
        self.ends, self.broken = defaultdict(dict), set()  # By link.
        self.requests, self.outputs, self.finished, self.cancelled = {}, defaultdict(list), set(), set()
        self.scores, self.failed, self.paused, self.excused = defaultdict(list), set(), set(), set()
        self.settle()

    def submit(self, request):
        self.requests[self.router.submit(request, Timeline(self.now))] = request

    def cancel_one(self):
        self._carry_out()
        if live := sorted(self.requests.keys() - self.finished - self.failed):
            self.cancelled.add(handle := self.rng.choice(live))
            self.cancel(handle)

    def cancel(self, handle):
        self.router.cancel(handle)

    def pause(self, handle, is_paused):
        self.router.pause(handle) if is_paused else self.router.unpause(handle)

    def client_handle(self, tracked):
        return tracked.handle

    def more_actions(self):
        """What else could happen: soon, and after a delay."""
        return [], []

    def pause_one(self):
        if self.requests:
            self.paused.add(handle := self.rng.choice(sorted(self.requests)))
            self.pause(handle, True)

    def pass_time(self, seconds):
        self.now += seconds
        self.router.tick(self.now)
        for worker in self.workers.values():
            worker.awake |= (worker.policy.next_deadline_s or float("inf")) <= self.now

    def break_link(self):
        if whole := sorted(self.ends.keys() - self.broken):
            self.broken.add(link := self.rng.choice(whole))
            self.rng.choice(list(self.ends[link].values())).outbox.append(LinkDown(link, "cut"))

    def kill_worker(self):
        """Its peers find out at once, and the router some time later."""
        if worker := self.freeze_worker():
            self._break_links_of(worker)

    def freeze_worker(self):
        if worker := self._any_worker():
            worker.frozen = True
        return worker

    def drain_worker(self):
        if worker := self._any_worker():
            self.router.drain_worker(worker.id)

    def change_role(self):
        if worker := self._any_worker():
            is_prefill = self.router.workers[worker.id].role == "prefill"
            self.router.set_role(worker.id, "decode" if is_prefill else "prefill")

    def _any_worker(self):
        return self.rng.choice(list(self.workers.values())) if self.workers else None

    def _break_links_of(self, worker):
        self.broken |= {link for link, ends in self.ends.items() if worker in ends.values()}

    def _bury(self, worker):
        self._carry_out()
        self._break_links_of(self.workers.pop(worker.id))
        self.empty_seats.add(worker.id)
        trial = self.router._quarantine.trial
        if trial and trial.suspect and trial.worker.id == worker.id:
            assert self.router._requests.on_workers([worker.id]) == [trial.suspect], "a suspect was not alone"
            if not worker.poisoned:  # A third death that the test itself caused.
                self.excused.add(self.client_handle(trial.suspect))
        self.router.remove_workers([worker.id])

    def _launch(self, worker_id):
        self.empty_seats.remove(worker_id)
        role = worker_id.split("-")[0]
        self.workers[worker_id] = worker = SimulatedWorker(
            worker_id,
            "colocated" if self.adaptive else role,
            self.limits,
            self.limits.step.stages if self.limits.step.stages > 1 else self.rng.choice([1, 2]),
        )
        ready = Ready(0, 0, "", 0, "", worker.policy.capacity, self.max_links)
        if self.limits.tiers:
            worker.tiers = SimulatedTiers(
                worker, self.rng, self.disks[worker_id], self.workers, self.copy_outcomes
            )
            ready = replace(ready, peer=Peer((worker_id,), (), WHOLE))
            worker.flush()
        self.router.add_worker(WorkerState(worker_id, role, ready))

    def _unpause(self, handle):
        self.paused.remove(handle)
        self.pause(handle, False)

    def exhaust_memory(self):
        if stepping := [
            worker
            for worker in self.workers.values()
            if worker.steps and not worker.frozen and worker.limits.step.stages == 1
        ]:
            self.rng.choice(stepping).run_out_of_memory()

    def settle(self):
        for _ in range(200_000):
            if not self.advance():
                return
        raise AssertionError("the cluster never comes to rest")

    def advance(self):
        """Lets one thing happen, of all that could. False if nothing could."""
        self._carry_out()
        actions, slow = self.more_actions()
        slow += [(self._launch, slot) for slot in sorted(self.empty_seats)]
        slow += [(self._unpause, handle) for handle in sorted(self.paused)]
        for worker in self.workers.values():
            worker_state = self.router.workers[worker.id]
            if worker.frozen or (
                worker_state.leaving and not (worker_state.load_tokens or worker_state.borrowers)
            ):
                slow.append((self._bury, worker))
            if worker.frozen:
                actions += [(self._event, worker)] * bool(worker.outbox)
                continue
            actions += [(self._command, worker)] * bool(worker.inbox)
            actions += [(self._event, worker)] * bool(worker.outbox)
            if worker.steps:
                actions.append((worker.end_step, self.now, self.rng.uniform(0.5, 2), self.rng.random() < 0.2))
            if worker.awake and len(worker.steps) < worker.depth:
                actions.append((worker.start_step, self.now))
            for lane, queue in worker.tiers.lanes.items() if worker.tiers else ():
                if queue:
                    (slow if queue[0].id % 4 == 0 else actions).append(
                        (worker.tiers.end_next, lane, self.now)
                    )
            for link, queue in worker.announces.items():
                if queue and not self.ends[link][False].frozen:
                    # Half the links are slow to announce, so that the router's messages overtake theirs.
                    (slow if link % 2 else actions).append((self._announce, link))
            for link, queue in worker.transfers.items():
                if queue and link in self.broken:
                    actions.append((self._fail_transfer, worker, queue))
                elif queue and self.ends[link][True] is worker and self.ends[link][False].transfers.get(link):
                    moving = worker.can_send(queue[0]) and not self.ends[link][False].frozen
                    actions += [(self._transfer, link)] * moving
        if slow and (not actions or self.rng.random() < 0.05):
            actions = slow
        if actions:
            action, *arguments = self.rng.choice(actions)
            action(*arguments)
        self._carry_out()
        return bool(actions)

    def _command(self, worker):
        match command := worker.inbox.popleft():
            case Connect(link, sending):
                self.ends[link][sending] = worker
                worker.outbox.append(LinkUp(link))
                if sending:
                    worker.announces[link] = deque()
            case Disconnect(link):
                self.broken.add(link)
            case _:
                worker.handle(command, self.now)

    def _event(self, worker):
        self.router.handle(worker.id, worker.outbox.popleft(), self.now)

    def _announce(self, link):
        """A cut link may still deliver some, and loses the rest."""
        sender, receiver = self.ends[link][True], self.ends[link][False]
        if link in self.broken and self.rng.random() < 0.3:
            del sender.announces[link]
        else:
            receiver.handle(sender.announces[link].popleft(), self.now)

    def _transfer(self, link):
        sender, receiver = self.ends[link][True], self.ends[link][False]
        sent, received = sender.transfers[link].popleft(), receiver.transfers[link].popleft()
        assert (sent.request_id, sent.block_counts) == (received.request_id, received.block_counts)
        if received.blocks:
            for source, target in zip(sent.blocks, received.blocks, strict=True):
                receiver.memory[target] = sender.read(sent, source)
        for worker in (sender, receiver):
            worker.handle(TransferEnded(sent.request_id, len(sent.blocks)), self.now)

    def _fail_transfer(self, worker, queue):
        receiving = self.ends[queue[0].link_id][False] is worker
        # One that is started on a cut link fails at once, before those that are under way.
        transfer = queue.pop() if receiving and self.rng.random() < 0.5 else queue.popleft()
        if receiving:
            for block in transfer.blocks:
                worker.memory[block] = ["half-written"] * BLOCK_SIZE
        worker.handle(TransferEnded(transfer.request_id, None), self.now)

    def _carry_out(self):
        for effect in self.router.take_outbox():
            self.observe(effect)

    def observe(self, effect):
        match effect:
            case Send(worker_id, command):
                if worker_id in self.workers:
                    self.workers[worker_id].inbox.append(command)
            case Fail(handle):
                assert handle not in self.finished | self.failed, "a request ended twice"
                assert self.requests[handle].cache_salt == POISON or handle in self.excused
                self.failed.add(handle)
            case Deliver(handle, PromptScores(samples=samples)):
                assert not self.outputs[handle], "a prompt's logprobs came after a token"
                self.scores[handle] += samples
            case Deliver(handle, token):
                assert handle not in self.finished | self.cancelled | self.failed, (
                    "a token came after the end"
                )
                self.outputs[handle].append(token.sample.token_id)
                if token.finish_reason:
                    self.finished.add(handle)

    def check_end(self):
        assert self.finished | self.cancelled | self.failed == set(self.requests), "a request never ended"
        for handle, request in self.requests.items():
            output, expected = self.outputs[handle], expected_output(request)
            assert output == (expected if handle in self.finished else expected[: len(output)])
            if output and request.prompt_logprobs is not None:
                hashes = prefix_hashes(request.prompt, request.cache_salt)
                assert self.scores[handle] == list(map(Sample, request.prompt[1:], map(float, hashes)))
        assert not self.router.unplaced and all(
            worker_state.is_open for worker_state in self.router.workers.values()
        )
        for worker in self.workers.values():
            worker_state = self.router.workers[worker.id]
            status = worker_state.status
            assert not (worker_state.borrowers or worker_state.queued_fetch_us)
            assert max(worker_state.prefixes.places.values(), default=0) <= ANYWHERE
            holdings = worker.policy.scheduler.kv.pool.holdings
            if worker_state.ready.capacity.prefix_caching:
                assert worker_state.prefixes.places.keys() == holdings._anchors_of.keys()
            assert all(map(holdings._places_of, holdings._marks_of))
            if worker.tiers:
                worker.tiers.check_end()
            assert not (
                worker_state.streams
                or worker_state.pending
                or worker_state.pending_tokens
                or worker_state.outgoing_tokens
            )
            assert not (
                worker_state.queued_prefill_us
                or worker_state.queued_long_prefill_us
                or worker_state.reserved
                or worker_state.reserved_tokens
            )
            assert (
                sum(worker.id in (each.sender, each.receiver) for each in self.router.links._open.values())
                <= self.max_links
            )
            assert (status.running, status.waiting, status.kv_blocks_in_use, worker_state.load_tokens) == (
                0,
                0,
                0,
                0,
            )
