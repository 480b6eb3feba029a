"""The Python API: the cluster that `twinpool serve` runs, with no port."""

import asyncio
import base64
import io
import os
import threading
from collections.abc import AsyncGenerator, Coroutine, Iterable, Iterator, Sequence
from contextlib import ExitStack, aclosing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from PIL import Image
from pydantic_core import to_json

from twinpool.errors import RequestError
from twinpool.frontends.openai.bodies import ChatBody, CompletionBody
from twinpool.frontends.routes import ROUTES, PendingReply
from twinpool.runtime import Runtime, open_runtime
from twinpool.serving.admission import RequestContext, request_id
from twinpool.serving.service import Service
from twinpool.settings.sources import Given, load_settings

Prompt = str | Sequence[int] | Sequence[dict[str, Any]]
"""Text, token ids, or chat messages."""

_Result = TypeVar("_Result")
_NOT_OPTIONS = {"prompt", "messages", "n", "best_of", "stream", "stream_options", "return_token_ids"}


@dataclass(frozen=True)
class Completion:
    """A whole answer, or from `Twinpool.stream` what one token adds to it."""

    text: str
    token_ids: list[int]
    finish_reason: str | None
    logprobs: list[float | None] | None = None
    reasoning: str = ""
    tool_calls: Sequence[dict[str, Any]] = ()  # As the HTTP API gives them.


class Twinpool:
    """A running cluster, from `twinpool.start`. Its methods may be called from several threads.

    Options are the fields of the HTTP API, such as `max_tokens` and `temperature`. A request that is
    refused, or fails, raises `RequestError`.
    """

    def __init__(self, service: Service, loop: asyncio.AbstractEventLoop) -> None:
        self._service, self._loop = service, loop

    def generate(self, prompt: Prompt, **options: Any) -> Completion:
        return self._wait(self._generate(prompt, options))

    def generate_many(self, prompts: Iterable[Prompt], **options: Any) -> list[Completion]:
        """Runs the prompts together, and returns their answers in the same order."""
        if isinstance(prompts, str):
            raise TypeError("generate_many takes a list of prompts; for one, use generate")
        return self._wait(self._generate_many(list(prompts), options))

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[Completion]:
        """One piece for each token. Closing the iterator, or dropping it, cancels the request."""
        chunks = self._chunks(prompt, options)
        try:
            while (batch := self._wait(_next(chunks))) is not None:
                yield from (_completion(chunk["choices"][0]) for chunk in batch)
        finally:
            if not self._loop.is_closed():  # Without waiting, since a collection may run this anywhere.
                asyncio.run_coroutine_threadsafe(chunks.aclose(), self._loop)

    def status(self) -> dict[str, Any]:
        """What `GET /v1/cluster` gives."""
        return self._wait(self._service.describe())

    async def _generate(self, prompt: Prompt, options: dict[str, Any]) -> Completion:
        with self._service.admit(context := RequestContext(_route(prompt), request_id(None))):
            return _completion((await (await self._prepare(context, prompt, options)).whole())["choices"][0])

    async def _generate_many(self, prompts: list[Prompt], options: dict[str, Any]) -> list[Completion]:
        answers, queue = dict[int, Completion](), enumerate(prompts)

        async def work() -> None:
            for index, prompt in queue:
                answers[index] = await self._generate(prompt, options)

        room = self._service.service_config.max_concurrent_requests - self._service.limiter.choices_in_flight
        tasks = [asyncio.create_task(work()) for _ in range(min(len(prompts), max(1, room)))]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        return [answers[index] for index in range(len(prompts))]

    async def _chunks(self, prompt: Prompt, options: dict[str, Any]) -> AsyncGenerator[list[Any], None]:
        with self._service.admit(context := RequestContext(_route(prompt), request_id(None))):
            async with aclosing(
                (await self._prepare(context, prompt, options, stream=True)).events()
            ) as batches:
                async for batch in batches:
                    yield batch

    async def _prepare(
        self, context: RequestContext, prompt: Prompt, options: dict[str, Any], stream: bool = False
    ) -> PendingReply:
        is_chat = "chat" in context.route
        known = (ChatBody if is_chat else CompletionBody).model_fields.keys() - _NOT_OPTIONS
        for name in options.keys() - known:
            raise RequestError(f"{name} is not an option for {'messages' if is_chat else 'a prompt'}.", name)
        body = {
            **options,
            "messages" if is_chat else "prompt": prompt,
            "stream": stream,
            "return_token_ids": True,
        }
        try:
            raw = await asyncio.to_thread(to_json, body, fallback=_as_data_url) if is_chat else to_json(body)
        except ValueError as error:
            raise RequestError(f"The request has no form in JSON: {error}") from None
        reply = await ROUTES[context.route](self._service, context, raw)
        if len(reply.validated.requests) > 1:
            raise RequestError("That is a list of prompts; use generate_many.", "prompt")
        return reply

    def _wait(self, job: Coroutine[Any, Any, _Result]) -> _Result:
        if self._loop.is_closed():
            job.close()
            raise RuntimeError("this cluster has been stopped")
        return _wait(job, self._loop)


