"""A rolling update: replaces the workers, one at a time, with workers of another revision. Pure.

A revision is a number here. The router makes no link, and no pull, between workers whose numbers differ.
"""

from cluster.control.supervisor import Supervisor
from cluster.protocol.messages import Notice
from cluster.snapshot import RolloutState

RolloutRecord = tuple[RolloutState, str | None, int]


class Rollout:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self.state: RolloutState = "complete"
        self.error: str | None = None  # Why the last update was given up.
        self._proven = 0  # The last revision that every worker has run.
        self._outbox: list[Notice] = []

    def take_outbox(self) -> list[Notice]:
        notices, self._outbox = self._outbox, []
        return notices

    def record(self) -> RolloutRecord:
        return self.state, self.error, self._proven

    def restore(self, record: RolloutRecord) -> None:
        self.state, self.error, self._proven = record

    def begin(self, revision: int) -> None:
        """It takes the place of any update that is under way."""
        self._supervisor.revision, self.state, self.error = revision, "updating", None

    def tick(self, now_s: float) -> None:
        """Call it before the supervisor's tick, which would launch a failed worker again."""
        if self.state not in ("updating", "rolling_back"):
            return
        supervisor = self._supervisor
        slots = [each for each in supervisor.occupied if each.slot.node]
        updated = [each for each in slots if each.revision == supervisor.revision]
        failed = [each for each in updated if each.state == "dead" and each.failed_starts]
        if failed and self.state == "updating":
            self.state, self.error = "rolling_back", failed[0].error
            self._outbox.append(Notice(f"revision {supervisor.revision} does not start; going back"))
            supervisor.revision = self._proven
        elif not slots or any(each.state != "ready" for each in slots):
            return
        elif outdated := [each for each in slots if each.revision != supervisor.revision]:
            supervisor.drain(outdated[0], now_s)
        else:
            self.state = "complete" if self.state == "updating" else "rolled_back"
            self._proven = supervisor.revision
            self._outbox.append(Notice(f"every worker runs revision {self._proven}", warning=False))
