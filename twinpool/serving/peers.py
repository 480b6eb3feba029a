"""Asks every front end one question, so that any of them can answer for all."""

from collections.abc import Awaitable, Callable
from typing import Any, ParamSpec

import msgspec

from cluster.cluster import Cluster

_Arguments = ParamSpec("_Arguments")


class Peers:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._functions: dict[str, Callable[..., Any]] = {}
        cluster.answer = self._answer

    def on_all(self, function: Callable[_Arguments, Any]) -> Callable[_Arguments, Awaitable[list[Any]]]:
        """Makes a function of plain data run on every front end. This one's result comes first."""
        name = function.__qualname__
        self._functions[name] = function

        async def gather(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> list[Any]:
            others = await self._cluster.ask_others(msgspec.json.encode([name, arguments, keywords]))
            return [function(*arguments, **keywords), *map(msgspec.msgpack.decode, others)]

        return gather

    def _answer(self, question: bytes) -> bytes:
        name, arguments, keywords = msgspec.json.decode(question)
        return msgspec.msgpack.encode(self._functions[name](*arguments, **keywords))
