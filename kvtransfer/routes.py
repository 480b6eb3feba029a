"""Which rank sends which layers and heads to which, between workers of any two shapes. Pure."""

from collections import Counter
from dataclasses import dataclass
from functools import lru_cache

from engine.distributed.parallel import Parallel, Shard
from engine.models.spec import ModelSpec
from kvtransfer.protocol import Lane


@dataclass(frozen=True)
class ShardRoute:
    """The KV that one rank sends to one other. Layers and heads are counted in the whole model."""

    sender: Shard
    receiver: Shard
    layers: range
    kv_heads: range

    @property
    def lane(self) -> Lane:
        return (
            self.sender.rank % self.sender.parallel.data_ranks,
            self.receiver.rank % self.receiver.parallel.data_ranks,
        )

    def end(self, sending: bool) -> Shard:
        return self.sender if sending else self.receiver

    def within(self, sending: bool) -> tuple[range, range]:
        """The route's layers and heads, counted within the sender's or the receiver's shard."""
        end = self.end(sending)
        return _relative(self.layers, end.layers), _relative(self.kv_heads, end.kv_heads)


def routes_between(spec: ModelSpec, sender: Parallel, receiver: Parallel) -> list[ShardRoute]:
    """Each receiving rank gets its KV once in each lane. TP ranks with the same head split the work."""
    copies = max(1, sender.dense_ranks // spec.kv_heads)
    routes = []
    sources = [Shard(spec, sender, rank) for rank in range(sender.ranks)]
    for target in (Shard(spec, receiver, rank) for rank in range(receiver.ranks)):
        for source in sources:
            layers = _overlap(source.layers, target.layers)
            heads = _overlap(source.kv_heads, target.kv_heads)
            if layers and heads and source.tp_rank % copies == target.tp_rank % copies:
                routes.append(ShardRoute(source, target, layers, heads))
    return routes


@lru_cache(4)
def most_routes(spec: ModelSpec, own: Parallel, peer: Parallel, sending: bool) -> int:
    """The most shard routes that any one rank of `own` has in a link with `peer`."""
    routes = routes_between(spec, own, peer) if sending else routes_between(spec, peer, own)
    return max(Counter(route.end(sending).rank for route in routes).values())


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def _relative(part: range, whole: range) -> range:
    return range(part.start - whole.start, part.stop - whole.start)
