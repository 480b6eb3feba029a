"""How a worker would come by a prompt's KV: from its pool, from a tier, from a peer or by computing. Pure."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from cluster.routing.prefix_index import LENDABLE
from cluster.routing.workers import WorkerState
from cluster.timeline import KVSource
from engine.scheduling.kv.holdings import IN_POOL
from engine.scheduling.kv.keys import Marks
from engine.scheduling.request import Request

_SHORTLIST = 3
_MARKS_TRIED = 24
_PULL_OVERHEAD_S = 0.005  # Two connections, and a wait for the running step.


class Reuse(NamedTuple):
    tokens: int = 0
    source: KVSource = "none"  # The slowest place that any of them come from.
    fetch_s: float = 0.0  # From the disk or a peer, while the prompts ahead of it are computed.
    load_s: float = 0.0
    lender: WorkerState | None = None
    is_declined: bool = False  # More is held, and is quicker to compute.

    def describe(self) -> str:
        place = {
            "none": "none of its KV is reused",
            "pool": "its prefix is in the KV pool",
            "host": "its prefix is loaded from host memory",
            "disk": "its prefix is read from disk",
            "peer": f"its prefix is pulled from {self.lender.id if self.lender else ''}",
        }[self.source]
        return place + (", as more would be slower to fetch than to compute" if self.is_declined else "")


@dataclass(frozen=True, slots=True)
class Lookup:
    """A request, and the workers that hold the most of it."""

    request: Request
    marks: Marks
    holders: list[WorkerState]
    lenders: list[tuple[int, WorkerState]]  # With the tokens that each could lend, the most first.

    @classmethod
    def of(cls, request: Request, marks: Marks, workers: Collection[WorkerState]) -> "Lookup":
        holders = _best_holders(marks, workers) if marks else []
        lendable = [(each.prefixes.tokens(marks, LENDABLE), each) for each in holders if each.ready.peer]
        return cls(request, marks, holders, sorted(lendable, key=lambda each: -each[0]))

    @property
    def length(self) -> int:
        return len(self.request.prompt) + len(self.request.output)

    def best_reuse(self, worker: WorkerState) -> Reuse:
        """The way that ends the prefill soonest."""
        if not worker.ready.peer:
            tokens = worker.prefixes.tokens(self.marks, IN_POOL)
            return Reuse(tokens, "pool") if tokens else Reuse()
        depths = worker.prefixes.depths(self.marks)
        ways = [Reuse(depths.pool, "pool") if depths.pool else Reuse()]
        capacity, speeds = worker.ready.capacity, worker.speed.copies or worker.ready.capacity.copy_speeds

        def way(tokens: int, source: KVSource, fetch_s: float, lender: WorkerState | None = None) -> Reuse:
            return Reuse(
                tokens, source, fetch_s, capacity.blocks_of(tokens - depths.pool) * speeds.load_s, lender
            )

        if depths.host > depths.pool:
            ways.append(way(depths.host, "host", 0.0))
        read_s = capacity.blocks_of(depths.disk - depths.host) * speeds.read_s
        if depths.disk > depths.host:
            ways.append(way(depths.disk, "disk", read_s))
        for tokens, lender in self.lenders:
            # Ranks that hold other layers could not exchange whole blocks.
            has_same_layers = lender.ready.parallel.pipeline == worker.ready.parallel.pipeline
            if tokens > depths.disk and has_same_layers and lender.revision == worker.revision:
                pull_s = _PULL_OVERHEAD_S + capacity.blocks_of(tokens - depths.disk) * speeds.pull_s
                ways.append(way(tokens, "peer", read_s + pull_s, lender))
                break

        def seconds(each: Reuse) -> float:
            return (
                each.fetch_s + each.load_s + capacity.prefill_s(each.tokens, self.length, self.request.tiles)
            )

        best = min(ways, key=seconds)
        return best if best is ways[-1] else best._replace(is_declined=True)


def _best_holders(marks: Marks, workers: Collection[WorkerState]) -> list[WorkerState]:
    """A few workers, the longest prefix first. A prefix that more workers have does not count."""
    holders, better = workers, list[WorkerState]()
    stride = max(4, len(marks) // _MARKS_TRIED)
    for mark in marks[stride - 1 :: stride] + marks[-1:]:
        # Nearly all may have a system prompt, so it stops looking once too many do.
        found = list(islice((each for each in holders if mark in each.prefixes.places), _SHORTLIST + 1))
        if len(found) <= _SHORTLIST:
            holders, better = found, found + better
        if not holders:
            break
    return list(dict.fromkeys(better))[:_SHORTLIST]
