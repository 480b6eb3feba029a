"""The errors that `Cluster` raises to its callers."""

from typing import Literal

Why = Literal["starting", "stopping", "no_worker", "poison", "deadline", "adapter_gone"]


class UnservedError(Exception):
    """The cluster cannot take or finish a request."""

    def __init__(self, why: Why) -> None:
        super().__init__(why)
        self.why = why


class NoSuchWorkerError(LookupError):
    """An admin action names a worker that does not exist."""


class NotNowError(Exception):
    """The cluster's present state does not allow an admin action."""
