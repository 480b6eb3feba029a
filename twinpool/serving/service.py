"""What a front end offers, in no protocol's terms: admit a request, validate it, then stream its text."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from cluster.calls import Payer
from cluster.cluster import Cluster, Stream
from cluster.errors import UnservedError
from cluster.protocol.worker_config import ModelSource
from engine.scheduling.request import PromptScores
from twinpool.errors import RequestError, unserved
from twinpool.images.reader import ImageReader
from twinpool.images.sources import ImagesUnreadError, ProcessedImage
from twinpool.observability import logs
from twinpool.observability.history import History
from twinpool.observability.metrics import Metrics
from twinpool.observability.overview import Overview
from twinpool.serving.admission import ConcurrencyLimiter, RequestContext
from twinpool.serving.choices import Delta, new_choices
from twinpool.serving.offload import Offloader
from twinpool.serving.peers import Peers
from twinpool.serving.shared_limits import SharedLimits
from twinpool.serving.tenants import Tenants
from twinpool.serving.validation import Translation, ValidatedRequest, Validator

if TYPE_CHECKING:
    from twinpool.observability.tracing import Tracing
    from twinpool.serving.model import Model

_INLINE_TOKENS = 100  # A reply of fewer is written faster than a thread wakes.

_Result = TypeVar("_Result")
_ReplyOptions = TypeVar("_ReplyOptions")


Translate = Callable[["Model", Validator, bytes], Translation[_ReplyOptions]]


@dataclass(frozen=True)
class ServiceConfig:
    max_concurrent_requests: int
    max_input_tokens: int | None
    request_timeout_s: float | None
    log_requests: bool
    allowed_media_domains: tuple[str, ...] = ()


def internal_error(context: RequestContext, error: Exception) -> RequestError:
    """Logs a failure of Twinpool's own, and returns what to tell the client."""
    logs.log_defect(context, error)
    return RequestError("The server failed; its log has the cause.", status=500)


async def write_off_loop(write: Callable[[list[Delta]], _Result], deltas: list[Delta]) -> _Result:
    """Writes a long reply on a thread, where it holds up no stream."""
    if len(deltas) + sum(len(delta.prompt) for delta in deltas) <= _INLINE_TOKENS:
        return write(deltas)
    return await asyncio.to_thread(write, deltas)


