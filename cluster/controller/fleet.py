"""Does for the supervisor whatever needs the launcher, whose calls block and so run on a thread."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from cluster.control.layout import Layout, Node, NoNodeError, plan_layout
from cluster.control.supervisor import REMIND_EVERY_S, SlotState, Supervisor
from cluster.launchers import Launcher
from cluster.protocol.worker_config import WorkerConfig
from cluster.topology import TopologyConfig
from engine.errors import SetupError, first_line
from engine.platforms.accelerators import ACCELERATORS

log = logging.getLogger("twinpool")

_POLL_S = 1.0

_Result = TypeVar("_Result")


class _LauncherError(SetupError):
    """The launcher failed, which may pass. Any other error in supervision is a bug."""


class Fleet:
    def __init__(self, launcher: Launcher, supervisor: Supervisor, on_change: Callable[[], None]) -> None:
        """`on_change` is called after the supervisor has been told something, to carry out its orders."""
        self._launcher, self._supervisor, self._on_change = launcher, supervisor, on_change
        self._thread = ThreadPoolExecutor(1, "launcher")
        self._workers_asked_for = 0

    async def plan(self, topology: TopologyConfig) -> Layout:
        """Lays the workers out on the nodes. Where nodes can join, waits for the first that fits."""
        elastic, remind_s = self._launcher.nodes_may_change, 0.0
        while True:
            try:
                return plan_layout(topology, await self.call(self._launcher.nodes), fill=elastic)
            except NoNodeError as error:
                if not elastic:
                    raise
                if time.monotonic() >= remind_s:
                    remind_s = time.monotonic() + REMIND_EVERY_S
                    log.warning("waiting for a node to join the Ray cluster: %s", error)
            await asyncio.sleep(_POLL_S)

    async def launch(self, worker_id: str, ranks: list[tuple[WorkerConfig, Node]]) -> None:
        def try_to_launch() -> str | None:
            try:
                self._launcher.launch(ranks)
            except Exception as error:  # Out of memory or of files, say, which may pass.
                return first_line(error)
            return None

        if slot_state := self._supervisor.slot_states.get(worker_id):
            await self._report_early_exit(slot_state, try_to_launch)

    def end(self, worker_id: str) -> None:
        self._thread.submit(self._launcher.end, worker_id)

    def in_background(self, function: Callable[[], object]) -> None:
        """Runs it in order with the launches. If it fails, `watch` will find the launcher failing too."""
        self._thread.submit(function)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._launcher.close()

    async def watch(self, asks_for_nodes: bool) -> str:
        """Polls for what only the launcher knows: the nodes, and a process that ended before it connected.

        Streams do not need the launcher, so this returns only when it fails with no worker left, and says so.
        """
        was_failing = False
        while True:
            await asyncio.sleep(_POLL_S)
            try:
                await self._poll(asks_for_nodes)
            except _LauncherError as error:
                if not self._supervisor.has_running_worker:
                    return f"no worker is left, and none can be launched: {error}"
                if not was_failing:
                    log.warning("cannot ask Ray about the nodes: %s", error)
                was_failing = True
            else:
                was_failing = False

    async def _poll(self, asks_for_nodes: bool) -> None:
        supervisor = self._supervisor
        if self._launcher.nodes_may_change:
            nodes = await self.call(self._launcher.nodes)
            supervisor.follow(supervisor.layout.with_nodes(nodes), time.monotonic())
            self._on_change()
            if asks_for_nodes:
                await self._ask_for_nodes()
        for worker_id, slot_state in list(supervisor.slot_states.items()):
            if slot_state.is_loading and not slot_state.all_ranks_connected:
                await self._report_early_exit(slot_state, partial(self._launcher.exit_reason, worker_id))

    async def _ask_for_nodes(self) -> None:
        """Asks only while a worker lacks a node, since Ray may keep an idle node for a standing request."""
        supervisor, layout = self._supervisor, self._supervisor.layout
        lacks_node = any(not slot_state.slot.node for slot_state in supervisor.occupied)
        workers = supervisor.size if lacks_node else 0
        if workers == self._workers_asked_for:
            return
        parallel = layout.slots[0].parallel
        if accelerator := ACCELERATORS.get(layout.device):
            width = 1 if parallel.is_wide else parallel.tensor
            bundles = [{accelerator.ray_resource: width}] * (parallel.ranks // width)
        else:  # On CPUs, a pipeline stage takes a whole node.
            bundles = [
                {"CPU": min((node.cores for node in layout.ranks_by_node), default=1)}
            ] * parallel.pipeline
        await self.call(partial(self._launcher.ask_for, bundles * workers))
        self._workers_asked_for = workers

    async def _report_early_exit(self, slot_state: SlotState, exit_reason: Callable[[], str | None]) -> None:
        """Tells the supervisor of an exit, unless the slot has moved on while the launcher was answering."""
        launches = slot_state.launches
        reason = await self.call(exit_reason)
        if reason and slot_state.state == "starting" and slot_state.launches == launches:
            worker_id = slot_state.slot.worker_id
            self._supervisor.lost([worker_id], f"{worker_id} ended at once: {reason}", time.monotonic())
            self._on_change()

    async def call(self, function: Callable[[], _Result]) -> _Result:
        try:
            return await asyncio.wrap_future(self._thread.submit(function))
        except Exception as error:
            raise _LauncherError(first_line(error)) from error
