"""The facade: all that the rest of Twinpool uses of a cluster. It is a front end's end of it."""

import asyncio
import logging
import os
import secrets
import socket
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import count

from cluster.calls import (
    Answer,
    Call,
    Change,
    Describe,
    FrontEndInfo,
    Introduce,
    Outcome,
    Payer,
    Question,
    Reply,
    View,
)
from cluster.control.layout import plan_layout
from cluster.controller.controller import Controller
from cluster.errors import NoSuchWorkerError, NotNowError, UnservedError, Why
from cluster.front_end.ledger import Ledger
from cluster.front_end.remote import Callbacks, Remote, RemoteConfig
from cluster.front_end.stream import Stream, Waker
from cluster.launchers import Launcher
from cluster.protocol.messages import Heartbeat, StepTimed, TokenPort
from cluster.snapshot import ClusterSnapshot, PlannedWorkers
from cluster.topology import TopologyConfig
from engine.scheduling.request import Request, Token

__all__ = ["Cluster", "RemoteConfig", "Stream", "planned_workers"]

log = logging.getLogger("twinpool")

_ANSWER_TIMEOUT_S = 2.0
_CHANGE_TIMEOUT_S = 60.0  # An adapter may be large.


def planned_workers(launcher: Launcher, topology: TopologyConfig) -> PlannedWorkers:
    layout = plan_layout(topology, launcher.nodes(), fill=launcher.nodes_may_change)
    return PlannedWorkers(layout.device, [slot.initial_role for slot in layout.slots])


