"""Puts a conversation's images into its prompt: first as text, and then as tiles at their tokens."""

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from engine.scheduling.request import Tile
from twinpool.errors import RequestError
from twinpool.images import marks
from twinpool.images.sources import ImageSource, ImagesUnreadError, ProcessedImage
from twinpool.text.history import Message

if TYPE_CHECKING:
    from twinpool.images.processor import ImageProcessor


@dataclass(frozen=True)
class ImageSupport:
    """What the served model does with images."""

    processor: "ImageProcessor | None" = None
    why_not: str = "this model takes only text"  # Why it has no processor.
    max_images: int = 0  # In one request.


class PromptImages:
    def __init__(self, support: ImageSupport, known: dict[bytes, ProcessedImage]) -> None:
        self._support, self._known = support, known
        self._sources: list[ImageSource] = []
        self._tiles: list[Tile] = []  # In the prompt's order, which a template may have changed.

    def number(self, messages: list[Message]) -> list[Message]:
        """Puts a number in each mark in place of its URL. Raises `ImagesUnreadError` unless all are known."""
        numbered = [
            message | {"content": marks.replace_marks(message["content"], partial(self._add, index))}
            for index, message in enumerate(messages)
        ]
        if any(source.key not in self._known for source in self._sources):
            raise ImagesUnreadError(self._sources)
        return numbered

    def spell(self, prompt: str) -> str:
        """Replaces each mark by the text that the processor has for its image."""

        def spelled(index: str) -> str:
            image = self._known[self._sources[int(index)].key]
            self._tiles += image.tiles
            return image.text

        return marks.replace_marks(prompt, spelled)

    def locate(self, token_ids: list[int]) -> tuple[Tile, ...]:
        """The tiles of the prompt that was spelled, each with its position."""
        if not (self._tiles and self._support.processor):
            return ()
        placeholder = self._support.processor.placeholder_id
        positions = [position for position, each in enumerate(token_ids) if each == placeholder]
        if len(positions) < sum(tile.tokens for tile in self._tiles):
            raise RequestError("truncate_prompt_tokens would cut an image.", "truncate_prompt_tokens")
        located, taken = [], 0
        for tile in self._tiles:
            located.append(replace(tile, position=positions[taken]))
            taken += tile.tokens
        if taken < len(positions):
            raise RequestError("Beside images, no text may hold the model's image placeholder.", "messages")
        if located[-1].end == len(token_ids):
            raise RequestError("The prompt may not end with an image's placeholder.", "messages")
        return tuple(located)

    def _add(self, message: int, url: str) -> str:
        source = ImageSource(url, len(self._sources) + 1, f"messages.{message}.content")
        if not self._support.processor:
            raise source.error(f"is not supported: {self._support.why_not}")
        if source.number > self._support.max_images:
            raise source.error(f"is past the limit of {self._support.max_images} images in a request")
        self._sources.append(source)
        return marks.mark(str(len(self._sources) - 1))
