"""A large mixture of experts to plan for."""

from functools import cache

from engine.models.config import spec_of
from twinpool.planning.prices.gpus import GPUS
from twinpool.planning.profiles.hardware import estimate_profile

SPARSE = {  # Qwen3-235B-A22B's sizes, with half its layers.
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 4096,
    "num_hidden_layers": 47,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1536,
    "max_position_embeddings": 40960,
}


@cache
def sparse_profile(shape):
    return estimate_profile(spec_of(SPARSE), GPUS["h200"], None, shape)
