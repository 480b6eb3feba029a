"""One rank's shard of the adapters that are installed."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from safetensors.torch import load

from engine.kernels.interface import Kernels
from engine.kernels.linear.method import LinearShard
from engine.kernels.lora import LoraStack, LowRank
from engine.models.adapters.targets import target_of
from engine.models.adapters.weights import InstallAdapterLayer
from engine.models.checkpoint import cut
from engine.models.spec import LoraLimits


class AdapterSlots:
    def __init__(self, limits: LoraLimits | None, kernels: Kernels) -> None:
        """With no `limits` it holds nothing, and costs a step nothing."""
        self._limits, self._kernels = limits, kernels
        self._by_layer = defaultdict[int, list[tuple[LoraStack, Sequence[LinearShard]]]](list)

    def stack_for(self, shards: Sequence[LinearShard]) -> LoraStack | None:
        """Makes room for the updates of a projection that fuses these modules."""
        if not self._limits:
            return None
        parts = [len(shard.own_outputs or range(shard.outputs)) for shard in shards]
        inputs, kernels = len(shards[0].own_inputs or range(shards[0].inputs)), self._kernels
        stack = LoraStack(self._limits, inputs, parts, kernels.device, kernels.activation_dtype)
        self._by_layer[target_of(shards[0].module).layer].append((stack, shards))
        return stack

    def select(self, slots: torch.Tensor) -> None:
        """Gives the adapter slot of each row of the projections that follow."""
        if self._limits:
            self._kernels.select_adapters(slots, self._limits.slots)

    def install(self, piece: InstallAdapterLayer) -> None:
        if piece.layer not in self._by_layer:  # It is another pipeline stage's.
            return
        tensors = load(piece.tensors)

        def update(shard: LinearShard) -> LowRank | None:
            module = target_of(shard.module).module
            if f"{module}.down" not in tensors:
                return None
            down, up, scale = (tensors.pop(f"{module}.{name}") for name in ("down", "up", "scale"))
            return cut(down, None, shard.own_inputs), cut(up, shard.own_outputs, None).float() * scale

        for stack, shards in self._by_layer[piece.layer]:
            stack.install(piece.slot, [update(shard) for shard in shards])
        assert not tensors, f"no projection takes the adapter's {min(tensors)}"
