"""Reads requests' images beside the event loop, remembers recent ones, and bounds the memory of all."""

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from engine.sandbox import SandboxEndedError, limit_memory
from twinpool.images.fetching import fetch
from twinpool.images.sources import MAX_TILE_BYTES, ImageSource, ProcessedImage
from twinpool.serving.admission import ConcurrencyLimiter, RequestContext
from twinpool.serving.offload import IMAGE_CPU_S, IMAGE_SANDBOXES, Offloader
from twinpool.serving.validation import Validator

if TYPE_CHECKING:
    from twinpool.serving.model import Model

_SANDBOX_BYTES = 2 << 30
_REMEMBERED_BYTES = 256 << 20  # A conversation sends its images again with every turn.
_MAX_BYTES_IN_FLIGHT = 2 << 30  # A request keeps its tiles to its end, in case it must resume.


class ImageReader:
    def __init__(self, offloader: Offloader, limiter: ConcurrencyLimiter, hosts: tuple[str, ...]) -> None:
        self._offloader, self._limiter, self._hosts = offloader, limiter, hosts
        self._remembered: OrderedDict[bytes, ProcessedImage] = OrderedDict()  # Least recently used first.
        self._remembered_bytes = self._bytes_in_flight = 0
        self._turns, self._released = asyncio.Semaphore(IMAGE_SANDBOXES), asyncio.Event()

    async def read(
        self, context: RequestContext, sources: list[ImageSource], validator: Validator
    ) -> dict[bytes, ProcessedImage]:
        """By their sources' keys. While other requests hold too many tiles, it waits."""
        files = await self._download(sources, partial(self._limiter.acquire_bytes, context))
        images: dict[bytes, ProcessedImage] = {}
        tokens = 0
        async with self._turns:
            while self._bytes_in_flight > _MAX_BYTES_IN_FLIGHT:
                self._released.clear()
                await self._released.wait()
            for source in sources:
                image = images[source.key] = await self._process(
                    source, files.get(source.key), context.tenant.salt
                )
                tokens += sum(tile.tokens for tile in image.tiles)
                context.tile_bytes += image.size_bytes
                self._bytes_in_flight += image.size_bytes
                if tokens > validator.max_input_tokens:
                    detail = f"With image {source.number}, the images alone have {tokens} tokens."
                    raise validator.too_long(detail, source.param)
                if context.tile_bytes > MAX_TILE_BYTES:
                    raise source.error(f"takes the scaled images past the limit of {MAX_TILE_BYTES} bytes")
        return images

    def release(self, context: RequestContext) -> None:
        self._bytes_in_flight -= context.tile_bytes
        self._released.set()

    async def _download(self, sources: list[ImageSource], count: Callable[[int], None]) -> dict[bytes, bytes]:
        remote = {each.key: each for each in reversed(sources) if not each.is_inline}
        jobs = [asyncio.ensure_future(fetch(each, self._hosts, count)) for each in remote.values()]
        try:
            return dict(zip(remote, await asyncio.gather(*jobs), strict=True))
        finally:
            for job in jobs:
                job.cancel()

    async def _process(self, source: ImageSource, file: bytes | None, tenant: bytes) -> ProcessedImage:
        # What a URL gives may change, so a download goes by its content.
        key = tenant + (source.key if file is None else await asyncio.to_thread(_digest, file))
        if key not in self._remembered:
            try:
                image = await self._offloader.process_image(_process, source.url if file is None else file)
            except ValueError as error:
                raise source.error(str(error)) from None
            except SandboxEndedError:
                raise source.error(
                    f"takes over {_SANDBOX_BYTES >> 30} GiB or {IMAGE_CPU_S:g} s to read"
                ) from None
            if key not in self._remembered:  # Another request may have read it meanwhile.
                self._remembered[key] = image
                self._remembered_bytes += image.size_bytes
        self._remembered.move_to_end(key)
        image = self._remembered[key]
        while self._remembered_bytes > _REMEMBERED_BYTES:
            self._remembered_bytes -= self._remembered.popitem(last=False)[1].size_bytes
        return image


def _digest(file: bytes) -> bytes:
    return hashlib.sha256(file).digest()


def _process(model: "Model", given: str | bytes) -> ProcessedImage:
    from twinpool.images import decoding  # Pillow's codecs are for sandboxes alone.

    assert model.images.processor
    limit_memory(_SANDBOX_BYTES)
    image = decoding.decode(decoding.file_in(given) if isinstance(given, str) else given)
    return model.images.processor.process(image)
