"""An image as a request names it, and the limits on it."""

import hashlib
from dataclasses import dataclass, field, replace
from functools import cached_property

from engine.scheduling.request import Tile
from twinpool.errors import RequestError

MAX_FILE_BYTES = 16 << 20
MAX_PIXELS = 64 << 20
MAX_TILE_BYTES = 256 << 20  # Of all of a request's images, after the processor has scaled them.


@dataclass(frozen=True)
class ImageSource:
    url: str = field(repr=False)
    number: int  # Among the request's images, from 1.
    param: str

    @cached_property
    def key(self) -> bytes:
        return hashlib.sha256(self.url.encode(errors="surrogatepass")).digest()

    @property
    def is_inline(self) -> bool:
        return self.url[:5].lower() == "data:"

    def error(self, reason: str) -> RequestError:
        """`reason` completes "Image 1 ..."."""
        return RequestError(f"{self.param}: image {self.number} {reason}.", self.param, "invalid_image")


@dataclass(frozen=True)
class ProcessedImage:
    text: str  # What stands for it in the prompt, with a run of placeholder tokens for each tile.
    tiles: tuple[Tile, ...]

    @property
    def size_bytes(self) -> int:
        return sum(len(tile.inputs) for tile in self.tiles)

    def without_pixels(self) -> "ProcessedImage":
        return replace(self, tiles=tuple(replace(tile, inputs=b"") for tile in self.tiles))


class ImagesUnreadError(Exception):
    """A translation has met images that it was not given. The service reads them, and translates again."""

    def __init__(self, sources: list[ImageSource]) -> None:
        super().__init__(sources)
        self.sources = sources
