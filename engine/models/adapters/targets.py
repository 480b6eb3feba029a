"""Which of a model's linear modules an adapter may change."""

import re
from typing import NamedTuple

import torch

from engine.models.spec import ModelSpec

_IN_A_LAYER = re.compile(r"(?:^|\.)(\d+)\.(.+)")


class Target(NamedTuple):
    layer: int  # -1 for a module outside the decoder layers.
    module: str  # Within the layer, such as "self_attn.q_proj".


def target_of(name: str) -> Target:
    """What precedes the layer's number depends on the class that the model was loaded as, and is ignored."""
    match = _IN_A_LAYER.search(name)
    return Target(int(match[1]), match[2]) if match else Target(-1, name)


def adaptable_modules(spec: ModelSpec) -> dict[Target, tuple[int, int]]:
    """With their outputs and inputs. Routers and routed experts are not among them."""
    if spec.transformers:
        from engine.models.transformers_backend.anatomy import anatomy_of  # It takes seconds to import.

        linears = anatomy_of(spec.transformers.config_json, torch.float32).token_linears
        return {target_of(name): shape for name, shape in linears.items()}
    hidden, inner = spec.hidden_size, spec.intermediate_size
    queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    attention = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, queries)}
    mlp = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    sparse_layers = spec.experts.layers if spec.experts else ()
    return {
        Target(layer, f"{block}.{name}_proj"): shape
        for layer in range(spec.layers)
        for block, shapes in (("self_attn", attention), ("mlp", {} if layer in sparse_layers else mlp))
        for name, shape in shapes.items()
    }
