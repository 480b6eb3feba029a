"""Which LoRA adapter is in which slot. Every worker has all of them. Pure.

The controller keeps their weights and sends them as commands. So a worker needs no file, and since its
commands arrive in order, it has an adapter before any request that names it.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from cluster.errors import NotNowError
from cluster.routing.dispatch import Dispatcher
from engine.models.adapters.weights import AdapterWeights, InstallAdapterLayer
from engine.scheduling.request import Adapter, Request


@dataclass(frozen=True)
class _Installed:
    adapter: Adapter
    weights: AdapterWeights

    def commands(self) -> Iterator[InstallAdapterLayer]:
        for layer, tensors in enumerate(self.weights.layers):
            yield InstallAdapterLayer(self.adapter.slot, layer, tensors)


AdaptersRecord = tuple[dict[str, Adapter], dict[int, _Installed]]


class Adapters:
    def __init__(self, dispatcher: Dispatcher, slots: int) -> None:
        self._dispatcher, self.slots = dispatcher, slots
        self.by_name: dict[str, Adapter] = {}  # Replaced, and never changed, so that a caller may keep it.
        self._by_slot: dict[int, _Installed] = {}  # A removed adapter stays until its slot is taken.

    def record(self) -> AdaptersRecord:
        return self.by_name, dict(self._by_slot)

    def restore(self, record: AdaptersRecord) -> None:
        self.by_name, self._by_slot = record

    def add(self, name: str, source: str, weights: AdapterWeights) -> None:
        """It replaces any adapter of that name, whose requests end on the weights that they began with."""
        taken = {adapter.slot for adapter in self.by_name.values() if adapter.name != name}
        taken |= {each.request.adapter_slot for each in self._dispatcher.requests.by_handle.values()}
        free = [slot for slot in range(1, self.slots + 1) if slot not in taken]
        if not free:
            raise NotNowError(
                f"all {self.slots} slots of --max-loras are taken; a removed adapter keeps its slot until "
                "its requests have ended"
            )
        slot = min(free, key=lambda each: each in self._by_slot)
        self._by_slot[slot] = installed = _Installed(Adapter(name, source, slot, weights.digest), weights)
        self.by_name = self.by_name | {name: installed.adapter}
        for worker_id in self._dispatcher.workers:
            self._send(worker_id, installed)

    def remove(self, name: str) -> None:
        self.by_name = {key: adapter for key, adapter in self.by_name.items() if key != name}

    def send_all(self, worker_id: str) -> None:
        for installed in self._by_slot.values():
            self._send(worker_id, installed)

    def can_serve(self, request: Request) -> bool:
        """False if its adapter has lost its slot since the request was validated."""
        slot = request.adapter_slot
        return not slot or (slot in self._by_slot and self._by_slot[slot].adapter.key in request.extra_keys)

    def _send(self, worker_id: str, installed: _Installed) -> None:
        for command in installed.commands():
            self._dispatcher.send(worker_id, command)
