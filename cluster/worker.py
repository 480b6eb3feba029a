"""The step loop: does what a `WorkerPolicy` decides."""

import threading
import time
from collections.abc import Callable, Iterable

from cluster.messages import Command, Event
from cluster.worker_policy import WorkerPolicy
from engine.runner import Runner
from engine.scheduling.plan import Plan
from kvtransfer.mover import Mover
from kvtransfer.protocol import Connect, Disconnect, LinkDown, LinkUp, Transfer, TransferEnded


class Worker:
    """The lock guards the policy and is free while a step runs, so that grants, cancels and
    transfers never wait for one."""

    def __init__(
        self, policy: WorkerPolicy, runner: Runner, host: str, send: Callable[[list[Event]], None]
    ) -> None:
        self._policy, self._runner, self._send = policy, runner, send
        self._changed = threading.Condition()
        self._stopping = False
        self.mover = Mover(runner.cache.storage, host, lambda report: self.handle([report]))

    def handle(self, messages: Iterable[Command | LinkUp | LinkDown | TransferEnded]) -> None:
        with self._changed:
            for message in messages:
                match message:
                    case Connect():
                        self.mover.connect(message)
                    case Disconnect(link_id):
                        self.mover.disconnect(link_id)
                    case LinkUp() | LinkDown():
                        self._send([message])
                    case _:
                        self._policy.handle(message, time.monotonic())
            self._flush()
            self._changed.notify()

    def run(self) -> None:
        """Steps until `stop`. Call it on the thread that loaded the model."""
        while plan := self._next_plan():
            start = time.monotonic()
            try:
                samples = self._runner.run(plan)
            except MemoryError:
                with self._changed:
                    if not self._policy.out_of_memory():
                        raise
                continue
            with self._changed:
                now = time.monotonic()
                self._policy.commit(samples, now - start, now)

    def stop(self) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify()

    def _next_plan(self) -> Plan:
        with self._changed:
            while not self._stopping:
                plan = self._policy.plan(time.monotonic())
                changed_again = self._flush()
                if plan:
                    return plan
                if not changed_again:
                    deadline = self._policy.next_deadline_s
                    self._changed.wait(None if deadline is None else deadline - time.monotonic())
        return []

    def _flush(self) -> bool:
        """Sends one message, and starts transfers. True if the policy was told of a failed one."""
        events: list[Event] = []
        failed = False
        while drained := self._policy.drain():
            for item in drained:
                if not isinstance(item, Transfer):
                    events.append(item)
                elif not self.mover.start(item):
                    self._policy.handle(TransferEnded(item.request_id, None), time.monotonic())
                    failed = True
        if events:
            self._send(events)
        return failed
