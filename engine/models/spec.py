"""A model's shape, as plain data."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from engine.scheduling.blocks import BLOCK_SIZE
from engine.scheduling.kv.layout import KVLayout
from engine.scheduling.request import Tile

ROUNDED_BITS = {"int8": 8.0, "fp8": 8.0, "int4": 4.5}  # For each weight under `--quantization`.


@dataclass(frozen=True)
class Experts:
    layers: tuple[int, ...]  # The others are dense.
    count: int
    per_token: int
    intermediate_size: int
    shares_add_up: bool  # The chosen experts' weights are scaled to a sum of 1.


@dataclass(frozen=True)
class RoutedExperts:
    """The sizes of a model's experts, whoever's code runs it."""

    layers: int
    count: int
    per_token: int
    hidden_size: int
    intermediate_size: int
    is_gated: bool = True


@dataclass(frozen=True)
class Product:
    """Matrices of one shape in the decoder layers, apart from routed experts."""

    outputs: int
    inputs: int
    count: int
    split: Literal[
        "outputs", "inputs", "kv_heads", "none"
    ]  # Among TP ranks. Split inputs need an all-reduce.
    joins: bool = False  # It is computed together with the one before it, which has the same input.


@dataclass(frozen=True)
class States:
    """The layers that keep a state of fixed size for each sequence."""

    layers: tuple[int, ...]
    values: int  # Of the largest, in float32.
    # Every TP rank computes the whole state, while a hand-off divides a block by KV heads. So a block holds
    # a copy in each run of this many heads, which is what a rank of the largest TP size has.
    kv_heads: int


@dataclass(frozen=True)
class TransformersModel:
    """What is known of a model that runs transformers' own code."""

    config_json: str
    decoder_layers: tuple[int, ...]  # For each layer of the KV cache, the decoder layer that it belongs to.
    can_pipeline: bool  # Its decoder layers pass on nothing but the hidden state.
    can_replicate_kv: bool  # So the TP size may exceed its KV heads.
    uses_attention_kernels: bool
    chunked_attention: bool
    unbatched: tuple[str, ...]  # The classes of the modules that run one sequence at a time.
    dense_weights: int  # Of the decoder layers, apart from routed experts.
    expert_weights: int
    expert_fraction: float  # Of the experts, that one token uses.
    products: tuple[Product, ...] = ()
    experts: RoutedExperts | None = None


@dataclass(frozen=True)
class StoredQuantization:
    """What a quantised checkpoint's tensors do not show by themselves."""

    method: str
    dense_bits: float  # For each weight, with its scales, if no layer is left out.
    expert_bits: float
    block_rows: int = 128  # What shares a scale, where the scales' shape leaves that open.
    block_columns: int = 128  # 0 for a whole row.
    reorders_inputs: bool = False  # A group's inputs are scattered, as with GPTQ's `desc_act`.
    zeros_are_one_less: bool = False  # GPTQ's first format stores each zero point so.


@dataclass(frozen=True)
class LoraLimits:
    slots: int  # A token's adapter slot runs from 1 to this. It is 0 for the base model.
    rank: int


TwoWay = Literal["none", "sliding", "all"]  # The layers in which a tile's tokens also attend to later ones.


@dataclass(frozen=True)
class Vision:
    """What a worker must know to serve images."""

    config_json: str = field(repr=False)
    pixel_scales: tuple[float, ...]  # For each colour, what turns a byte into the tower's input.
    pixel_offsets: tuple[float, ...]
    pad_token_id: int  # The text model reads this in a placeholder's stead.
    two_way: TwoWay
    reading_layers: int  # So many of the first decoder layers read the encoder's output.
    most_tile_tokens: int
    sample: Tile  # Of a plain picture, for timing the encoder. It has no bytes, since a spec travels as JSON.
    sample_inputs: str = field(repr=False)  # Compressed with zlib, and in base64.


