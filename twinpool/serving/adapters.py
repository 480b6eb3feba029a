"""Adds and removes LoRA adapters, at start-up and while serving."""

import asyncio
from typing import TYPE_CHECKING

from cluster.calls import AddAdapter, RemoveAdapter
from cluster.cluster import Cluster
from engine.errors import SetupError
from twinpool.errors import RequestError

if TYPE_CHECKING:
    from engine.models.adapters.weights import AdapterWeights
    from twinpool.serving.model import Model


def read_named_adapter(model: "Model", name: str, source: str) -> "AdapterWeights":
    from engine.models.adapters.files import read_adapter  # It imports torch.

    if not model.spec.lora:
        raise SetupError("the server has no room for adapters; start it with --enable-lora")
    if name in model.names:
        raise SetupError(f"the adapter's name {name} is also the base model's")
    return read_adapter(source, model.spec, model.download_dir)


async def add_adapter(model: "Model", cluster: Cluster, name: str, source: str, replace: bool) -> None:
    """The files are read and checked on a thread. No worker hears of an adapter that is refused."""

    def require_new_name() -> None:
        if name in cluster.view.adapters and not replace:
            message = f"The adapter {name} is already served; remove it, or set load_inplace."
            raise RequestError(message, "lora_name", "conflict", status=409)

    require_new_name()
    try:
        weights = await asyncio.to_thread(read_named_adapter, model, name, source)
    except SetupError as error:
        raise RequestError(f"That cannot be done: {error}.", "lora_path") from None
    require_new_name()
    await cluster.change(AddAdapter(name, source, weights))


async def remove_adapter(cluster: Cluster, name: str) -> None:
    if name not in cluster.view.adapters:
        raise RequestError(
            f"The adapter {name} is not served here.", "lora_name", "model_not_found", status=404
        )
    await cluster.change(RemoveAdapter(name))
