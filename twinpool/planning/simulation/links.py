"""Hand-offs that take their bytes over the speed of each end's port."""

from collections import defaultdict, deque
from functools import cache

from engine.distributed.parallel import Parallel, Shard
from engine.models.spec import ModelSpec
from kvtransfer.protocol import MIN_LAYER_PIECES, Lane, Transfer, TransferEnded
from twinpool.planning.profiles.profile import Profile
from twinpool.planning.simulation.clock import Clock
from twinpool.planning.simulation.worker import SimulatedWorker


class SimulatedLinks:
    def __init__(self, clock: Clock, profile: Profile, block_size: int) -> None:
        self._clock, self._bytes_per_s = clock, profile.link_bytes_per_s
        self._block_bytes = block_size * profile.kv_bytes_per_token // profile.spec.kv_layout.token_groups
        self._busiest_share = cache(lambda *ends: _busiest_share(profile.spec, *ends))
        # By link and lane: those that have been announced, each with when its KV will be written.
        self._announced: defaultdict[tuple[int, Lane], deque[tuple[Transfer, float]]] = defaultdict(deque)

    def send(self, sender: SimulatedWorker, receiver: SimulatedWorker, transfer: Transfer) -> None:
        written_s = sender.stages_free_s[-1] if transfer.during_step else 0.0
        self._announced[transfer.link_id, transfer.lane].append((transfer, written_s))
        receiver.tell(transfer.announce)

    def receive(self, sender: SimulatedWorker, receiver: SimulatedWorker, transfer: Transfer) -> None:
        sent, written_s = self._announced[transfer.link_id, transfer.lane].popleft()
        size_bytes = len(sent.blocks) * self._block_bytes
        share = self._busiest_share(sender.profile.parallel, receiver.profile.parallel)
        moving_s = size_bytes * share / self._bytes_per_s
        ends_s = written_s + moving_s / MIN_LAYER_PIECES
        for end, rank in zip((sender, receiver), sent.lane, strict=True):
            end.ports_free_s[rank] = max(end.ports_free_s[rank], self._clock.now_s) + moving_s
            ends_s = max(ends_s, end.ports_free_s[rank])
        self._clock.at(ends_s, _end, (sender, receiver), TransferEnded(sent.request_id, size_bytes))


def _end(ends: tuple[SimulatedWorker, SimulatedWorker], ended: TransferEnded) -> None:
    for worker in ends:
        worker.tell(ended)


def _busiest_share(spec: ModelSpec, sender: Parallel, receiver: Parallel) -> float:
    """Of a sequence's KV, that any one rank moves. TP ranks that have the same KV head each get a copy."""
    received = len(Shard(spec, receiver).kv_heads) / spec.kv_heads / receiver.pipeline
    senders, receivers = (each.dense_ranks * each.pipeline for each in (sender, receiver))
    return received * max(1, receivers / senders)
