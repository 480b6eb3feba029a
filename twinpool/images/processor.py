"""The model's own processor from transformers, which scales an image and cuts it into tiles."""

import base64
import hashlib
import json
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import transformers
from PIL import Image

from engine.errors import SetupError, first_line
from engine.models.hub_config import parse_config
from engine.models.spec import Vision
from engine.models.vision.families import FAMILIES, TileInputs
from engine.scheduling.request import Tile
from engine.tokenizer_files import load_tokenizer
from twinpool.images.sources import ProcessedImage

_SAMPLE_SIZE = (512, 512)


class ImageProcessor:
    """Pixels stay bytes until they reach the worker, which makes them a quarter of the size."""

    def __init__(
        self, folder: Path, tokenizer_folder: Path, config_json: str, options: dict[str, Any]
    ) -> None:
        self._arguments = (folder, tokenizer_folder, config_json, options)
        config = parse_config(config_json)
        self._family = FAMILIES[config.model_type](config)
        self.placeholder_id: int = config.image_token_id
        try:
            self._processor = _load(folder, tokenizer_folder, config)
            self._options = self._with_defaults(options)
            self.vision = self._describe(config_json)
        except Exception as error:  # transformers has no one type for files or options that make no sense.
            raise SetupError(
                f"cannot use the model's image processor: {first_line(error)}; "
                "--language-model-only serves it without images"
            ) from error
        self.image_token: str = self._processor.image_token  # What the chat template writes for an image.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments

    def process(self, image: Image.Image) -> ProcessedImage:
        """Raises `ValueError` for a shape that the model cannot take."""
        try:
            processed, (text,) = self._processor._process_images([[image]], **self._options)
        except (ValueError, ZeroDivisionError) as error:
            raise ValueError(f"cannot be scaled for this model: {first_line(error)}") from None
        return ProcessedImage(text, tuple(map(self._tile, self._family.tiles(processed))))

    def _tile(self, tile: TileInputs) -> Tile:
        arrays = {name: np.ascontiguousarray(each) for name, each in tile.arrays.items()}
        inputs = safetensors.numpy.save(arrays | {"pixel_values": arrays["pixel_values"].astype(np.uint8)})
        flops, digest = self._family.flops(tile), hashlib.sha256(inputs).digest()
        return Tile(tile.tokens, flops, digest, inputs, tile.grid_columns)

    def _with_defaults(self, options: dict[str, Any]) -> dict[str, Any]:
        for name in options.keys() - self._processor.image_processor.valid_kwargs.__annotations__.keys():
            raise ValueError(f"it has no option {name!r}, which --mm-processor-kwargs sets")
        fixed = {"do_rescale": False, "do_normalize": False, "return_tensors": "np"}
        # Without it, the processor would take an image that is three pixels high for one with colours first.
        fixed["input_data_format"] = "channels_first"
        merged: dict[str, Any] = self._processor._merge_kwargs(images_kwargs=options)["images_kwargs"]
        return merged | fixed

    def _describe(self, config_json: str) -> Vision:
        family, own = self._family, self._processor.image_processor
        settings = type(own)(**own.to_dict() | self._arguments[3])
        sample = self.process(Image.new("RGB", _SAMPLE_SIZE, "teal"))
        placeholders = self._processor.tokenizer.encode(sample.text).count(self.placeholder_id)
        if placeholders != sum(tile.tokens for tile in sample.tiles):
            raise ValueError("its placeholder tokens are not those that config.json implies")
        mean, deviation = (settings.image_mean, settings.image_std) if settings.do_normalize else (0.0, 1.0)
        scale = settings.rescale_factor if settings.do_rescale else 1.0
        return Vision(
            config_json=config_json,
            pixel_scales=tuple((np.full(3, scale) / deviation).tolist()),
            pixel_offsets=tuple((-np.ones(3) * mean / deviation).tolist()),
            pad_token_id=getattr(family.config.text_config, "pad_token_id", None) or 0,
            two_way=family.two_way,
            reading_layers=family.reading_layers,
            most_tile_tokens=family.most_tile_tokens(settings),
            sample=replace(sample.tiles[0], digest=b"", inputs=b""),
            sample_inputs=base64.b64encode(zlib.compress(sample.tiles[0].inputs)).decode(),
        )


def why_no_images(model_type: str, folder: Path) -> str | None:
    """None if the images of this model, which has a vision tower, can be served."""
    if model_type not in FAMILIES:
        return f"only the text of {model_type} is served"
    file = folder / "processor_config.json"
    has_nested_config = file.exists() and "image_processor" in json.loads(file.read_bytes())
    if not (has_nested_config or (folder / "preprocessor_config.json").exists()):
        return "the model's folder has no preprocessor_config.json"
    return None


def _load(folder: Path, tokenizer_folder: Path, config: Any) -> Any:
    """Without its parts for video and audio, which need libraries that images do not."""
    # SmolVLM 2's processor writes images as Idefics 3's does, and needs another library for its videos.
    own = transformers.Idefics3Processor if config.model_type == "smolvlm" else None
    own = own or transformers.PROCESSOR_MAPPING[type(config)]
    for_images: Any = type(own.__name__, (own,), {"check_argument_for_proper_class": lambda *_: None})
    parts: dict[str, Any] = dict.fromkeys(own.get_attributes(), "unused")
    parts["tokenizer"] = load_tokenizer(tokenizer_folder)
    # Pillow's, even where torchvision is installed: that would start threads in a forked sandbox.
    parts["image_processor"] = transformers.AutoImageProcessor.from_pretrained(
        folder, backend="pil", trust_remote_code=False
    )
    return for_images.from_dict(own.get_processor_dict(folder)[0] | parts)
