"""Brings a new prompt's KV from the disk or a peer into host memory, before the prompt is queued.

Whatever does not come is computed. A fetch is given up once computing would have been as quick.
"""

from collections.abc import Callable
from dataclasses import dataclass

from engine.scheduling.cost import CostModel
from engine.scheduling.kv.manager import KVManager
from engine.scheduling.sequence import Sequence
from engine.scheduling.tiers.copies import Copy, CopyEnded, Peer
from engine.scheduling.tiers.store import TierStore

_SHORTEST_WAIT_S = 1.0
_FORGIVENESS = 0.05  # How far a slow disk's speed goes back to the assumed one each time that it is avoided.


@dataclass
class _Fetch:
    sequence: Sequence
    then: Callable[[], None]
    deadline_s: float
    copies: int = 0  # Under way.
    reads_disk: bool = False


class Fetches:
    def __init__(self, store: TierStore, kv: KVManager, cost: CostModel) -> None:
        self._store, self._kv, self._cost = store, kv, cost
        self._open: dict[int, _Fetch] = {}  # By request id.
        self._overdue_reads: set[int] = set()  # By request id. While there is one, the disk is not read.

    def __len__(self) -> int:
        return len(self._open)

    def __contains__(self, request_id: int) -> bool:
        return request_id in self._open

    def begin(self, sequence: Sequence, peer: Peer | None, now_s: float, then: Callable[[], None]) -> None:
        """Calls `then` once there is nothing more to wait for, which may be at once."""
        if not (peer or self._store.disk.slot_of):
            return then()
        start = self._kv.cached_tokens(sequence)
        computing_s = self._cost.chunk_s(start, len(sequence.tokens) - start)
        fetch = self._open[sequence.id] = _Fetch(sequence, then, now_s + max(_SHORTEST_WAIT_S, computing_s))
        if not peer:
            return self._fetch(fetch, None, set())
        keys = self._kv.keys_to_probe(sequence, start)

        def probed(ended: CopyEnded) -> None:
            if self._open.get(sequence.id) is fetch:
                found = set(keys) - {keys[index] for index in ended.failed}
                self._fetch(fetch, peer, self._kv.with_whole_snapshots(found, sequence))

        return self._store.order(Copy(0, "probe", tuple(keys), peer=peer), probed)

    def cancel(self, request_id: int) -> None:
        self._open.pop(request_id, None)

    @property
    def next_deadline_s(self) -> float | None:
        return min((fetch.deadline_s for fetch in self._open.values()), default=None)

    def expire(self, now_s: float) -> None:
        for fetch in [each for each in self._open.values() if each.deadline_s <= now_s]:
            if fetch.reads_disk:
                self._overdue_reads.add(fetch.sequence.id)
                self._store.warn("reading is slower than computing")
            self._end(fetch)

    def _fetch(self, fetch: _Fetch, peer: Peer | None, at_peer: set[bytes]) -> None:
        store, kv, sequence = self._store, self._kv, fetch.sequence
        on_disk = {} if self._overdue_reads else store.disk.slot_of
        start = kv.cached_tokens(sequence)
        end = kv.cached_tokens(sequence, lambda key: kv.has(key) or key in on_disk or key in at_peer)
        keys = kv.keys_of_hit(sequence, end) if end > start else []
        store.host.use(keys, expected_back=True)  # So that the fetch does not evict the rest of its hit.
        missing = [key for key in keys if not kv.has(key)]
        speeds = store.speeds
        prefers_peer = speeds.pull_s < speeds.read_s
        is_pulled = {key for key in missing if key in at_peer and (prefers_peer or key not in on_disk)}
        fetching_s = len(is_pulled) * speeds.pull_s + (len(missing) - len(is_pulled)) * speeds.read_s
        if missing and fetching_s + len(missing) * speeds.load_s > self._cost.chunk_s(start, end - start):
            store.observe("read_s", store.limits.speeds.read_s, _FORGIVENESS)
            store.observe("pull_s", store.limits.speeds.pull_s, _FORGIVENESS)
            missing = []
        room = store.host.capacity - sum(key in store.host.slot_of for key in keys)
        slot_of = dict(zip(missing, store.host.reserve(min(len(missing), room))[0], strict=False))
        for source in (None, peer) if peer else (None,):
            if own := tuple(key for key in slot_of if (key in is_pulled) == bool(source)):
                slots = tuple(map(slot_of.__getitem__, own))
                self._order(fetch, Copy(0, "pull" if source else "read", own, slots, peer=source))
        if not fetch.copies:
            self._end(fetch)

    def _order(self, fetch: _Fetch, copy: Copy) -> None:
        def end(ended: CopyEnded) -> None:
            self._store.fetched(copy, ended.failed)
            if copy.kind == "read":
                fetch.reads_disk = False
                self._overdue_reads.discard(fetch.sequence.id)
                for index in ended.failed:
                    self._store.disk.drop(copy.keys[index])
            fetch.copies -= 1
            if not fetch.copies and self._open.get(fetch.sequence.id) is fetch:
                self._end(fetch)

        fetch.copies += 1
        fetch.reads_disk |= copy.kind == "read"
        self._store.order(copy, end)

    def _end(self, fetch: _Fetch) -> None:
        del self._open[fetch.sequence.id]
        fetch.then()