class Cluster:
    """It lives on one event loop. The controller is on the same loop, or in another process."""

    def __init__(self, controller: Controller | RemoteConfig) -> None:
        self.view = View()
        self.answer: Callable[[bytes], bytes] = lambda question: b""  # To another front end's `ask_others`.
        # Gets the reason, if the cluster can never serve again.
        self.broken: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._admitting, self._ended = True, False
        self._started = asyncio.Event()
        self._waker = Waker()
        self._outcomes: deque[asyncio.Future[Outcome]] = deque()  # Awaited, in the order of their calls.
        self._last_snapshot: ClusterSnapshot | None = None
        self._answers: dict[int, asyncio.Queue[bytes]] = {}  # By the number of the question.
        self._numbers = count()
        self._ledger = Ledger(lambda call: self._send(call))
        port_id, label = (
            ("", "") if isinstance(controller, Controller) else (controller.port_id, controller.label)
        )
        own_id = secrets.token_hex(4)
        self.info = FrontEndInfo(own_id, os.getpid(), socket.gethostname(), port_id or own_id, label)
        self._send: Callable[[Call], None]
        self._controller: Controller | Remote
        self._running: asyncio.Task[None] | None = None
        if isinstance(controller, Controller):
            self._controller, self.broken = controller, controller.broken
            self.broken.add_done_callback(lambda _: self.end_requests())
            self._send = controller.attach(self._on_reply)
            self._send(Introduce(self.info, None))
        else:
            callbacks = Callbacks(
                self._on_joined, self._on_replies, self._ledger.from_worker, self._on_outage
            )
            self._controller = Remote(controller, callbacks)
            self._send = self._controller.send

    def time_steps(self) -> list[StepTimed]:
        """The list that every step's time is added to. First call it before `start`."""
        assert isinstance(self._controller, Controller)
        if self._controller.timed_steps is None:
            self._controller.timed_steps = []
        return self._controller.timed_steps

    @property
    def refusal(self) -> Why | None:
        """Why a request would be turned away now."""
        if not self._admitting or self.broken.done():
            return "stopping"
        return None if self.view.max_model_len else "starting"

    @property
    def serving(self) -> bool:
        return not self.refusal and self.view.has_worker

    async def start(self) -> None:
        """Returns when every worker that has a node is ready or has failed, and every link is warm."""
        if isinstance(self._controller, Controller):
            await self._controller.start()
        else:
            self._running = asyncio.create_task(self._run(self._controller))
            await self._started.wait()

    def stop_admitting(self) -> None:
        self._admitting = False

    def end_requests(self) -> None:
        """Refuses new requests, and ends those under way with an error."""
        self._admitting, self._ended = False, True
        self._ledger.fail_all("stopping")

    async def stop(self) -> None:
        """Stops the workers too, if the controller is in this process."""
        self.end_requests()
        if isinstance(self._controller, Controller):
            self._controller.stop()
        elif self._running:
            self._running.cancel()
            await asyncio.wait([self._running])

    def generate(
        self,
        requests: list[Request],
        timeout_s: float | None = None,
        n: int = 1,
        payer: Payer | None = None,
        may_refuse: bool = False,
    ) -> Stream:
        """Each run of `n` requests has one prompt. Closing the stream cancels them, wherever they are."""
        if self._ended:
            raise UnservedError("stopping")
        stream = Stream(self._ledger, self._waker, requests, n, payer or Payer(), self.view.caches_prefixes)
        stream.begin(timeout_s, may_refuse)
        return stream

    async def snapshot(self) -> ClusterSnapshot:
        """While the controller is away, it is the last that was taken."""
        with suppress(NotNowError):
            self._last_snapshot = (await self._call(Describe(), _ANSWER_TIMEOUT_S)).snapshot
        if not self._last_snapshot:
            raise UnservedError("starting")
        return self._last_snapshot

    async def change(self, change: Change) -> None:
        """Raises `NoSuchWorkerError` or `NotNowError` if it cannot be made."""
        outcome = await self._call(change, _CHANGE_TIMEOUT_S)
        if outcome.problem:
            raise (NoSuchWorkerError if outcome.problem == "no_such_worker" else NotNowError)(outcome.message)

    async def ask_others(self, question: bytes) -> list[bytes]:
        """The answers of the other front ends, but for any that is slow or cannot be reached."""
        others, answers = len(self.view.front_ends) - 1, list[bytes]()
        if others < 1 or not self._has_controller:
            return answers
        self._answers[number := next(self._numbers)] = queue = asyncio.Queue[bytes]()
        try:
            self._send(Question(self.info.id, number, question))
            with suppress(TimeoutError):
                async with asyncio.timeout(_ANSWER_TIMEOUT_S):
                    while len(answers) < others:
                        answers.append(await queue.get())
        finally:
            del self._answers[number]
        return answers

    @property
    def _has_controller(self) -> bool:
        return isinstance(self._controller, Controller) or self._controller.is_answering

    async def _call(self, call: Describe | Change, timeout_s: float) -> Outcome:
        if not self._has_controller:
            raise NotNowError("the controller is away")
        outcome: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        self._outcomes.append(outcome)
        self._send(call)
        if not outcome.done():
            await asyncio.wait([outcome], timeout=timeout_s)
        if not outcome.done() or outcome.cancelled():
            raise NotNowError("the controller did not answer")
        return outcome.result()

    async def _run(self, remote: Remote) -> None:
        try:
            await remote.run()
        except Exception as error:
            log.critical("the front end cannot go on after an internal error", exc_info=error)
            self.broken.set_result(f"internal error in the front end: {error!r}")
            self._started.set()

    def _on_joined(self, port: TokenPort) -> None:
        while self._outcomes:
            self._outcomes.popleft().cancel()
        self._send(Introduce(self.info, port))
        self._ledger.submit_again(time.monotonic())

    def _on_outage(self) -> None:
        self.view = View()
        self._ledger.fail_all("no_worker")

    def _on_replies(self, replies: list[Reply]) -> None:
        for reply in replies:
            self._on_reply(reply)

    def _on_reply(self, reply: Reply) -> None:
        match reply:
            case Token():
                self._ledger.from_controller(reply, time.monotonic())
            case Heartbeat():
                pass
            case View():
                self.view = reply
                if reply.max_model_len:
                    self._started.set()
            case Outcome():
                self._outcomes.popleft().set_result(reply)
            case Question(asker, number, body):
                self._send(Answer(asker, number, self.answer(body)))
            case Answer(_, number, body):
                if queue := self._answers.get(number):
                    queue.put_nowait(body)
            case _:
                self._ledger.from_controller(reply, time.monotonic())
