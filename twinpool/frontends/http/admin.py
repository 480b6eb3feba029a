"""The routes that change a running cluster."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Annotated, Literal, cast

from aiohttp import web
from pydantic import Field

from cluster.calls import AddWorker, DrainWorker, SetRole, UpdateWeights
from cluster.errors import NoSuchWorkerError, NotNowError
from engine.errors import SetupError
from twinpool.errors import RequestError, unserved
from twinpool.frontends.http.exchange import Handler, json_response
from twinpool.serving.adapters import add_adapter, remove_adapter
from twinpool.serving.options import Json
from twinpool.serving.service import Service
from twinpool.settings.value_types import ADAPTER_NAME

_Role = Literal["prefill", "decode", "auto"]
_Source = Annotated[str, Field(pattern=r"^[^\x00-\x1f]+$", max_length=1024)]


class AdapterName(Json):
    lora_name: Annotated[str, Field(pattern=f"^{ADAPTER_NAME}$")]
    """What requests give as their model."""


class NewAdapter(AdapterName):
    lora_path: _Source
    """A folder on the front end's machine, or a name on the hub."""
    load_inplace: bool | None = None
    """Replace an adapter of the same name."""


class NewWeights(Json):
    model: _Source
    """A folder that every worker's node has, or a name on the hub."""
    revision: _Source | None = None
    """A branch, tag or commit on the hub."""


def routes(service: Service, client_timeout_s: float) -> list[tuple[str, str, Handler, type[Json] | None]]:
    """The path, summary, handler and body of each route: a POST that is answered as /v1/cluster is."""
    cluster = service.cluster

    def route(change: Callable[[web.Request], Awaitable[None]]) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            service.tenants.require_admin(request.headers.get("Authorization"))
            if why := cluster.refusal:
                raise unserved(why)
            try:
                await change(request)
            except NoSuchWorkerError as error:
                raise RequestError(
                    f"That cannot be done: {error}.", code="worker_not_found", status=404
                ) from None
            except NotNowError as error:
                raise RequestError(f"That cannot be done: {error}.", code="conflict", status=409) from None
            return json_response(await service.describe())

        return handle

    async def read(request: web.Request) -> bytes:
        try:
            return await asyncio.wait_for(request.read(), client_timeout_s)
        except TimeoutError:
            raise RequestError("The body did not arrive in time.", status=408) from None

    async def add_worker(request: web.Request) -> None:
        await cluster.change(AddWorker())

    async def drain(request: web.Request) -> None:
        await cluster.change(DrainWorker(request.match_info["id"]))

    async def set_role(request: web.Request) -> None:
        if (role := request.match_info["role"]) not in ("prefill", "decode", "auto"):
            raise RequestError(f"The role is prefill, decode or auto, not {role[:100]!r}.", "role")
        await cluster.change(SetRole(request.match_info["id"], cast(_Role, role)))

    async def update(request: web.Request) -> None:
        body = NewWeights.parse(await read(request))
        try:
            source = await asyncio.to_thread(
                service.read_revision, body.model, body.revision, cluster.view.spans_nodes
            )
        except SetupError as error:
            raise RequestError(f"That cannot be done: {error}.", "model") from None
        await cluster.change(UpdateWeights(source.name, source.commit, source.weights_id))

    async def load(request: web.Request) -> None:
        body = NewAdapter.parse(await read(request))
        await add_adapter(service.model, cluster, body.lora_name, body.lora_path, bool(body.load_inplace))

    async def unload(request: web.Request) -> None:
        await remove_adapter(cluster, AdapterName.parse(await read(request)).lora_name)

    return [
        ("/admin/workers", "Admin: add a worker", route(add_worker), None),
        ("/admin/workers/{id}/drain", "Admin: move a worker's requests away, and end it", route(drain), None),
        (
            "/admin/workers/{id}/role/{role}",
            "Admin: pin a worker to prefill or decode, or free it with auto",
            route(set_role),
            None,
        ),
        ("/admin/weights", "Admin: update the weights, a worker at a time", route(update), NewWeights),
        ("/v1/load_lora_adapter", "Admin: add a LoRA adapter", route(load), NewAdapter),
        ("/v1/unload_lora_adapter", "Admin: remove a LoRA adapter", route(unload), AdapterName),
    ]
