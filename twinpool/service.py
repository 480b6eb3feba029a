"""What a front end offers, in no protocol's terms: admit a call, check it, then stream its text."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from cluster.cluster import Cluster
from cluster.stream import UnservedError
from engine.scheduling.request import PromptScores, Request
from twinpool import logs
from twinpool.calls import Call, Capacity, Keys
from twinpool.choices import Choice, Delta
from twinpool.errors import RequestError, too_long, unserved
from twinpool.generation import Ask, Generation, Rules
from twinpool.history import History
from twinpool.metrics import Metrics
from twinpool.options import MAX_CHOICES
from twinpool.text.stream import Detokenizer

if TYPE_CHECKING:
    from twinpool.model import Model
    from twinpool.text.chat import Conversation

GRAMMAR_TIMEOUT_S = 2.0
MAX_GRAMMAR_CHARS = 256 << 10
_ANY_MODEL = ("tgi", "dummy")  # What TGI's documentation and the hub's client send for "whichever it is".
_INLINE_CHARS = 2000  # Shorter text is tokenized faster than a thread wakes.
_HUGE_CHARS = 100_000

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Terms:
    api_key: tuple[str, ...]
    admin_key: tuple[str, ...]
    max_concurrent_requests: int
    max_input_tokens: int | None
    request_timeout_s: float | None
    log_requests: bool


def defect(call: Call, error: Exception) -> RequestError:
    """Logs a failure of Twinpool's own, and returns what to tell the client."""
    logs.log_defect(call, error)
    call.status = 500
    return RequestError("The server failed; its log has the cause.", status=500)


