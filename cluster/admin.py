"""What an operator may do to a running cluster. Pure."""

from typing import Literal

from cluster.balancer import Balancer
from cluster.messages import Role
from cluster.sizing import Sizer
from cluster.supervisor import Post, Supervisor


class NoSuchWorkerError(LookupError):
    pass


class NotNowError(Exception):
    """The cluster, as it is, does not allow the change."""


class Admin:
    def __init__(self, supervisor: Supervisor, balancer: Balancer, sizer: Sizer | None) -> None:
        self._supervisor, self._balancer, self._sizer = supervisor, balancer, sizer

    def add_worker(self) -> None:
        supervisor = self._supervisor
        if supervisor.size >= len(supervisor.posts):
            raise NotNowError(f"all {len(supervisor.posts)} seat(s) are taken; --max-workers makes more")
        self._resize(supervisor.size + 1)

    def drain_worker(self, worker_id: str, now_s: float) -> None:
        """Its seat stays empty, unless that would leave fewer than --min-workers."""
        supervisor, post = self._supervisor, self._ready(worker_id)
        if not any(each.state == "ready" for each in supervisor.posts.values() if each is not post):
            raise NotNowError(f"{worker_id} is the only worker that is ready")
        if supervisor.size > (self._sizer.least if self._sizer else 1):
            self._resize(supervisor.size - 1)
        supervisor.dismiss(post, now_s)

    def set_role(self, worker_id: str, role: Role | Literal["auto"], now_s: float) -> None:
        """The worker keeps the role until it is given `auto`, or is replaced."""
        self._ready(worker_id)
        if not self._supervisor.layout.adaptive:
            raise NotNowError(f"roles are fixed, because {self._supervisor.layout.why_fixed}")
        self._balancer.pin(worker_id, None if role == "auto" else role == "prefill", now_s)

    def _resize(self, workers: int) -> None:
        self._supervisor.resize(workers)
        if self._sizer:
            self._sizer.start_over()

    def _ready(self, worker_id: str) -> Post:
        post = self._supervisor.posts.get(worker_id)
        if not post or post.state == "off":
            raise NoSuchWorkerError(f"there is no worker {worker_id[:100]!r}")
        if post.state != "ready":
            raise NotNowError(f"{worker_id} is {post.state}")
        return post
