"""A simulated worker's host memory and disk, whose copies are delayed, lost and damaged at random."""

from collections import deque

from engine.scheduling.tiers.copies import CopyEnded

_LANES = {"store": "pool", "load": "pool", "write": "disk", "read": "disk", "probe": "peer", "pull": "peer"}


class SimulatedTiers:
    def __init__(self, worker, rng, disk, workers, outcomes):
        """`disk` outlives the worker. It has each key's mark and content."""
        self._worker, self._rng, self.disk, self._workers = worker, rng, disk, workers
        self._store = worker.policy.scheduler.tiers
        self._host = {}  # By slot: its key and content.
        self.lanes = {name: deque() for name in _LANES.values()}
        self.outcomes = outcomes
        for key in list(disk)[self._store.disk.capacity :]:
            del disk[key]
        self._store.restore([(key, mark) for key, (mark, _) in disk.items()])

    def start(self, copy):
        self.lanes[_LANES[copy.kind]].append(copy)
        if copy.kind in ("store", "read", "pull"):
            self._host.update(dict.fromkeys(copy.slots, (None, "half-written")))

    def end_next(self, lane, now):
        copy, rng = self.lanes[lane].popleft(), self._rng
        chance = 0 if lane == "pool" else rng.choice([0, 0, 0, 0.2, 1])
        for key in copy.deleted:
            self.disk.pop(key, None)
        failed = [
            index for index in range(len(copy.keys)) if rng.random() < chance or not self._move(copy, index)
        ]
        self.outcomes.add((copy.kind, bool(failed)))
        self._worker.handle(CopyEnded(copy.id, tuple(failed), 1e-4, "it failed" * bool(failed)), now)

    def lend(self, key):
        in_host = (content for own, content in self._host.values() if own == key)
        return next(in_host, None) or self.disk.get(key, (0, None))[1]

    @property
    def pool_blocks(self):
        """Those that the policy holds for a store."""
        return [block for copy in self.lanes["pool"] if copy.kind == "store" for block in copy.blocks]

    def check_end(self):
        store = self._store
        for tier in (store.host, store.disk):
            assert not (tier.reserved or tier._pins) and len(tier._order) == len(tier.slot_of)
        assert all(self._host[slot][0] == key for key, slot in store.host.slot_of.items())
        assert not (self._worker.policy.fetches or self._worker.policy._early_grants or store._running)

    def _move(self, copy, index):
        key, memory = copy.keys[index], self._worker.memory
        if copy.kind in ("load", "write"):
            own, content = self._host[copy.slots[index]]
            assert own == key, "a slot was reused under a copy"
            if copy.kind == "load":
                memory[copy.blocks[index]] = list(content)
            else:
                self.disk[key] = (copy.marks[index], content)
            return True
        if copy.peer:
            lender = self._workers.get(copy.peer.hosts[0])
            content = lender and not lender.frozen and lender.tiers.lend(key)
        else:
            content = list(memory[copy.blocks[index]]) if copy.blocks else self.disk.get(key, (0, None))[1]
        if content and copy.slots:
            self._host[copy.slots[index]] = (key, content)
        return bool(content)
