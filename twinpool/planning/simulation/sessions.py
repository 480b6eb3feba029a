"""Simulates agent sessions, as `twinpool.bench.sessions` describes a run of them."""

import math
from collections import Counter
from collections.abc import Iterator

from twinpool.bench.report import Summary, Tally
from twinpool.bench.sessions import Sessions, counted_requests, last_request
from twinpool.bench.workload import Item
from twinpool.planning.simulation.simulator import Simulation


class SessionRun:
    def __init__(self, simulation: Simulation, sessions: Sessions, clients: int, seed: int = 0) -> None:
        self._simulation, self._clients = simulation, sessions.clients(clients, seed)
        self._sent, self._counted = 0, counted_requests(clients)
        self._began_s = self._last_sent_s = 0.0
        self._hits_before = Counter[str]()

    def run(self, give_up: bool = False) -> tuple[Summary, Counter[str]]:
        """Also returns the tokens that were hits, by tier. With `give_up`, it stops once too many missed."""
        simulation, cold = self._simulation, list(self._clients)

        def warm_one() -> None:
            if cold:
                simulation.send(next(cold.pop()), counted=False, on_end=warm_one, may_refuse=False)

        for _ in range(simulation.workers):
            warm_one()
        simulation.run_while(lambda: bool(cold or simulation.requests_in_flight))
        for client in self._clients:
            self._pause(client)
        most_misses = (
            (1 - simulation.tally.slos.attainment) * len(self._counted) + 1e-6 if give_up else math.inf
        )

        def left() -> int:
            return len(self._counted) - simulation.tally.met - simulation.tally.missed

        simulation.run_while(lambda: left() > 0 and simulation.tally.missed <= most_misses)
        if left():
            simulation.tally.errors["not simulated"] = left()
        return simulation.tally.summary(
            self._last_sent_s - self._began_s
        ), simulation.hit_tokens - self._hits_before

    def _pause(self, client: Iterator[Item]) -> None:
        turn = next(client)
        self._simulation.after(turn.arrival_s, self._send, client, turn)

    def _send(self, client: Iterator[Item], turn: Item) -> None:
        simulation = self._simulation
        if self._sent == self._counted.start:
            simulation.tally = Tally(simulation.tally.slos)
            self._began_s, self._hits_before = simulation.now_s, simulation.hit_tokens
        if self._sent > last_request(self._counted):
            return
        if self._sent in self._counted:
            self._last_sent_s = simulation.now_s
        self._sent += 1
        simulation.send(turn, counted=self._sent - 1 in self._counted, on_end=lambda: self._pause(client))
