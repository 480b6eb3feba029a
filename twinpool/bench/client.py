"""Puts a workload to an OpenAI-compatible server, and times what comes back."""

import asyncio
import random
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, pairwise
from typing import Any

import aiohttp
from pydantic_core import from_json, to_json
from tqdm import tqdm

from engine.errors import SetupError, first_line
from twinpool.bench.report import Slos, Summary, Tally
from twinpool.bench.sessions import Sessions, counted_requests, last_request
from twinpool.bench.workload import Item, Workload

# Ordinary tokens in any vocabulary, however small.
_TOKEN_IDS = range(110, 250)
# Each is one token in common tokenizers.
_WORDS = ("the", "of", "and", "to", "in", "is", "you", "that", "it", "was", "for", "on", "are", "as", "with")
_CLIENTS_PER_WARMER = 32
_CONNECT_TIMEOUT_S = 30


@dataclass(frozen=True)
class Endpoint:
    url: str
    model: str | None = None  # The first that the server lists, if None.
    api_key: str | None = None
    as_text: bool = False  # Made-up prompts are words, for a server that takes no token ids.
    timeout_s: float = 600.0
    own_salts: bool = False  # No request finds another's prompt in the cache.

    @property
    def base(self) -> str:
        url = (self.url if "://" in self.url else f"http://{self.url}").rstrip("/")
        return url.removesuffix("/completions").removesuffix("/chat").removesuffix("/v1") + "/v1"


class _FailedError(Exception):
    pass


async def run_load(
    endpoint: Endpoint, workload: Workload, slos: Slos, concurrency: int | None = None
) -> Summary:
    """Each request is sent at its own time, or with `concurrency` as soon as an earlier one has ended."""
    async with _session(endpoint) as session:
        load = _Load(session, endpoint, await _model_of(session, endpoint), Tally(slos))
        items = iter(workload.items)
        bar = tqdm(total=len(workload.items), unit="request", leave=False, delay=1, disable=None)

        async def send(item: Item, body: bytes, due_s: float) -> None:
            await load.send(item, body, due_s)
            bar.update()

        async def in_turn() -> None:
            for item in items:
                await send(item, load.body(item), time.perf_counter())

        with bar:
            async with asyncio.TaskGroup() as tasks:
                for _ in range(min(concurrency or 0, len(workload.items))):
                    tasks.create_task(in_turn())
                for item in () if concurrency else items:
                    body, due_s = load.body(item), load.started_s + item.arrival_s
                    await asyncio.sleep(max(0, due_s - time.perf_counter()))
                    tasks.create_task(send(item, body, due_s))  # Timed from when it was due, so lag shows.
        return load.tally.summary(time.perf_counter() - load.started_s)


