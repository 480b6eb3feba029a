"""Chooses the workers for a request. Pure."""

from dataclasses import dataclass

from cluster.links import Link, Links
from cluster.messages import Role
from cluster.records import Member


@dataclass(frozen=True, slots=True)
class Placement:
    worker_id: str  # It writes the answer.
    link: Link | None = None  # Set if another worker reads the prompt.
    lacks_link: bool = False  # Both pools are alive, but no link joins them here.


def choose(members: dict[str, Member], links: Links, length: int, tokens_left: int) -> Placement | None:
    """The least loaded of each pool. While a pool is empty, the other does both phases."""
    candidates = [member for member in members.values() if member.is_open]
    if not candidates:
        return None
    role: Role = "prefill" if tokens_left == 1 else "decode"
    writer = min(candidates, key=lambda each: (each.role != role, each.load_tokens))
    if tokens_left == 1 or writer.role != "decode":
        return Placement(writer.id)

    def cost(link: Link) -> int:
        # A reader on the same node is worth waiting behind one more prompt of this length.
        return members[link.sender].load_tokens + (0 if link.is_local else length)

    link = min((each for each in links.of(writer.id) if members[each.sender].is_open), key=cost, default=None)
    return Placement(writer.id, link, not link and any(each.role == "prefill" for each in candidates))
