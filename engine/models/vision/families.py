"""How each architecture's processor, vision tower and text model fit together."""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from engine.models.spec import TwoWay

Arrays = dict[str, np.ndarray]


class TileInputs(NamedTuple):
    arrays: Arrays  # The arguments of the model's `get_image_features`.
    tokens: int
    grid_columns: int = 0


class Family(ABC):
    tower: tuple[str, ...]  # The modules that `get_image_features` runs.
    two_way: TwoWay = "none"
    fed_layers = 0  # The first decoder layers, to whose outputs the tower adds more features.
    mlp_matrices = 2

    def __init__(self, config: Any) -> None:
        self.config, self._tower = config, config.vision_config
        self.layers: int = getattr(self._tower, "depth", None) or self._tower.num_hidden_layers
        self._patch_values: int = (
            3 * self._tower.patch_size**2 * getattr(self._tower, "temporal_patch_size", 1)
        )

    @property
    def reading_layers(self) -> int:
        """How many of the first decoder layers read the tower's output."""
        text = self.config.text_config
        has_inputs_by_layer = getattr(text, "hidden_size_per_layer_input", 0)
        return int(text.num_hidden_layers if has_inputs_by_layer else max(1, self.fed_layers))

    @abstractmethod
    def tiles(self, processed: Any) -> list[TileInputs]:
        """Splits what the processor has made of one image."""

    @abstractmethod
    def most_tile_tokens(self, image_processor: Any) -> int: ...

    @abstractmethod
    def patches(self, tokens: int, arrays: Arrays | None = None) -> int:
        """The length of the tower's sequence, for a tile of so many tokens."""

    @abstractmethod
    def channel_run(self, shape: tuple[int, ...]) -> int:
        """How many neighbouring values of `pixel_values` are of one colour."""

    def flops(self, tile: TileInputs) -> float:
        """Of the tower's products. An error only makes a tile's last slice longer or shorter."""
        hidden, patches = self._tower.hidden_size, self.patches(tile.tokens, tile.arrays)
        weights = hidden * (4 * hidden + self.mlp_matrices * self._tower.intermediate_size)
        layers = self.layers * (2 * weights + 4 * patches * hidden)
        return float(patches * (2 * self._patch_values * hidden + layers))

    def activation_values(self, tokens: int) -> int:
        """An upper bound on what the tower holds at once: pixels, a layer's input and its widest parts."""
        tower = self._tower
        mlp = (1 + self.mlp_matrices) * tower.intermediate_size
        return int(self.patches(tokens) * (4 * self._patch_values + 12 * tower.hidden_size + mlp))


class _SquareTiles(Family):
    """Every tile is scaled to the one size that the tower takes."""

    def most_tile_tokens(self, image_processor: Any) -> int:
        return self._tile_tokens()

    def patches(self, tokens: int = 0, arrays: Arrays | None = None) -> int:
        return int(self._tower.image_size // self._tower.patch_size) ** 2

    def channel_run(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape[-2:])

    @abstractmethod
    def _tile_tokens(self) -> int: ...


class Idefics3(_SquareTiles):
    tower = ("model.vision_model", "model.connector")

    def tiles(self, processed: Any) -> list[TileInputs]:
        (tiles,) = processed["pixel_values"]
        return [TileInputs({"pixel_values": tile[None, None]}, self._tile_tokens()) for tile in tiles]

    def _tile_tokens(self) -> int:
        return int(self.patches() // self.config.scale_factor**2)


class Gemma3(_SquareTiles):
    tower = ("model.vision_tower", "model.multi_modal_projector")
    two_way = "all"

    def tiles(self, processed: Any) -> list[TileInputs]:
        tiles = processed["pixel_values"]
        return [TileInputs({"pixel_values": tile[None]}, self._tile_tokens()) for tile in tiles]

    def _tile_tokens(self) -> int:
        return int(self.config.mm_tokens_per_image)


class Gemma4(Family):
    tower = ("model.vision_tower", "model.embed_vision")
    mlp_matrices = 3

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.two_way = "sliding" if config.text_config.use_bidirectional_attention == "vision" else "none"

    def tiles(self, processed: Any) -> list[TileInputs]:
        arrays = {name: processed[name] for name in ("pixel_values", "image_position_ids")}
        return [TileInputs(arrays, int(processed["num_soft_tokens_per_image"][0]))]

    def most_tile_tokens(self, image_processor: Any) -> int:
        return int(image_processor.max_soft_tokens)

    def patches(self, tokens: int, arrays: Arrays | None = None) -> int:
        """Every image is padded to the most patches."""
        return int(arrays["pixel_values"].shape[1] if arrays else tokens * self._tower.pooling_kernel_size**2)

    def channel_run(self, shape: tuple[int, ...]) -> int:
        return 1


class Qwen3(Family):
    tower = ("model.visual",)

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._merge: int = self._tower.spatial_merge_size
        if config.model_type.startswith("qwen3_vl"):
            self.fed_layers = len(self._tower.deepstack_visual_indexes)

    def tiles(self, processed: Any) -> list[TileInputs]:
        arrays = {name: processed[name] for name in ("pixel_values", "image_grid_thw")}
        rows, columns = (int(side) // self._merge for side in arrays["image_grid_thw"][0][1:])
        return [TileInputs(arrays, rows * columns, columns)]

    def most_tile_tokens(self, image_processor: Any) -> int:
        return int(image_processor.size["longest_edge"] // (self._tower.patch_size * self._merge) ** 2)

    def patches(self, tokens: int, arrays: Arrays | None = None) -> int:
        return tokens * self._merge**2

    def channel_run(self, shape: tuple[int, ...]) -> int:
        return shape[-1] // 3

    def flops(self, tile: TileInputs) -> float:
        merged = self._tower.hidden_size * self._merge**2
        merger = 2 * tile.tokens * merged * (merged + self._tower.out_hidden_size)
        return float(super().flops(tile) + (1 + self.fed_layers) * merger)


FAMILIES: dict[str, type[Family]] = {
    **dict.fromkeys(("idefics3", "smolvlm"), Idefics3),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), Qwen3),
    "gemma3": Gemma3,
    "gemma4": Gemma4,
}
