"""The seeded simulation, with two front ends apart from the controller, and a queue for every connection."""

from collections import defaultdict, deque
from itertools import count

from cluster.calls import CALLS, REPLIES, Fail, Generate, Payer
from cluster.front_end.ledger import Ledger
from cluster.protocol import wire
from cluster.protocol.messages import Notice, Reset, TokenPort
from cluster.routing.dispatch import Deliver, Send
from cluster.routing.intake import Caller, Intake
from cluster.routing.router import Router
from cluster.routing.workers import WorkerState
from cluster.timeline import Timeline
from cluster.worker.diversion import Diversion
from tests.support.simulation import Simulation


class FrontEnd:
    def __init__(self, simulation, name):
        self.simulation, self.port = simulation, TokenPort(name, "")
        self.calls, self.replies = deque(), deque()
        self.caller = None  # While the controller knows it.
        self.is_dead = False
        self.ledger = Ledger(self.send)

    def send(self, call):
        if self.caller:
            self.calls.append(CALLS.encode([call.packed() if isinstance(call, Generate) else call]))

    def join(self):
        self.caller = Caller(lambda reply: self.replies.append(REPLIES.encode([reply])), self.port)
        self.ledger.submit_again(self.simulation.now)

    def lose_controller(self):
        self.caller = None
        self.calls.clear()
        self.replies.clear()

    def put(self, handle, item):
        self.simulation.observe(Deliver(handle, item))

    def fail(self, why):
        """The simulation has seen the `Fail` already."""


class ApartSimulation(Simulation):
    def __init__(self, *arguments):
        self.front_ends, self.diversions = [], defaultdict(Diversion)  # The latter by worker.
        self.direct = defaultdict(deque)  # By worker and port.
        self.unclaimed = set()  # The workers that have yet to hear of the present controller.
        self.numbers, self.front_end_of, self.direct_tokens, self.earlier_totals = count(1), {}, 0, []
        self.intake = None
        super().__init__(*arguments)
        self.intake = Intake(self.router)
        self.front_ends = [FrontEnd(self, name) for name in "ab"]

    def submit(self, request):
        self.requests[handle := next(self.numbers)] = request
        self.front_end_of[handle] = front_end = self.rng.choice(self._living())
        payer = Payer(*self.rng.choice([("x", 1), ("y", 3)]))
        call = Generate(handle, request, Timeline(self.now), payer, sent_s=self.now)
        front_end.ledger.open(call, front_end, handle)

    def cancel(self, handle):
        self.front_end_of[handle].ledger.close(handle)

    def pause(self, handle, is_paused):
        self.front_end_of[handle].ledger.pause(handle, is_paused)

    def client_handle(self, tracked):
        return self.intake._entries[tracked.handle].handle

    def kill_front_end(self):
        front_end = self.rng.choice(self._living())
        front_end.is_dead = True
        self.cancelled |= {handle for handle, each in self.front_end_of.items() if each is front_end}
        self.front_ends.append(FrontEnd(self, str(next(self.numbers))))

    def disconnect_front_end(self):
        """The controller gives it up, though it lives."""
        if (front_end := self.rng.choice(self._living())).caller:
            self._drop(front_end)

    def break_direct_connection(self):
        if self.direct:
            self._break_direct(*self.rng.choice(list(self.direct)))

    def replace_controller(self):
        old = self.router
        self.earlier_totals.append(old.totals)
        self.router = Router(first_id=10**6 * len(self.earlier_totals))
        self.router.placer.config, self.intake = old.placer.config, Intake(self.router)
        for front_end in self.front_ends:
            front_end.lose_controller()
        for worker in self.workers.values():
            worker.inbox = deque([Reset()])
            self.unclaimed.add(worker)
        for state in old.workers.values():
            self.router.add_worker(WorkerState(state.id, state.role, state.ready))
        for state in old.workers.values():
            if state.leaving:
                self.router.drain_worker(state.id)

    def more_actions(self):
        actions, slow = [], []
        for front_end in self.front_ends:
            if front_end.is_dead:
                slow += [(self._drop, front_end)] * bool(front_end.caller)
            elif not front_end.caller:
                slow.append((front_end.join,))
            else:
                actions += [(self._call, front_end)] * bool(front_end.calls)
                # One front end is slow to hear the controller, so that diverted tokens overtake it.
                lane = slow if front_end.port.address == "a" else actions
                lane += [(self._reply, front_end)] * bool(front_end.replies)
        for (worker, port), queue in self.direct.items():
            lane = slow if worker.id.endswith("1") else actions
            lane += [(self._direct, worker, port)] * bool(queue)
        return actions, slow

    def pass_time(self, seconds):
        super().pass_time(seconds)
        self.intake.tick()
        for worker in self.workers.values():
            if report := self.diversions[worker].take_report():
                self._to_router(worker, [report])

    def check_end(self):
        super().check_end()
        assert not (self.intake._entries or self.intake._watched or self.router._requests.by_handle)
        assert not any(self.diversions[worker]._streams for worker in self.workers.values())
        assert not any(front_end.ledger._entries for front_end in self._living())

    def _living(self):
        return [each for each in self.front_ends if not each.is_dead]

    def _drop(self, front_end):
        self.intake.drop(front_end.caller)
        front_end.lose_controller()

    def _call(self, front_end):
        self.intake.handle(front_end.caller, *CALLS.decode(front_end.calls.popleft()), self.now)

    def _reply(self, front_end):
        (reply,) = REPLIES.decode(front_end.replies.popleft())
        if isinstance(reply, Fail) and reply.handle in front_end.ledger._entries:
            self.observe(reply)
            front_end.ledger.close(reply.handle)
        front_end.ledger.from_controller(reply, self.now)

    def _direct(self, worker, port):
        front_end = next(each for each in self.front_ends if each.port == port)
        if front_end.is_dead:
            self._break_direct(worker, port)
        else:
            self.direct_tokens += 1
            front_end.ledger.from_worker(wire.DIRECT.decode(self.direct[worker, port].popleft()))

    def _break_direct(self, worker, port):
        del self.direct[worker, port]
        self._to_router(worker, self.diversions[worker].port_failed(port))

    def _command(self, worker):
        self.diversions[worker].note([command := worker.inbox[0]])
        if isinstance(command, Reset):
            self.unclaimed.discard(worker)
            self._break_links_of(worker)
        super()._command(worker)

    def _event(self, worker):
        to_router, direct = self.diversions[worker].split([worker.outbox.popleft()])
        for port, tokens in direct.items():
            self.direct[worker, port].append(wire.DIRECT.encode(tokens))
        self._to_router(worker, to_router)

    def _to_router(self, worker, events):
        if worker not in self.unclaimed and self.workers.get(worker.id) is worker:
            for event in events:
                self.router.handle(worker.id, event, self.now)

    def _bury(self, worker):
        super()._bury(worker)
        for key in [key for key in self.direct if key[0] is worker and self.rng.random() < 0.5]:
            del self.direct[key]  # What it had not yet sent dies with it.

    def _carry_out(self):
        for effect in self.router.take_outbox():
            if isinstance(effect, Send):
                self.observe(
                    Send(effect.worker_id, *wire.COMMANDS.decode(wire.COMMANDS.encode([effect.command])))
                )
            elif not isinstance(effect, Notice):
                self.intake.pass_on(effect)
