"""The routes that show a running cluster and its requests."""

from importlib.resources import files
from typing import cast, get_args

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from twinpool.errors import RequestError
from twinpool.frontends.http.exchange import Handler, json_response, request_context
from twinpool.observability.history import Kind
from twinpool.serving.service import Service

_PAGE_POLICY = "default-src 'unsafe-inline'; connect-src 'self'; img-src data:"  # Nothing from elsewhere.


def routes(service: Service) -> list[tuple[str, str, Handler]]:
    """The path, summary and handler of each GET."""
    overview = service.overview

    def viewer(request: web.Request) -> str | None:
        is_admin = service.tenants.is_admin(request.headers.get("Authorization"))
        return None if is_admin else request_context().tenant.name

    async def metrics(request: web.Request) -> web.Response:
        return web.Response(
            body=await overview.metrics_text(), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
        )

    async def state(request: web.Request) -> web.Response:
        return json_response(await service.describe())

    async def last_hour(request: web.Request) -> web.Response:
        return json_response(await overview.hour())

    async def latest(request: web.Request) -> web.Response:
        if (kind := request.query.get("kind", "recent")) not in get_args(Kind):
            raise RequestError(f"The kind is one of {', '.join(get_args(Kind))}.", "kind")
        return json_response({"requests": await overview.latest(cast(Kind, kind), viewer(request))})

    async def explain(request: web.Request) -> web.Response:
        return json_response(await overview.explain(request.match_info["id"], viewer(request)))

    async def dashboard(request: web.Request) -> web.Response:
        text = files("twinpool.frontends.http").joinpath("dashboard.html").read_text("utf-8")
        return web.Response(
            text=text, content_type="text/html", headers={"Content-Security-Policy": _PAGE_POLICY}
        )

    return [
        ("/metrics", "Prometheus metrics", metrics),
        ("/v1/cluster", "The workers and the KV transfers", state),
        ("/v1/cluster/history", "The last hour's load, latencies and deaths", last_hour),
        ("/v1/requests", "The latest requests of a `kind`: recent, slow, failed or refused", latest),
        ("/v1/requests/{id:.+}", "Where a request was placed, why, and its times", explain),
        ("/dashboard", "The cluster as a live page", dashboard),
    ]