@contextmanager
def start(
    model: str | os.PathLike[str] | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Iterator[Twinpool]:
    """Starts a cluster, and ends its workers when the block is left.

    `settings` are the flags of `twinpool serve`, and win over the YAML file `config`. Raises `SetupError`
    if it cannot start. The log goes to the logger `twinpool`.
    """
    given = [
        Given.of_python(name, value)
        for name, value in {"model": model, **settings}.items()
        if value is not None
    ]
    with ExitStack() as stack:
        runtime = stack.enter_context(open_runtime(load_settings(given, Path(config) if config else None)))
        runtime.offloader.server.spawn()  # Beside the workers, so that the first long prompt need not wait.
        loop = stack.enter_context(_loop_on_a_thread())
        service = _wait(_service(runtime), loop)
        stack.callback(lambda: _wait(service.cluster.stop(), loop))
        _wait(service.cluster.start(), loop)
        yield Twinpool(service, loop)


@contextmanager
def _loop_on_a_thread() -> Iterator[asyncio.AbstractEventLoop]:
    runner, stop = asyncio.Runner(loop_factory=asyncio.new_event_loop), asyncio.Event()
    loop = runner.get_loop()

    def run() -> None:
        with runner:
            runner.run(stop.wait())

    thread = threading.Thread(target=run, name="twinpool", daemon=True)
    thread.start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(stop.set)
        thread.join()


def _wait(job: Coroutine[Any, Any, _Result], loop: asyncio.AbstractEventLoop) -> _Result:
    future = asyncio.run_coroutine_threadsafe(job, loop)
    try:
        return future.result()
    finally:
        future.cancel()  # After Ctrl-C.


async def _service(runtime: Runtime) -> Service:
    return runtime.service()


async def _next(chunks: AsyncGenerator[list[Any], None]) -> list[Any] | None:
    return await anext(chunks, None)


def _as_data_url(image: Any) -> str:
    """A Pillow image may stand where an image's URL would."""
    if not isinstance(image, Image.Image):
        raise TypeError(f"{type(image).__name__} is no type of JSON's")
    file = io.BytesIO()
    shown = image.convert("RGB") if image.mode in ("CMYK", "YCbCr") else image
    shown.save(file, "PNG", compress_level=1, exif=image.getexif())
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def _route(prompt: Prompt) -> str:
    is_chat = isinstance(prompt, Sequence) and any(isinstance(each, dict) for each in prompt[:1])
    return "/v1/chat/completions" if is_chat else "/v1/completions"


def _completion(choice: dict[str, Any]) -> Completion:
    message, scores = choice.get("message") or choice.get("delta") or {}, choice["logprobs"]
    if scores:
        scores = scores.get("token_logprobs") or [entry["logprob"] for entry in scores.get("content", ())]
    return Completion(
        choice.get("text") or message.get("content") or "",
        choice["token_ids"],
        choice["finish_reason"],
        scores,
        message.get("reasoning", ""),
        message.get("tool_calls", ()),
    )