class Service:
    def __init__(
        self,
        model: "Model",
        cluster: Cluster,
        service_config: ServiceConfig,
        *,
        refuses_early: bool,
        offloader: Offloader,
        tenants: Tenants,
        read_revision: Callable[[str, str | None, bool], ModelSource],
        tracing: "Tracing | None" = None,
    ) -> None:
        self.model = model
        self.cluster = cluster
        self.service_config = service_config
        self.offloader = offloader
        self.tenants = tenants
        self.read_revision = read_revision
        self.limiter = ConcurrencyLimiter(service_config.max_concurrent_requests)
        self._images = ImageReader(offloader, self.limiter, service_config.allowed_media_domains)
        self.metrics = Metrics(cluster)
        self.history = History()
        peers = Peers(cluster)
        self.overview = Overview(cluster, peers, self.history, self.metrics)
        self.shared_limits = SharedLimits(cluster.info.id, peers, self.limiter, tenants)
        self._streams: dict[RequestContext, Stream] = {}
        self._tracing = tracing
        self._refuses_early = refuses_early

    @property
    def validator(self) -> Validator:
        """The model's limits. They are known only once the cluster has started."""
        model, length = self.model, self.cluster.view.max_model_len
        longest = self.service_config.max_input_tokens or length - 1
        return Validator(
            model.spec.vocab_size,
            length,
            longest,
            model.tokenizer.eos_token_ids,
            model.sampling_defaults,
            self.cluster.view.adapters,
        )

    async def describe(self) -> dict[str, Any]:
        return {"model": self.model.names[0], **await self.overview.describe()}

    def authenticate(
        self, context: RequestContext, authorization: str | None, api_key: str | None = None
    ) -> None:
        try:
            context.tenant = self.tenants.of_key(authorization, api_key)
        except RequestError as error:
            self.record_refusal(context, error)
            raise

    def record_refusal(self, context: RequestContext, error: RequestError) -> None:
        """For a request that was not admitted. One that was is recorded when it leaves `admit`."""
        if not context.ended_s:
            context.fail(error)
            self._record_end(context)

    @contextmanager
    def admit(self, context: RequestContext, size_bytes: int = 0) -> Iterator[None]:
        """Spans a request's life. Enter it before reading the body, so that a refusal is cheap.

        A request counts as in flight only once its body is whole, so a silent client blocks nobody.
        Whatever goes wrong inside leaves it as a `RequestError`, unless the client has gone.
        """
        try:
            if why := self.cluster.refusal:
                raise unserved(why)
            self.limiter.require_room(context.tenant, 1)
            context.tenant.require_tokens(time.monotonic())
            self.limiter.acquire_bytes(context, size_bytes)
            yield
            context.status = 200
        except RequestError as error:
            context.fail(error)
            raise
        except ConnectionError:
            raise
        except Exception as error:
            context.fail(failure := internal_error(context, error))
            raise failure from None
        finally:
            if stream := self._streams.pop(context, None):
                stream.close()
            self.limiter.release(context)
            self._images.release(context)
            self._record_end(context)

    async def read(
        self, context: RequestContext, function: Callable[[Validator, "Model", bytes], _Result], body: bytes
    ) -> tuple[_Result, list[ProcessedImage]]:
        """Counts the request as in flight, and gives the function's result and the body's images.

        The function runs in a sandbox if the body is large.
        """
        self.limiter.acquire_choices(context, 1)
        validator = self.validator
        async with self._deadline(context):
            try:
                return await self.offloader.read(partial(function, validator), body), []
            except ImagesUnreadError as unread:
                images = await self._images.read(context, unread.sources, validator)
            validator = replace(
                validator, images={key: each.without_pixels() for key, each in images.items()}
            )
            return await self.offloader.read(partial(function, validator), body), list(images.values())

    async def prepare(
        self, context: RequestContext, translate: Translate[_ReplyOptions], body: bytes
    ) -> tuple[ValidatedRequest, _ReplyOptions]:
        """Translates and validates a body. Every refusal comes from here, before a reply has begun."""
        tenant = context.tenant
        check = partial(_check, translate, tenant.salt, tenant.config.highest_priority)
        (validated, reply_options, grammar, grammar_param), images = await self.read(context, check, body)
        validated = validated.with_pixels(images) if images else validated
        self.limiter.acquire_choices(context, len(validated.requests) - context.choice_count)
        if grammar:
            async with self._deadline(context, validated.options.timeout_s):
                await self.offloader.check_grammar(grammar, grammar_param)
        context.prompt_tokens = sum(len(each.prompt) for each in validated.requests[:: validated.n])
        context.adapter = validated.adapter.name if validated.adapter else None
        context.has_prompt_logprobs = validated.options.prompt_logprobs is not None
        tenant.require_tokens(time.monotonic())  # Its other requests may have spent them meanwhile.
        self.history.add(context)
        if self._refuses_early and validated.requests[0].priority >= 0:  # Urgent ones skip the queue.
            await self._refuse_if_late(context, validated)
        tenant.spend(context.prompt_tokens, time.monotonic())
        return validated, reply_options

    async def generate(
        self, context: RequestContext, validated: ValidatedRequest
    ) -> AsyncGenerator[list[Delta], None]:
        """The tokens of all choices, as many at a time as have come. Closing it cancels them."""
        metrics = self.metrics
        choices = new_choices(self.model, validated)
        unfinished = len(choices)
        try:
            with closing(self._streams.get(context) or self._submit(context, validated)) as stream:
                context.timelines = stream.timelines
                while unfinished:
                    items = await stream.read()
                    now_s = time.monotonic()
                    deltas = []
                    for index, item in items:
                        if (choice := choices[index]).finished:
                            continue
                        if isinstance(item, PromptScores):
                            choice.prompt += item.samples
                            continue
                        if not choice.tokens and index % validated.n == 0:
                            context.cached_tokens += item.cached_tokens
                        deltas.append(choice.add(item))
                        metrics.token(context, choice, now_s)
                        if choice.finished:
                            unfinished -= 1
                            stream.cancel(index)
                            metrics.choice_ended(context, choice, stream.timelines[index])
                    context.completion_tokens += len(deltas)
                    context.tenant.spend(len(deltas), now_s)
                    if deltas:
                        yield deltas
        except UnservedError as error:
            raise unserved(error.why) from None

    def _submit(
        self, context: RequestContext, validated: ValidatedRequest, may_refuse: bool = False
    ) -> Stream:
        left_s, tenant = self._time_left_s(context, validated.options.timeout_s), context.tenant
        payer = Payer(tenant.name, tenant.config.share)
        stream = self.cluster.generate(validated.requests, left_s, validated.n, payer, may_refuse)
        self._streams[context] = stream
        return stream

    def _time_left_s(self, context: RequestContext, timeout_s: float | None) -> float | None:
        limits = [limit for limit in (timeout_s, self.service_config.request_timeout_s) if limit]
        return context.arrived_s + min(limits) - time.monotonic() if limits else None

    @asynccontextmanager
    async def _deadline(self, context: RequestContext, timeout_s: float | None = None) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self._time_left_s(context, timeout_s)):
                yield
        except TimeoutError:
            raise unserved("deadline") from None

    async def _refuse_if_late(self, context: RequestContext, validated: ValidatedRequest) -> None:
        """Submits a request, or refuses it as too late while a stream can still be given a status."""
        try:
            placement = await self._submit(context, validated, may_refuse=True).refusal()
        except UnservedError as error:
            raise unserved(error.why) from None
        if placement:
            context.refusal = placement
            message = (
                "The server is overloaded: the first token would take "
                f"{1000 * placement.chosen.ttft_s:.0f} ms, against an SLO of "
                f"{self.cluster.view.ttft_slo_ms:g} ms."
            )
            raise RequestError(message, code="overloaded", status=429)

    def _record_end(self, context: RequestContext) -> None:
        self.history.ended(context, self.cluster.view.ttft_slo_ms)
        self.metrics.call_ended(context)
        if self._tracing and context.route:
            self._tracing.record(context)
        if self.service_config.log_requests:
            logs.log_call(context)


def _check(
    translate: Translate[_ReplyOptions],
    salt: bytes,
    highest_priority: int,
    validator: Validator,
    model: "Model",
    body: bytes,
) -> tuple[ValidatedRequest, _ReplyOptions, str, str]:
    """Translates and validates a body, and also returns its grammar and the field that asked for that.

    Both run in the sandbox, so a prompt that is refused never reaches the event loop.
    """
    translation = translate(model, validator, body)
    request = translation.request
    validated = validator.check(request, salt, highest_priority)
    return validated, translation.reply_options, request.grammar, request.grammar_param
