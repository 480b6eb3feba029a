"""Agent sessions as a closed loop: a client sends a turn only after the answer before it, and a pause.

In a run of N clients, each first sends one turn, a few clients at a time, so that the caches are as in the
middle of a day. Then all run at once. The first N requests are not counted, and nor are the last few.
"""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count

from engine.errors import SetupError
from twinpool.bench.goodput import highest_rate
from twinpool.bench.report import ATTAINMENT, Summary
from twinpool.bench.workload import Item, Workload

LONGEST_PAUSE_S = 300.0  # A session that is silent for longer would hardly count as running.
_COUNTED_TURNS, _FEWEST_COUNTED = 6, 200  # For each client, and in all.
_USUAL_ANSWER_S = 5.0


@dataclass(frozen=True)
class Session:
    turns: Sequence[Item]  # Each one's `arrival_s` is the pause before it.
    tool_ids: tuple[int, ...]  # Of its first blocks. Sessions with as many of them are taken to share them.


@dataclass(frozen=True)
class Sessions:
    sessions: Sequence[Session]
    notes: tuple[str, ...] = ()

    @property
    def workload(self) -> Workload:
        """All turns, with no times."""
        return Workload([turn for each in self.sessions for turn in each.turns], self.notes).without_times()

    def describe(self) -> str:
        return f"{len(self.sessions):,} sessions of {self.workload.describe()}"

    def scaled(self, lengths: float, pauses: float) -> "Sessions":
        def scale(session: Session) -> Session:
            turns = Workload(session.turns).scale_lengths(lengths).items
            return replace(
                session, turns=[replace(turn, arrival_s=pauses * turn.arrival_s) for turn in turns]
            )

        notes = [
            f"{name} times {factor:g}"
            for name, factor in (("lengths", lengths), ("pauses", pauses))
            if factor != 1
        ]
        return Sessions([*map(scale, self.sessions)], (*self.notes, *notes)) if notes else self

    def within(self, context_tokens: int) -> "Sessions":
        """Without the turns that no server with this context could take."""
        fitting = [
            replace(
                each,
                turns=[
                    turn for turn in each.turns if turn.input_tokens + turn.output_tokens <= context_tokens
                ],
            )
            for each in self.sessions
        ]
        kept, whole = (sum(len(each.turns) for each in sessions) for sessions in (fitting, self.sessions))
        if not kept:
            raise SetupError(f"no turn of the sessions fits a context of {context_tokens:,} tokens")
        note = f"{whole - kept:,} turns are left out, as the context is {context_tokens:,} tokens"
        return (
            Sessions([each for each in fitting if each.turns], (*self.notes, note)) if kept < whole else self
        )

    def clients(self, number: int, seed: int = 0) -> list[Iterator[Item]]:
        """Each is found at a random moment of a session, and goes on to other sessions for ever."""
        places = [(each, index) for each in self.sessions for index in range(len(each.turns))]
        durations_s = [turn.arrival_s + _USUAL_ANSWER_S for each in self.sessions for turn in each.turns]
        starts = random.Random(seed).choices(places, durations_s, k=number)
        new_id = count().__next__
        tool_ids = defaultdict[tuple[int, int], int](new_id)
        return [
            self._client(*start, f"{seed} {client}", new_id, tool_ids) for client, start in enumerate(starts)
        ]

    def _client(
        self,
        session: Session,
        next_turn: int,
        name: str,
        new_id: Callable[[], int],
        tool_ids: dict[tuple[int, int], int],
    ) -> Iterator[Item]:
        rng, turns = random.Random(name), list(session.turns)
        pause_left_s = rng.random() * turns[next_turn].arrival_s
        turns = [
            turns[max(0, next_turn - 1)],
            replace(turns[next_turn], arrival_s=pause_left_s),
            *turns[next_turn + 1 :],
        ]
        for play in count():
            own = defaultdict[int, int](new_id)  # No two plays share text, besides their tools.
            own.update({id: tool_ids[len(session.tool_ids), at] for at, id in enumerate(session.tool_ids)})
            for turn in turns:
                yield replace(
                    turn, block_ids=tuple(map(own.__getitem__, turn.block_ids)), session=f"{name} {play}"
                )
            turns = list((session := rng.choice(self.sessions)).turns)


def counted_requests(clients: int, how_many: int | None = None) -> range:
    """Their numbers, in the order of sending. The clients stop at `last_request`."""
    return range(clients, clients + (how_many or max(_FEWEST_COUNTED, _COUNTED_TURNS * clients)))


def last_request(counted: range) -> int:
    """The load goes on for a while, so that the last counted requests meet it too."""
    return counted.stop + counted.start // 2


def most_sessions(
    run: Callable[[int], Summary],
    estimate: float,
    precision: float,
    stride: int = 3,
    attainment: float = ATTAINMENT,
) -> dict[int, Summary]:
    """Searches for the most clients at once whose requests meet the SLOs. Returns every run."""
    runs: dict[int, Summary] = {}

    def meets(about: float) -> bool:
        if (clients := math.ceil(about - 1e-9)) not in runs:
            runs[clients] = run(clients)
        return runs[clients].attainment >= attainment

    highest_rate(meets, max(1.0, estimate), precision, stride, reach=32)
    return runs


def best_of(runs: dict[int, Summary], attainment: float = ATTAINMENT) -> tuple[int, Summary]:
    """The most clients that met the SLOs, or 0 and the run with the fewest."""
    most = max((clients for clients, each in runs.items() if each.attainment >= attainment), default=0)
    return most, runs[most or min(runs)]
