"""What a controller leaves with the launcher, for its successor.

It holds only what changes seldom and is known nowhere else. The workers report their limits and caches
again, and the front ends their requests. It lasts no longer than the workers, and is read only by a
controller of the same version and settings, so it is no stored format.
"""

import pickle
from dataclasses import dataclass, field

from cluster.control.rollout import RolloutRecord
from cluster.control.supervisor import SupervisorRecord
from cluster.controller.gateway import Invitation
from cluster.launchers import Launcher
from cluster.protocol.worker_config import ModelSource
from cluster.routing.adapters import AdaptersRecord


@dataclass(frozen=True)
class Checkpoint:
    epoch: int
    link_secret: str = field(repr=False)
    itl_slo_ms: float
    revisions: tuple[ModelSource, ...]
    supervisor: SupervisorRecord
    rollout: RolloutRecord
    invitations: tuple[Invitation, ...]  # Of the workers that serve.


class Checkpoints:
    """The adapters are kept apart, since they are large. Its methods block."""

    def __init__(self, launcher: Launcher, settings_digest: str) -> None:
        self._launcher, self._digest = launcher, settings_digest.encode()
        self._saved: dict[str, object] = {}

    def load(self) -> tuple[Checkpoint, AdaptersRecord] | None:
        """With none to go on from, it ends any workers that an earlier controller has left."""
        records = [self._launcher.load(key) for key in ("cluster", "adapters")]
        if not all(record.startswith(self._digest) for record in records):
            self._launcher.save("cluster", b"")
            self._launcher.end_all()
            return None
        checkpoint, adapters = (pickle.loads(record[len(self._digest) :]) for record in records)
        return checkpoint, adapters

    def save(self, checkpoint: Checkpoint, adapters: AdaptersRecord) -> None:
        for key, record in (("adapters", adapters), ("cluster", checkpoint)):
            if record != self._saved.get(key):
                self._launcher.save(key, self._digest + pickle.dumps(record))
                self._saved[key] = record