class Service:
    def __init__(self, model: "Model", cluster: Cluster, terms: Terms, refuses_early: bool) -> None:
        self.model, self.cluster, self.terms = model, cluster, terms
        self.keys, self.capacity = (
            Keys(terms.api_key, terms.admin_key),
            Capacity(terms.max_concurrent_requests),
        )
        self.metrics, self.history, self._refuses_early = Metrics(cluster), History(), refuses_early
        # Work that a client can make slow has threads of its own, and so delays only its like.
        self._huge_texts, self._grammars = ThreadPoolExecutor(1, "texts"), ThreadPoolExecutor(2, "grammars")

    @property
    def rules(self) -> Rules:
        """Known once the cluster has started."""
        model, length = self.model, self.cluster.max_model_len
        longest = self.terms.max_input_tokens or length - 1
        return Rules(
            model.spec.vocab_size, length, longest, model.tokenizer.eos_token_ids, model.sampling_defaults
        )

    def describe(self) -> dict[str, Any]:
        cluster = self.cluster
        targets = {"ttft_slo_ms": cluster.ttft_slo_ms, "itl_slo_ms": cluster.itl_slo_ms}
        return {
            "model": self.model.names[0],
            **cluster.describe(),
            "targets": targets,
            "recent": self.history.recent_times(),
        }

    def authenticate(self, call: Call, authorization: str | None) -> None:
        try:
            call.tenant = self.keys.tenant(authorization)
        except RequestError as error:
            call.status, call.code = error.status, error.code
            self._account_for(call)
            raise

    @contextmanager
    def admit(self, call: Call, size_bytes: int = 0) -> Iterator[None]:
        """Enter it before reading the body, so that refusing costs next to nothing.

        Whatever goes wrong inside leaves it as a `RequestError`, unless the client has gone.
        """
        try:
            if why := self.cluster.refusal:
                raise unserved(why)
            self.capacity.take(call, 1, size_bytes)
            yield
            call.status = 200
        except RequestError as error:
            call.status, call.code = error.status, error.code
            raise
        except ConnectionError:
            raise
        except Exception as error:
            raise defect(call, error) from None
        finally:
            self.capacity.release(call)
            self._account_for(call)

    def require_model(self, name: str | None) -> None:
        if name and name not in (*self.model.names, *_ANY_MODEL):
            message = f"The model {name[:200]!r} is not served here; {self.model.names[0]!r} is."
            raise RequestError(message, "model", "model_not_found", status=404)

    async def encode(self, text: str, param: str, add_special_tokens: bool = True) -> list[int]:
        tokenizer, most = self.model.tokenizer, self.rules.max_input_tokens
        if len(text) > most * tokenizer.longest_token_chars:
            raise too_long(
                f"The prompt has {len(text)} characters, more than fit in the limit of {most} tokens.", param
            )
        return await self.off_loop(len(text), tokenizer.encode, text, add_special_tokens)

    async def render_chat(self, conversation: "Conversation") -> str:
        return await self.off_loop(conversation.size_chars, self.model.chat.render, conversation)

    async def off_loop(self, size_chars: int, work: Callable[..., _Result], *arguments: Any) -> _Result:
        """Does work on text where, for its size, it holds up no stream."""
        if size_chars <= _INLINE_CHARS:
            return work(*arguments)
        threads = self._huge_texts if size_chars > _HUGE_CHARS else None
        return await asyncio.get_running_loop().run_in_executor(threads, work, *arguments)

    def seat_choices(self, call: Call, prompts: int, n: int | None) -> None:
        """Call it before tokenizing several prompts. `prepare` does so in any case."""
        if (choices := prompts * (n or 1)) > MAX_CHOICES:
            message = f"{prompts} prompt(s) and n make {choices} choices, and the limit is {MAX_CHOICES}."
            raise RequestError(message, "prompt" if prompts > MAX_CHOICES else "n")
        self.capacity.take(call, choices - call.seats)

    async def prepare(self, call: Call, ask: Ask) -> Generation:
        self.seat_choices(call, len(ask.prompts), ask.options.n)
        generation = self.rules.check(ask, call.tenant)
        if ask.grammar:
            await self._compile(ask.grammar, ask.grammar_param)
        call.prompt_tokens = sum(map(len, ask.prompts))
        self.history.add(call, len(generation.requests))
        if self._refuses_early and generation.requests[0].priority >= 0:  # Others pass the queue.
            self._screen(call, generation.requests[0])
        return generation

    async def generate(self, call: Call, generation: Generation) -> AsyncGenerator[list[Delta], None]:
        """The tokens of all choices, as many at a time as have come. Closing it cancels them."""
        options, metrics, tokenizer = generation.options, self.metrics, self.model.tokenizer
        choices = [
            Choice(
                index, each, options, Detokenizer(tokenizer.decode, each.prompt, tokenizer.standalone_texts)
            )
            for index, each in enumerate(generation.requests)
        ]
        unfinished = len(choices)
        limits = [limit for limit in (options.timeout_s, self.terms.request_timeout_s) if limit]
        left_s = call.arrived_s + min(limits) - time.monotonic() if limits else None
        try:
            with self.cluster.generate(generation.requests, left_s) as stream:
                call.timelines = stream.timelines
                while unfinished:
                    items, deltas, now_s = await stream.read(), [], time.monotonic()
                    for index, item in items:
                        if (choice := choices[index]).finished:
                            continue
                        if isinstance(item, PromptScores):
                            choice.prompt += item.samples
                            continue
                        if not choice.tokens and index % generation.n == 0:
                            call.cached_tokens += item.cached_tokens
                        deltas.append(choice.add(item))
                        metrics.token(call, choice, now_s)
                        if choice.finished:
                            unfinished -= 1
                            stream.cancel(index)
                            metrics.choice_ended(call, choice, stream.timelines[index])
                    call.completion_tokens += len(deltas)
                    if deltas:
                        yield deltas
        except UnservedError as error:
            raise unserved(error.why) from None

    def _screen(self, call: Call, request: Request) -> None:
        """Before anything is sent, so that a stream too can be refused by its status."""
        router = self.cluster.router
        if (placement := router.placer.choose(request)) and placement.too_late:
            router.refuse(placement)
            call.refusal = placement
            message = (
                "The server is overloaded: the first token would take "
                f"{1000 * placement.forecast.ttft_s:.0f} ms, against a target of "
                f"{self.cluster.ttft_slo_ms:g} ms."
            )
            raise RequestError(message, code="overloaded", status=429)

    def _account_for(self, call: Call) -> None:
        self.history.ended(call)
        self.metrics.call_ended(call)
        if self.terms.log_requests:
            logs.log_call(call)

    async def _compile(self, grammar: str, param: str) -> None:
        if len(grammar) > MAX_GRAMMAR_CHARS:
            message = (
                f"{param} makes a grammar of {len(grammar)} characters, and the limit is {MAX_GRAMMAR_CHARS}."
            )
            raise RequestError(message, param)
        loop, began = asyncio.get_running_loop(), asyncio.Event()

        def compile_it() -> None:
            loop.call_soon_threadsafe(began.set)
            self.model.grammars.compiled(grammar)

        compiled = loop.run_in_executor(self._grammars, compile_it)
        try:
            await began.wait()  # Waiting for a thread is not the grammar's fault.
            await asyncio.wait_for(compiled, GRAMMAR_TIMEOUT_S)
        except TimeoutError:
            raise RequestError(
                f"{param} took over {GRAMMAR_TIMEOUT_S:g} s to compile; simplify it.", param
            ) from None
        except ValueError as error:
            raise RequestError(f"{param} cannot be enforced: {error}", param) from None
        finally:
            compiled.cancel()
