"""Model shapes and random weights, for measuring speed with no download."""

import zlib
from pathlib import Path
from typing import Any

import torch

from engine.kernels.linear.method import LinearShard, LinearWeight
from engine.kernels.linear.unquantized import FloatWeight
from engine.models.checkpoint import EMBEDDINGS, cut
from engine.models.spec import StoredQuantization

_LLAMA_3_1: dict[str, Any] = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131072,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500000.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
# What each model's config.json says.
SHAPES: dict[str, dict[str, Any]] = {
    "llama-3.1-8b": _LLAMA_3_1
    | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32},
    "llama-3.1-70b": _LLAMA_3_1
    | {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64},
    "qwen3-0.6b": {
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "vocab_size": 151936,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 40960,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1000000.0},
    },
}


def is_built_in(model: str) -> bool:
    return model.lower() in SHAPES and not Path(model).exists()


class RandomWeights:
    """Stands in for a `Checkpoint`. Seeded by name, so that workers on like devices agree."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._generator = dtype, torch.Generator(device)

    def __contains__(self, name: str) -> bool:
        return not name.endswith(".bias")

    def take(
        self, name: str, *shape: int, rows: range | None = None, columns: range | None = None
    ) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=self._dtype, device=self._generator.device)
        if len(shape) <= 1:
            return tensor.fill_(1)
        bound = (3 / shape[1]) ** 0.5  # Keeps activations near 1, as zeros would flatter a GPU's speed.
        tensor.uniform_(-bound, bound, generator=self._generator.manual_seed(zlib.crc32(name.encode())))
        return cut(tensor, rows, columns)

    def take_linear(self, shard: LinearShard, stored: StoredQuantization | None) -> LinearWeight:
        name, shape = f"{shard.module}.weight", (shard.outputs, shard.inputs)
        return FloatWeight(self.take(name, *shape, rows=shard.own_outputs, columns=shard.own_inputs))

    def take_kv_scales(self, attention: str) -> tuple[float, float]:
        return 1.0, 1.0

    def tied_table(self) -> str:
        return EMBEDDINGS

    def weights_id(self) -> str:
        return "dummy"

    def leave(self, prefixes: list[str]) -> None:
        pass

    def check_all_taken(self, but: tuple[str, ...]) -> None:
        """Weights are made as they are asked for, so none is left over."""
