"""What the engine asks of a device beyond torch's operators."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist

from engine.platforms.accelerators import DeviceName


class DeviceProblem(NamedTuple):
    cause: str
    remedy: str


class Graph(Protocol):
    """Records what this thread launches on its current stream, which must not be the default one."""

    def capture_begin(self) -> None: ...

    def capture_end(self) -> None: ...

    def replay(self) -> None: ...


class Platform(ABC):
    """One device's streams, events, memory, graphs and process groups."""

    name: DeviceName
    is_accelerator: bool  # If so, operators are launched on a stream and run later.
    collectives: str  # The name of the library behind `process_group`.
    link_remedy: str  # What to try if a link between two processes on one machine fails.
    supports_graphs = False
    communicator_bytes = 0  # Device memory that a process group takes when it is first used.

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @classmethod  # noqa: B027
    def prepare_process(cls, *, shares_device: bool, has_links: bool) -> None:
        """Sets the variables that the device's libraries read when they start, so it comes first."""

    @abstractmethod
    def supports_bfloat16(self) -> bool: ...

    @abstractmethod
    def record_event(self) -> torch.Event | None:
        """An event after all that this thread has launched. None where operators finish as they return."""

    @abstractmethod
    def synchronize_stream(self) -> None:
        """Waits for all that has been launched on this thread's stream."""

    @abstractmethod
    def own_stream(self) -> AbstractContextManager[Callable[[], None]]:
        """Puts this thread's work on a new stream, and gives a function that waits for that stream."""

    @abstractmethod
    def total_bytes(self) -> int: ...

    @abstractmethod
    def free_bytes(self) -> int:
        """Memory that no process has taken."""

    @abstractmethod
    def allocated_bytes(self) -> int:
        """Memory in this process's tensors. On a CPU, all of its resident memory."""

    @abstractmethod
    def used_bytes(self, *, shares_device: bool) -> int:
        """Memory that counts against this rank's budget: its tensors, its runtime and its graphs."""

    @abstractmethod
    def peak_bytes(self, work: Callable[[], object]) -> int:
        """The most tensor memory that is alive at once during `work`, beyond what was alive before."""

    def graph_pool(self) -> object:
        """A new memory pool for graphs to share. Only if `supports_graphs`."""
        raise NotImplementedError(f"{type(self).__name__} has no graphs")

    def new_graph(self, pool: object) -> Graph:
        """An empty graph whose tensors will come from `pool`. Only if `supports_graphs`."""
        raise NotImplementedError(f"{type(self).__name__} has no graphs")

    @abstractmethod
    def process_group(
        self, store: dist.Store, rank: int, size: int, host: str, timeout: timedelta, for_link: bool = False
    ) -> Any:
        """A process group for this device's tensors, whose sockets listen on `host`.

        It belongs to no default world, so a worker's death breaks only the groups that it is in. A link's
        group is set up to run beside a step and to be aborted.
        """

    def abort_process_group(self, group: Any) -> None:
        """Ends the group's operations, even those that wait for a dead peer."""
        group.abort()
