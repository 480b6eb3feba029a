"""A model's shape, as plain data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelSpec:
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

    @property
    def layers(self) -> int:
        return len(self.layer_windows)

    @property
    def sliding_window(self) -> int | None:
        """How far back any layer sees. All layers share blocks, so one full layer keeps them all."""
        windows = [window for window in self.layer_windows if window]
        return max(windows) if len(windows) == self.layers else None

    @property
    def kv_values_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim
