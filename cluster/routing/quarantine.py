"""Finds the request that kills workers, without failing those that were only beside it. Pure.

A request that was present at two deaths is a suspect. Suspects run one at a time, each alone on the
same worker, so the rest of the pool keeps serving. A resume starts at the token where the worker
died, so a suspect that gets a few tokens further is let go.
"""

from dataclasses import dataclass

from cluster.protocol.messages import ConfirmIdle
from cluster.routing.dispatch import Dispatcher
from cluster.routing.requests import Parked, Suspect, TrackedRequest
from cluster.routing.workers import WorkerState

DEATHS_TO_SUSPECT = 2
TRIAL_TOKENS = 8  # Four times as many after each further death, so a slow poison is caught too.


@dataclass
class Trial:
    """A worker that is kept for suspects, and the one that runs on it now."""

    worker: WorkerState
    # None until the worker sends `ticket` back. Before that, the worker may be dead already, or die of a
    # step that holds some other request.
    suspect: TrackedRequest | None = None
    ticket: int = 0
    cleared_at_tokens: int = 0  # The length of output at which the suspect is let go.


class Quarantine:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self.trial: Trial | None = None

    @property
    def _suspects(self) -> list[TrackedRequest]:
        """Those that can be placed."""
        return [each for each in self._dispatcher.requests.waiting_as(Suspect) if not each.diverted]

    def is_on_trial(self, tracked: TrackedRequest) -> bool:
        return self.trial is not None and self.trial.suspect is tracked

    def has_cleared(self, tracked: TrackedRequest) -> bool:
        return self.trial is not None and len(tracked.output) >= self.trial.cleared_at_tokens

    def blame(self, tracked: TrackedRequest) -> None:
        """Counts a death against a parked request, which may make it a suspect."""
        tracked.deaths += 1
        if tracked.deaths >= DEATHS_TO_SUSPECT:
            self._dispatcher.requests.move(tracked, Suspect())

    def open_if_needed(self, workers: list[WorkerState]) -> None:
        """If there are suspects and no trial, empties the least loaded worker for them."""
        if workers and not self.trial and self._suspects:
            self.trial = Trial(min(workers, key=lambda each: each.load_tokens))
            self.trial.worker.isolated = True
            self.end_turn()

    def end_turn(self) -> None:
        """Empties the worker for the next suspect, or gives it back to its pool if there is none."""
        trial, dispatcher = self.trial, self._dispatcher
        assert trial
        if not self._suspects:
            self._close()
            return
        dispatcher.evict({trial.worker.id}, "quarantine")
        trial.suspect = None
        trial.ticket = next(dispatcher.ids)
        dispatcher.send(trial.worker.id, ConfirmIdle(trial.ticket))

    def on_idle(self, ticket: int) -> None:
        """Starts the next suspect, now that the worker has confirmed that no step is running."""
        trial, dispatcher = self.trial, self._dispatcher
        if not trial or trial.ticket != ticket:
            return
        if not self._suspects:
            self._close()
            return
        trial.suspect = suspect = self._suspects[0]
        trial_tokens = TRIAL_TOKENS * 4 ** (suspect.deaths - DEATHS_TO_SUSPECT)
        trial.cleared_at_tokens = len(suspect.output) + trial_tokens
        dispatcher.requests.move(suspect, Parked())
        reason = "it is suspected of killing workers"
        dispatcher.place(suspect, dispatcher.placer.on(trial.worker, suspect.resumed, reason))

    def on_drain(self, worker_id: str) -> None:
        """A suspect whose worker is leaving must stand trial again elsewhere."""
        if self.trial and self.trial.worker.id == worker_id and (suspect := self._close()):
            self._dispatcher.interrupt(suspect, "drain")
            self._dispatcher.requests.move(suspect, Suspect())

    def on_death(self, worker_ids: set[str]) -> TrackedRequest | None:
        """Returns the culprit, if a worker died with a suspect alone on it. The other suspects go free."""
        if not (self.trial and self.trial.worker.id in worker_ids and (culprit := self._close())):
            return None
        for acquitted in self._dispatcher.requests.waiting_as(Suspect):
            acquitted.deaths = DEATHS_TO_SUSPECT - 1  # One more death makes it a suspect again.
            self._dispatcher.requests.move(acquitted, Parked())
        return culprit

    def _close(self) -> TrackedRequest | None:
        """Returns the suspect whose trial was cut short."""
        trial, self.trial = self.trial, None
        assert trial
        trial.worker.isolated = False
        return trial.suspect
