"""Reads tensors from safetensors shards, one at a time, under the names that transformers gives them."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from engine.errors import SetupError, first_line
from engine.kernels.linear.method import LinearShard, LinearWeight
from engine.kernels.linear.unquantized import FloatWeight
from engine.models.quantized import layouts
from engine.models.spec import StoredQuantization

EMBEDDINGS, OUTPUT_LAYER = "model.embed_tokens.weight", "lm_head.weight"

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_DERIVED = "rotary_emb.inv_freq"  # Older checkpoints store RoPE's frequencies.
# The prefix depends on what was saved: the bare decoder, the causal model, or one with image inputs.
_PREFIXES = re.compile(r"^(model\.|language_model\.)*")
_VISION = ("vision_tower.", "multi_modal_projector.")
_STACKED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")
_SAMPLED_BYTES = 512  # From each end and from the middle of a tensor.


def cut(tensor: torch.Tensor, rows: range | None, columns: range | None) -> torch.Tensor:
    for dim, kept in enumerate((rows, columns)):
        tensor = tensor if kept is None else tensor.narrow(dim, kept.start, len(kept))
    return tensor


@dataclass(frozen=True)
class _Stored:
    shard: Path
    name: str
    index: tuple[int | slice, ...] = ()  # For one expert's weight in a stack of them.

    def read(self) -> torch.Tensor:
        """A view of the file, mapped for this tensor alone, so that what was read leaves memory with it."""
        tensor: torch.Tensor = open_shard(self.shard).get_tensor(self.name)
        return tensor[self.index]


class Checkpoint:
    def __init__(self, shards: list[Path], progress: Callable[[float], None] = lambda share: None) -> None:
        """Of two tensors with one name, the later shard's counts, as in transformers."""
        self.shards, self._unread = shards, dict[str, _Stored]()
        for shard in shards:
            for name, stored in _text_tensors(shard):
                if (earlier := self._unread.get(name, stored)).name != stored.name:
                    raise SetupError(f"the checkpoint has {name} twice, as {earlier.name} and {stored.name}")
                self._unread[name] = stored
        self._total, self.progress = len(self._unread), progress
        self._zero_biases: set[str] = set()
        self._left_to_others: list[str] = []

    def __contains__(self, name: object) -> bool:
        return name in self._unread

    def take(
        self, name: str, *shape: int, rows: range | None = None, columns: range | None = None
    ) -> torch.Tensor:
        if name not in self._unread:
            module = name.removeprefix("model.").removesuffix("weight")
            alike = next((each.name for each in self._unread.values() if module in each.name), None)
            raise SetupError(f"the checkpoint has no tensor {name}" + (f"; it has {alike}" if alike else ""))
        tensor = self._unread.pop(name).read()
        if tensor.dtype == torch.float64:
            tensor = tensor.float()
        if tensor.dtype not in _FLOATS:
            raise SetupError(f"{name} is quantised to {tensor.dtype}, which is not supported")
        if tensor.shape != shape:
            raise SetupError(f"{name} has shape {tuple(tensor.shape)}, but config.json implies {shape}")
        self.progress(1 - len(self._unread) / self._total)
        return cut(tensor, rows, columns)

    def take_linear(self, shard: LinearShard, stored: StoredQuantization | None) -> LinearWeight:
        """In the format that it is stored in. It may be a view of the file."""
        module, shape = shard.module, (shard.outputs, shard.inputs)
        if not layouts.is_quantized(module, self):
            return FloatWeight(self.take(f"{module}.weight", *shape)).cut(shard.own_outputs, shard.own_inputs)
        names = {part: f"{module}.{part}" for part in layouts.PARTS}
        parts = {part: self._unread.pop(name).read() for part, name in names.items() if name in self}
        weight = layouts.read_linear(module, parts, stored)
        if weight.shape != shape:
            raise SetupError(f"{module} has shape {tuple(weight.shape)}, but config.json implies {shape}")
        # GPTQ's tools give every layer a bias, of zeros if it had none.
        if (bias := self._unread.get(f"{module}.bias")) and not bias.read().any():
            self._zero_biases.add(f"{module}.bias")
        self.progress(1 - len(self._unread) / self._total)
        return weight.cut(shard.own_outputs, shard.own_inputs)

    def take_kv_scales(self, attention: str) -> tuple[float, float]:
        places = (attention, f"{attention}.k_proj", f"{attention}.v_proj")
        names = [place + ending for place in places for ending in layouts.KV_SCALES]
        return layouts.kv_scales_of({name: self._unread.pop(name).read() for name in names if name in self})

    def tied_table(self) -> str | None:
        """Where config.json ties the embeddings and the output layer, the tensor that serves as both.

        None if both are stored and differ, as after merging a fine-tune. transformers then unties them.
        """
        if layouts.is_quantized(OUTPUT_LAYER.removesuffix(".weight"), self):
            return None
        if OUTPUT_LAYER not in self:
            return EMBEDDINGS
        if EMBEDDINGS not in self:
            return OUTPUT_LAYER
        equal = torch.equal(self._unread[EMBEDDINGS].read(), self._unread[OUTPUT_LAYER].read())
        return EMBEDDINGS if equal else None

    def leave(self, prefixes: list[str]) -> None:
        """For the modules that other ranks hold."""
        self._left_to_others += prefixes

    def check_all_taken(self, but: tuple[str, ...]) -> None:
        """A weight that the model ignored would give wrong tokens and no other sign."""
        but += tuple(self._left_to_others)
        left = (name for name in self._unread if name not in self._zero_biases and not name.startswith(but))
        if unused := [name for name in left if not name.endswith((_DERIVED, *layouts.UNUSED))]:
            why = "; config.json declares no such bias" if unused[0].endswith(".bias") else ""
            raise SetupError(
                f"the checkpoint has {len(unused)} tensor(s) that the model does not use, "
                f"such as {unused[0]}{why}"
            )

    def weights_id(self) -> str:
        """A hash of a sample of every tensor, so equal on every node that has a copy of the files."""
        digest = hashlib.sha256()
        for shard in self.shards:
            for sample in _samples(shard):
                digest.update(sample)
        return digest.hexdigest()[:16]


