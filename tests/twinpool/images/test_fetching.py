"""Downloads, from servers of the test's own on loopback."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from twinpool.errors import RequestError
from twinpool.images import fetching
from twinpool.images.sources import MAX_FILE_BYTES, ImageSource


def download(url, hosts=("127.0.0.1:{listed}",)):
    """The file or the error's text, and the paths that the unlisted server was asked for."""
    strays, ports = [], {}

    async def listed(request):
        match request.path.split("/")[1:]:
            case ["file"] | ["hops", "0"]:
                return web.Response(body=b"pixels")
            case ["hops", left]:
                raise web.HTTPFound(f"/hops/{int(left) - 1}")
            case ["away"]:
                raise web.HTTPTemporaryRedirect("http://127.0.0.1:{unlisted}/file".format(**ports))
            case [("endless" | "stalled") as kind]:
                await (response := web.StreamResponse()).prepare(request)
                for _ in range(2 * MAX_FILE_BYTES >> 20 if kind == "endless" else 0):
                    await response.write(bytes(1 << 20))
                await asyncio.sleep(60)
        raise web.HTTPNotFound

    async def unlisted(request):
        strays.append(request.path)
        return web.Response(body=b"secret")

    async def run():
        async with RawTestServer(listed) as first, RawTestServer(unlisted) as second:
            ports.update(listed=first.port, unlisted=second.port)
            source = ImageSource(url.format(**ports), 2, "messages.0.content")
            try:
                return await fetching.fetch(
                    source, tuple(each.format(**ports) for each in hosts), lambda size: None
                )
            except RequestError as error:
                assert error.status == 400 and str(error).startswith("messages.0.content: image 2 ")
                return str(error)

    return asyncio.run(run()), strays


def test_a_listed_host_with_or_without_its_port_and_behind_redirects():
    assert download("http://127.0.0.1:{listed}/file") == (b"pixels", [])
    assert download("HTTP://127.0.0.1:{listed}/hops/3", ["127.0.0.1"]) == (b"pixels", [])


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("http://127.0.0.1:{unlisted}/file", "--allowed-media-domains does not list"),
        ("http://127.0.0.1:{listed}@127.0.0.1:{unlisted}/file", "--allowed-media-domains does not list"),
        ("http://127.0.0.1:{listed}/away", "--allowed-media-domains does not list"),
        ("http://127.0.0.1:{listed}/hops/4", "more than 3 redirects"),
        ("http://127.0.0.1:{listed}/missing", "answered 404"),
        ("http://127.0.0.1:{listed}/endless", f"limit of {MAX_FILE_BYTES} bytes"),
        ("http://127.0.0.1:port/file", "malformed URL"),
        ("file:///picture.png", "should have a data:, http: or https: URL"),
        pytest.param("iVBOR" * 2000, "give base64 as data:", id="bare base64"),
    ],
)
def test_what_is_refused(url, cause):
    error, strays = download(url)
    assert cause in error and not strays


def test_no_host_is_listed_by_default():
    assert "does not list" in download("http://127.0.0.1:{listed}/file", ())[0]


def test_a_download_that_stalls(monkeypatch):
    monkeypatch.setattr(fetching, "TIMEOUT_S", 0.2)
    assert "not downloaded within 0.2 s" in download("http://127.0.0.1:{listed}/stalled")[0]
