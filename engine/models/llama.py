"""Llama, and the families that differ from it only in their weights and windows.

Mistral adds a sliding window, Qwen2 biases, and Qwen3 a norm over each head's queries and keys.
"""

import torch

from engine.batch import Batch
from engine.device import LayerProgress
from engine.kernels.interface import Attention, AttentionLayer, Kernels, Norm, Projection
from engine.kv_cache import KVCache
from engine.models.checkpoint import Checkpoint
from engine.models.dummy import RandomWeights
from engine.models.spec import ModelSpec


class Layer:
    def __init__(
        self, index: int, spec: ModelSpec, weights: Checkpoint | RandomWeights, kernels: Kernels
    ) -> None:
        prefix, hidden, inner = f"model.layers.{index}", spec.hidden_size, spec.intermediate_size
        q, kv = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim

        def norm(name: str, size: int) -> Norm:
            return Norm(weights.take(f"{prefix}.{name}.weight", size).to(kernels.device), spec.norm_eps)

        def fuse(
            outputs: dict[str, int], inputs: int, before: Norm | None = None, gated: bool = False
        ) -> Projection:
            parts = {f"{prefix}.{name}_proj": size for name, size in outputs.items()}
            weight = torch.cat([weights.take(f"{name}.weight", size, inputs) for name, size in parts.items()])
            bias = None
            if any(f"{name}.bias" in weights for name in parts):
                bias = torch.cat([weights.take(f"{name}.bias", size) for name, size in parts.items()])
            return kernels.projection(weight, bias, before, gated)

        qkv = {"self_attn.q": q, "self_attn.k": kv, "self_attn.v": kv}
        self.qkv = fuse(qkv, hidden, norm("input_layernorm", hidden))
        self.output = fuse({"self_attn.o": hidden}, q)
        gate_up = {"mlp.gate": inner, "mlp.up": inner}
        self.gate_up = fuse(gate_up, hidden, norm("post_attention_layernorm", hidden), gated=True)
        self.down = fuse({"mlp.down": hidden}, inner)
        head_norms = ("self_attn.q_norm", "self_attn.k_norm") if spec.family == "qwen3" else ()
        self.attention = AttentionLayer(
            index, spec.layer_windows[index], *(norm(name, spec.head_dim) for name in head_norms)
        )

    def __call__(self, hidden: torch.Tensor, attend: Attention) -> None:
        """Adds this layer's work to `hidden`, which is [tokens, hidden_size]."""
        self.output(attend(self.qkv(hidden), self.attention), add_to=hidden)
        self.down(self.gate_up(hidden), add_to=hidden)


class Llama:
    def __init__(self, spec: ModelSpec, weights: Checkpoint | RandomWeights, kernels: Kernels) -> None:
        self.spec, self.kernels = spec, kernels
        shape = (spec.vocab_size, spec.hidden_size)
        self.embeddings = kernels.embeddings(weights.take("model.embed_tokens.weight", *shape))
        self.layers = [Layer(index, spec, weights, kernels) for index in range(spec.layers)]
        self.head = kernels.projection(
            self.embeddings if spec.tied_embeddings else weights.take("lm_head.weight", *shape),
            norm=Norm(weights.take("model.norm.weight", spec.hidden_size), spec.norm_eps),
        )
        weights.check_all_taken()
        self.frequencies = torch.tensor(spec.rope_frequencies, device=kernels.device)

    def __call__(self, batch: Batch, cache: KVCache, progress: LayerProgress | None = None) -> torch.Tensor:
        """Logits for the batch's sampled rows: [rows, vocab_size]."""
        return self.head(self.hidden(batch, cache, progress).index_select(0, batch.sampled_rows))

    def hidden(self, batch: Batch, cache: KVCache, progress: LayerProgress | None = None) -> torch.Tensor:
        """What the last layer leaves: [tokens, hidden_size]."""
        angles = batch.positions[:, None] * self.frequencies
        rope = torch.cat((angles.cos(), angles.sin()), dim=1) * self.spec.rope_amplitude
        hidden = self.embeddings.index_select(0, batch.token_ids).to(self.kernels.activation_dtype)
        for layers in [[layer] for layer in self.layers] if progress else [self.layers]:
            self.kernels.run_layers(layers, hidden, batch, rope, cache)
            if progress:
                progress.layer_done()
        return hidden
