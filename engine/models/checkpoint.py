"""Reads tensors from safetensors shards, one at a time."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from engine.errors import SetupError, first_line

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
# Some checkpoints store a tied output layer, or RoPE's frequencies, although both are derived.
_REDUNDANT = ("lm_head.weight", "rotary_emb.inv_freq")


class Checkpoint:
    def __init__(self, shards: list[Path], progress: Callable[[float], None] = lambda share: None) -> None:
        self._unread: dict[str, Any] = {}
        for shard in shards:
            try:
                file = safe_open(shard, "pt")
            except (SafetensorError, OSError) as error:
                raise SetupError(f"cannot read {shard.name}: {first_line(error)}") from error
            self._unread |= dict.fromkeys(file.keys(), file)
        self._total, self._progress = len(self._unread), progress

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def take(self, name: str, *shape: int) -> torch.Tensor:
        if name not in self._unread:
            raise SetupError(f"the checkpoint has no tensor {name}")
        tensor: torch.Tensor = self._unread.pop(name).get_tensor(name)
        if tensor.dtype not in _FLOATS:
            raise SetupError(f"{name} is quantised to {tensor.dtype}, which is not supported")
        if tensor.shape != shape:
            raise SetupError(f"{name} has shape {tuple(tensor.shape)}, but config.json implies {shape}")
        self._progress(1 - len(self._unread) / self._total)
        return tensor

    def check_all_taken(self) -> None:
        """A weight that the model ignored would give wrong tokens and no other sign."""
        if unused := [name for name in self._unread if not name.endswith(_REDUNDANT)]:
            raise SetupError(
                f"the checkpoint has {len(unused)} tensor(s) that the model does not use, such as {unused[0]}"
            )