async def run_sessions(
    endpoint: Endpoint, sessions: Sessions, slos: Slos, clients: int, requests: int | None = None
) -> Summary:
    """As `twinpool.bench.sessions` describes, with `requests` counted."""
    async with _session(endpoint) as session:
        load = _Load(session, endpoint, await _model_of(session, endpoint), Tally(slos))
        players, uncounted = sessions.clients(clients), Tally(slos)
        counted, numbers = counted_requests(clients, requests), count()
        cold, finished, sent_s = iter(players), asyncio.Event(), list[float]()

        async def warm() -> None:
            for player in cold:
                await load.send(turn := next(player), load.body(turn), time.perf_counter(), uncounted)

        async def play(player: Iterator[Item]) -> None:
            for turn in player:
                await asyncio.sleep(turn.arrival_s)
                body, number = load.body(turn), next(numbers)
                if number > last_request(counted):
                    return
                if number in counted:
                    sent_s.append(time.perf_counter())
                    load.started_s = sent_s[0]
                await load.send(
                    turn, body, time.perf_counter(), load.tally if number in counted else uncounted
                )
                if load.tally.met + load.tally.missed == len(counted):
                    finished.set()

        await asyncio.gather(*(warm() for _ in range(-(-clients // _CLIENTS_PER_WARMER))))
        async with asyncio.TaskGroup() as tasks:
            playing = [tasks.create_task(play(each)) for each in players]
            await finished.wait()
            for task in playing:
                task.cancel()
        return load.tally.summary(sent_s[-1] - sent_s[0])


async def served_context(endpoint: Endpoint) -> int | None:
    """The longest request, if the server lists it as Twinpool and vLLM do."""
    with suppress(aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError):
        async with _session(endpoint) as session, session.get(f"{endpoint.base}/models") as response:
            return int(from_json(await response.read())["data"][0]["max_model_len"])
    return None


async def served_model(endpoint: Endpoint) -> str:
    async with _session(endpoint) as session:
        return await _model_of(session, endpoint)


def _session(endpoint: Endpoint) -> aiohttp.ClientSession:
    headers = {"Content-Type": "application/json"}
    headers |= {"Authorization": f"Bearer {endpoint.api_key}"} if endpoint.api_key else {}
    timeout = aiohttp.ClientTimeout(total=endpoint.timeout_s, sock_connect=_CONNECT_TIMEOUT_S)
    # llama.cpp drops a connection after a stream, which would fail the next request on it.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    return aiohttp.ClientSession(connector=connector, headers=headers, timeout=timeout)


async def _model_of(session: aiohttp.ClientSession, endpoint: Endpoint) -> str:
    if endpoint.model:
        return endpoint.model
    url = f"{endpoint.base}/models"
    try:
        async with session.get(
            url, raise_for_status=True, timeout=aiohttp.ClientTimeout(_CONNECT_TIMEOUT_S)
        ) as response:
            return str(from_json(await response.read())["data"][0]["id"])
    except aiohttp.ClientResponseError as error:
        remedy = "--api-key" if error.status in (401, 403) else "--model"
        raise SetupError(f"{url} answered {error.status}; check the address, or give {remedy}") from None
    except (aiohttp.ClientError, TimeoutError) as error:
        raise SetupError(f"cannot reach {url}: {first_line(error)}") from None
    except (ValueError, LookupError, TypeError):
        raise SetupError(f"{url} lists no model; check the address, or give --model") from None


class _Load:
    def __init__(self, session: aiohttp.ClientSession, endpoint: Endpoint, model: str, tally: Tally) -> None:
        self._session, self._endpoint, self._model, self.tally = session, endpoint, model, tally
        self._run = secrets.token_hex(8)  # So that no run finds the made-up prompts of another in a cache.
        self.started_s = time.perf_counter()

    def body(self, item: Item) -> bytes:
        prompt = item.prompt or self._made_up(item)
        return to_json(
            {
                "model": self._model,
                "messages" if _is_chat(item) else "prompt": prompt,
                "max_tokens": item.output_tokens,
                "temperature": 0,
                "stream": True,
                "stream_options": {"include_usage": True},
                **({} if item.prompt else {"ignore_eos": True}),
                **({"prompt_cache_key": f"{self._run} {item.session}"} if item.session else {}),
                **({"cache_salt": secrets.token_hex(8)} if self._endpoint.own_salts else {}),
            }
        )

    async def send(self, item: Item, body: bytes, due_s: float, tally: Tally | None = None) -> None:
        tally = tally or self.tally
        try:
            times_s, usage = await self._stream("chat/completions" if _is_chat(item) else "completions", body)
        except _FailedError as error:
            tally.errors[str(error)] += 1
        except (aiohttp.ClientError, OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            tally.errors[type(error).__name__] += 1
        else:
            late = sum(tally.add_itl(later - earlier) for earlier, later in pairwise(times_s))
            inputs, outputs = (
                usage.get("prompt_tokens") or item.input_tokens,
                usage.get("completion_tokens") or len(times_s),
            )
            tally.add_request(times_s[0] - due_s, times_s[-1] - due_s, inputs, outputs, late)
            zero_s = self.started_s
            tally.spans_s.append((due_s - zero_s, times_s[0] - zero_s, times_s[-1] - zero_s))
            tally.cached_tokens += (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0

    async def _stream(self, route: str, body: bytes) -> tuple[list[float], dict[str, Any]]:
        times_s: list[float] = []
        usage, finished, rest = dict[str, Any](), False, b""
        async with self._session.post(f"{self._endpoint.base}/{route}", data=body) as response:
            if response.status != 200:
                raise _FailedError(f"HTTP {response.status}{_code_in(await response.read())}")
            async for piece in response.content.iter_any():
                now_s, (*lines, rest) = time.perf_counter(), (rest + piece).split(b"\n")
                for line in lines:
                    if not line.startswith(b"data:") or (data := line[5:].strip()) == b"[DONE]":
                        continue
                    event = from_json(data)
                    if event.get("error"):
                        raise _FailedError(f"error event{_code_in(data)}")
                    usage = event.get("usage") or usage
                    for choice in event.get("choices") or ():
                        finished = finished or bool(choice.get("finish_reason"))
                        if _has_token(choice) or (finished and not times_s):
                            times_s.append(now_s)
        if not finished:
            raise _FailedError("the stream ended early")
        return times_s, usage

    def _made_up(self, item: Item) -> str | list[Any]:
        pieces: Any = _WORDS if self._endpoint.as_text else _TOKEN_IDS
        prompt: list[Any] = []
        for block_id, tokens in item.blocks():
            prompt += random.Random(f"{self._run} {block_id}").choices(pieces, k=tokens) if tokens else ()
        prompt += random.choices(pieces, k=item.input_tokens - len(prompt))
        return " ".join(prompt) if self._endpoint.as_text else prompt


def _is_chat(item: Item) -> bool:
    return isinstance(item.prompt, list) and isinstance(item.prompt[0], dict)


def _has_token(choice: dict[str, Any]) -> bool:
    """Servers send chunks with only the role, or only the finish, which are not tokens."""
    delta = choice.get("delta") or {}
    said = choice.get("text") or any(value for name, value in delta.items() if name != "role")
    return bool(said or not (choice.get("finish_reason") or "role" in delta))


def _code_in(body: bytes) -> str:
    try:
        code = from_json(body)["error"]["code"]
    except (ValueError, LookupError, TypeError):
        return ""
    return f" {code}" if isinstance(code, str) and code.isidentifier() else ""
