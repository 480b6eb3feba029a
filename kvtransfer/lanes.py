"""Which rank sends which layers and heads to which, between workers of any two shapes. Pure."""

from dataclasses import dataclass

from engine.models.spec import ModelSpec
from engine.parallel import Parallel, Share


@dataclass(frozen=True)
class Lane:
    """Layers and heads are counted in the whole model."""

    sender: Share
    receiver: Share
    layers: range
    kv_heads: range

    def end(self, sending: bool) -> Share:
        return self.sender if sending else self.receiver

    def within(self, sending: bool) -> tuple[slice, slice]:
        """The layers and heads in that end's own cache."""
        end = self.end(sending)
        return _shifted(self.layers, end.layers), _shifted(self.kv_heads, end.kv_heads)


def lanes_between(spec: ModelSpec, sender: Parallel, receiver: Parallel) -> list[Lane]:
    """Every receiving rank gets each of its values once. Ranks with copies of a head take turns."""
    copies, lanes = max(1, sender.tensor // spec.kv_heads), []
    for to in (Share(spec, receiver, rank) for rank in range(receiver.ranks)):
        for source in (Share(spec, sender, rank) for rank in range(sender.ranks)):
            layers, heads = _overlap(source.layers, to.layers), _overlap(source.kv_heads, to.kv_heads)
            if layers and heads and source.part % copies == to.part % copies:
                lanes.append(Lane(source, to, layers, heads))
    return lanes


def most_lanes(spec: ModelSpec, own: Parallel, peer: Parallel, sending: bool) -> int:
    """That one rank has in one link."""
    lanes = lanes_between(spec, *((own, peer) if sending else (peer, own)))
    return max(sum(lane.end(sending).rank == rank for lane in lanes) for rank in range(own.ranks))


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def _shifted(some: range, held: range) -> slice:
    return slice(some.start - held.start, some.stop - held.start)