def open_shard(shard: Path) -> Any:
    try:
        return safe_open(shard, "pt")
    except (SafetensorError, OSError) as error:
        raise SetupError(f"cannot read {shard.name}: {first_line(error)}") from error


def _samples(shard: Path) -> Iterator[bytes]:
    """Not from a mapped file, where the kernel's reading ahead could fetch most of a large model."""
    with shard.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        data_start = file.tell()
        for name in sorted(header):
            first, end = header[name]["data_offsets"]
            yield name.encode()
            for start in (first, (first + end) // 2, max(first, end - _SAMPLED_BYTES)):
                yield os.pread(file.fileno(), min(_SAMPLED_BYTES, end - start), data_start + start)


def _text_tensors(shard: Path) -> Iterator[tuple[str, _Stored]]:
    file = open_shard(shard)
    for stored_as in file.keys():  # noqa: SIM118 - it is no dict
        bare = _PREFIXES.sub("", stored_as)
        name = bare if bare.startswith("lm_head.") else f"model.{bare}"
        stacked = _STACKED_EXPERTS.fullmatch(name)
        if stacked and len(shape := file.get_slice(stored_as).get_shape()) == 3:
            experts, half = shape[0], shape[1] // 2
            halves = {"gate": slice(half), "up": slice(half, None)}
            for projection, rows in ({"down": slice(None)} if stacked[2] == "down" else halves).items():
                for expert in range(experts):
                    yield (
                        f"{stacked[1]}.{expert}.{projection}_proj.weight",
                        _Stored(shard, stored_as, (expert, rows)),
                    )
        elif not bare.startswith(_VISION):
            yield name, _Stored(shard, stored_as)