@dataclass(frozen=True)
class ModelSpec:
    """A layer here is one of the KV cache. Under transformers, a decoder layer may have none, or several."""

    family: str
    dtype: str  # Of the checkpoint.
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    tied_embeddings: bool
    context_length: int
    layer_windows: tuple[int | None, ...]  # For each layer, its sliding window if it has one.
    rope_frequencies: tuple[float, ...]  # Radians for each position, with any scaling applied.
    rope_amplitude: float = 1.0
    sliding_rope_frequencies: tuple[float, ...] = ()  # If the layers with a window have their own.
    embedding_scale: float = 1.0
    query_scale: float = 1.0  # Besides the usual one over the root of `head_dim`.
    experts: Experts | None = None
    biased: tuple[str, ...] = ()  # The projections that have a bias, such as "q" or "down".
    # With latent attention (MLA), a token keeps one vector: a latent of this size, then a rotated key. Half
    # of it lies where a key would, and half where a value would.
    latent_rank: int = 0
    states: States | None = None
    transformers: TransformersModel | None = None  # None for a family that Twinpool has its own code for.
    quantized: StoredQuantization | None = None
    fp8_kv: bool = False
    lora: LoraLimits | None = None  # None unless adapters are served.
    vision: Vision | None = None  # None unless images are served.
    stage_kv_layout: KVLayout | None = None  # Set in a shard's spec, whose groups are the whole model's.

    @cached_property
    def kv_layout(self) -> KVLayout:
        return self.stage_kv_layout or KVLayout.of(self.layer_windows, self._state_layers)

    @property
    def has_head_norms(self) -> bool:
        return not self.transformers and self.family not in ("llama", "mistral", "ministral", "qwen2")

    @property
    def layers(self) -> int:
        return len(self.layer_windows)

    @property
    def sliding_window(self) -> int | None:
        """How far back any layer sees, or None if one sees everything."""
        windows = [window for window in self.layer_windows if window]
        return max(windows) if len(windows) == self.layers else None

    @property
    def kv_values_per_token(self) -> int:
        """In all layers that keep tokens, whatever their window."""
        return 2 * (self.layers - len(self._state_layers)) * self.kv_heads * self.head_dim

    @property
    def block_values(self) -> int:
        """In one block of the KV cache."""
        return 2 * self.kv_layout.layers_per_block * self.kv_heads * BLOCK_SIZE * self.head_dim

    @property
    def embedding_weights(self) -> int:
        """Of the embeddings and the output layer."""
        return self.vocab_size * self.hidden_size * (1 if self.tied_embeddings else 2)

    @property
    def has_experts(self) -> bool:
        return bool(self.transformers.expert_weights if self.transformers else self.experts)

    @property
    def routed_experts(self) -> RoutedExperts | None:
        if self.transformers or not (experts := self.experts):
            return self.transformers.experts if self.transformers else None
        sizes = (experts.count, experts.per_token, self.hidden_size, experts.intermediate_size)
        return RoutedExperts(len(experts.layers), *sizes)

    @property
    def products(self) -> tuple[Product, ...]:
        if self.transformers:
            return self.transformers.products
        hidden, queries, sparse = self.hidden_size, self.heads * self.head_dim, self.routed_experts
        dense_layers = self.layers - (sparse.layers if sparse else 0)
        products = (
            Product(queries, hidden, self.layers, "outputs"),
            Product(2 * self.kv_heads * self.head_dim, hidden, self.layers, "kv_heads", joins=True),
            Product(hidden, queries, self.layers, "inputs"),
            Product(2 * self.intermediate_size, hidden, dense_layers, "outputs"),
            Product(hidden, self.intermediate_size, dense_layers, "inputs"),
            Product(sparse.count if sparse else 0, hidden, sparse.layers if sparse else 0, "none"),
        )
        return tuple(each for each in products if each.count)

    def is_two_way(self, window: int | None) -> bool:
        """Whether, in a layer with this window, a tile's tokens also attend to its later ones."""
        two_way = self.vision.two_way if self.vision else "none"
        return two_way == "all" or (two_way == "sliding" and window is not None)

    def layer_weights(self, tokens: float = math.inf) -> float:
        """How many of the layers' weights a step reads, if each token chooses its experts at random."""
        if model := self.transformers:
            unread = math.pow(1 - model.expert_fraction, tokens)
            return model.dense_weights + model.expert_weights * (1 - unread)
        inner = self.layers * float(self.intermediate_size)
        if experts := self.experts:
            used = experts.count * (1 - (1 - experts.per_token / experts.count) ** tokens)
            inner += len(experts.layers) * (used * experts.intermediate_size - self.intermediate_size)
        return self.hidden_size * (2 * self.layers * (self.heads + self.kv_heads) * self.head_dim + 3 * inner)

    def layer_bytes(self, value_bytes: int, quantization: str, tokens: float = math.inf) -> float:
        """The size of `layer_weights`, if a quantised checkpoint leaves no layer out."""
        dense_bits = expert_bits = ROUNDED_BITS.get(quantization, 8 * value_bytes)
        if self.quantized:
            dense_bits, expert_bits = self.quantized.dense_bits, self.quantized.expert_bits
        dense = self.layer_weights(tokens=0)
        return (dense * dense_bits + (self.layer_weights(tokens) - dense) * expert_bits) / 8

    def kv_value_bytes(self, value_bytes: int) -> int:
        """In the KV cache, if the model's type has this size."""
        return 1 if self.fp8_kv else value_bytes

    def state_blocks(self, value_bytes: int) -> int:
        """The blocks that one state takes in each state group, if the model's type has this size."""
        if not self.states:
            return 0
        layer_block_bytes = (
            2 * self.states.kv_heads * BLOCK_SIZE * self.head_dim * self.kv_value_bytes(value_bytes)
        )
        return -(-4 * self.states.values // layer_block_bytes)

    def for_tensor_sizes(self, *sizes: int) -> "ModelSpec":
        """This model, with its states laid out so that workers of these TP sizes can exchange them."""
        if not self.states:
            return self
        kv_heads = math.gcd(*(max(1, self.kv_heads // size) for size in sizes))
        return replace(self, states=replace(self.states, kv_heads=kv_heads))

    @property
    def _state_layers(self) -> tuple[int, ...]:
        return self.states.layers if self.states else ()
