"""The low-rank updates that LoRA adapters add to one projection."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
import torch

from engine.models.spec import LoraLimits
from engine.platforms.registry import platform_of

_OVERRUN = 64  # The CPU's kernel reads whole vectors, and so this many values past the end.

LowRank = tuple[torch.Tensor, torch.Tensor]  # [rank, inputs], and [outputs, rank] with its scale applied.


class LoraStack:
    """Room for every slot's update, at fixed addresses, since graphs hold those.

    A fused projection has several parts, such as q, k and v, each with an update of its own.
    """

    def __init__(
        self, limits: LoraLimits, inputs: int, parts: Sequence[int], device: torch.device, dtype: torch.dtype
    ) -> None:
        """`parts` are the outputs of each."""
        self.bounds = list(accumulate(parts, initial=0))
        self.down = torch.zeros(limits.slots, len(parts), limits.rank, inputs, device=device, dtype=dtype)
        up = self.down.new_zeros(limits.slots * limits.rank * sum(parts) + _OVERRUN)
        self.up = up[:-_OVERRUN].view(limits.slots, limits.rank, -1)
        self.ranks = np.zeros((limits.slots, len(parts)), np.int64)  # The rest of each update is zeros.
        self.input_order: slice | torch.Tensor = slice(None)  # That of the projection's weight.

    def install(self, slot: int, updates: Sequence[LowRank | None]) -> None:
        """Replaces a slot's updates, after the steps already launched. It does not wait for the device."""
        is_pinned = platform_of(self.down.device).is_accelerator
        down, up = (
            torch.zeros(each.shape[1:], dtype=each.dtype, pin_memory=is_pinned)
            for each in (self.down, self.up)
        )
        for part, (update, (start, stop)) in enumerate(zip(updates, pairwise(self.bounds), strict=True)):
            self.ranks[slot - 1, part] = rank = len(update[0]) if update else 0
            if update:
                down[part, :rank], up[:rank, start:stop] = update[0][:, self.input_order], update[1].T
        self.down[slot - 1].copy_(down, non_blocking=True)
        self.up[slot - 1].copy_(up, non_blocking=True)

    def add_reference(self, x: torch.Tensor, slots: torch.Tensor, out: torch.Tensor) -> None:
        """Adds each row's update to `out`, in plain torch. It multiplies by all slots, and keeps one."""
        is_own = slots[:, None] == torch.arange(1, len(self.down) + 1, device=slots.device)
        low = torch.where(is_own[..., None, None], torch.einsum("ti,spri->tspr", x, self.down), 0.0)
        for part, (start, stop) in enumerate(pairwise(self.bounds)):
            out[:, start:stop] += torch.einsum("tsr,sro->to", low[:, :, part], self.up[..., start:stop])
