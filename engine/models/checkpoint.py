"""Reads tensors from safetensors shards, one at a time."""

import re
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from engine.errors import SetupError, first_line

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
# Some checkpoints store a tied output layer, or RoPE's frequencies, although both are derived.
_REDUNDANT = ("lm_head.weight", "rotary_emb.inv_freq")
# A checkpoint that also sees has its text model under one of two prefixes.
_TEXT_PREFIX = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")
_VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")


def cut(tensor: torch.Tensor, rows: range | None, columns: range | None) -> torch.Tensor:
    for dim, kept in enumerate((rows, columns)):
        tensor = tensor if kept is None else tensor.narrow(dim, kept.start, len(kept))
    return tensor


class Checkpoint:
    def __init__(self, shards: list[Path], progress: Callable[[float], None] = lambda share: None) -> None:
        self._unread: dict[str, tuple[Path, str]] = {}
        for shard in shards:
            try:
                file = safe_open(shard, "pt")
            except (SafetensorError, OSError) as error:
                raise SetupError(f"cannot read {shard.name}: {first_line(error)}") from error
            names = (name for name in file.keys() if not _VISION.match(name))  # noqa: SIM118 - it is no dict
            self._unread |= {_TEXT_PREFIX.sub("", name): (shard, name) for name in names}
        self._total, self._progress = len(self._unread), progress

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def take(
        self, name: str, *shape: int, rows: range | None = None, columns: range | None = None
    ) -> torch.Tensor:
        """A view of the file, mapped for this tensor alone, so that what was read leaves memory with it."""
        if name not in self._unread:
            raise SetupError(f"the checkpoint has no tensor {name}")
        shard, stored_as = self._unread.pop(name)
        tensor: torch.Tensor = safe_open(shard, "pt").get_tensor(stored_as)
        if tensor.dtype not in _FLOATS:
            raise SetupError(f"{name} is quantised to {tensor.dtype}, which is not supported")
        if tensor.shape != shape:
            raise SetupError(f"{name} has shape {tuple(tensor.shape)}, but config.json implies {shape}")
        self._progress(1 - len(self._unread) / self._total)
        return cut(tensor, rows, columns)

    def check_all_taken(self, but: tuple[str, ...]) -> None:
        """A weight that the model ignored would give wrong tokens and no other sign."""
        if unused := [
            name for name in self._unread if not (name.endswith(_REDUNDANT) or name.startswith(but))
        ]:
            raise SetupError(
                f"the checkpoint has {len(unused)} tensor(s) that the model does not use, such as {unused[0]}"
            )
