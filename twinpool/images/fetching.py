"""Downloads an image, and only from a host that the operator has listed."""

import asyncio
from collections.abc import Callable

import aiohttp
from yarl import URL

from twinpool.images.sources import MAX_FILE_BYTES, ImageSource

TIMEOUT_S = 10.0
MAX_REDIRECTS = 3
_MAX_URL_CHARS = 8192
_REDIRECTS = (301, 302, 303, 307, 308)


async def fetch(source: ImageSource, hosts: tuple[str, ...], count_bytes: Callable[[int], None]) -> bytes:
    """`hosts` are names or addresses, each with or without a port. Every redirect must lead to one too."""
    if len(source.url) > _MAX_URL_CHARS:
        raise source.error("has no URL; give base64 as data:image/png;base64,...")
    try:
        async with (
            asyncio.timeout(TIMEOUT_S),
            aiohttp.ClientSession(auto_decompress=False, headers={"Accept-Encoding": "identity"}) as session,
        ):
            url = URL(source.url)
            for _ in range(1 + MAX_REDIRECTS):
                _require_listed(source, url, hosts)
                async with session.get(url, allow_redirects=False) as response:
                    if response.status not in _REDIRECTS:
                        return await _read(source, response, count_bytes)
                    url = url.join(URL(response.headers.get("Location", "")))
    except TimeoutError:
        raise source.error(f"was not downloaded within {TIMEOUT_S:g} s") from None
    except aiohttp.ClientError as error:
        raise source.error(f"cannot be downloaded ({type(error).__name__})") from None
    except ValueError:
        raise source.error("has a malformed URL") from None
    raise source.error(f"is behind more than {MAX_REDIRECTS} redirects")


def _require_listed(source: ImageSource, url: URL, hosts: tuple[str, ...]) -> None:
    if url.scheme not in ("http", "https"):
        raise source.error("should have a data:, http: or https: URL")
    listed = [URL(f"//{host}") for host in hosts]
    if not any(each.host == url.host and each.explicit_port in (None, url.port) for each in listed):
        raise source.error("is on a host that --allowed-media-domains does not list; send it as a data: URL")


async def _read(
    source: ImageSource, response: aiohttp.ClientResponse, count_bytes: Callable[[int], None]
) -> bytes:
    if response.status != 200:
        raise source.error(f"cannot be downloaded: its server answered {response.status}")
    file = bytearray()
    async for piece in response.content.iter_any():
        file += piece
        if max(len(file), response.content_length or 0) > MAX_FILE_BYTES:
            raise source.error(f"is larger than the limit of {MAX_FILE_BYTES} bytes")
        count_bytes(len(piece))
    return bytes(file)
