"""What a front end offers, in no protocol's terms: check a request, then stream its text."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cluster.cluster import Cluster
from engine.scheduling.request import FinishReason, Request, Sample, SamplingParams
from twinpool.errors import RequestError
from twinpool.text.dummy import DummyTokenizer
from twinpool.text.stream import Detokenizer, StopStrings

if TYPE_CHECKING:
    from twinpool.text.tokenizer import Tokenizer

_INLINE_CHARS = 2000  # Shorter text is tokenized faster than a thread wakes.


@dataclass(frozen=True)
class Options:
    sampling: SamplingParams
    max_tokens: int | None  # None takes what the context leaves, up to `default_max_tokens`.
    default_max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    priority: int = 0
    cache_salt: str = ""


@dataclass(frozen=True)
class Generation:
    """A request that has passed every check. Only `Service.prepare` makes one."""

    request: Request
    stop: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Delta:
    """One token. Its text may be empty, or include text held back from earlier ones."""

    text: str
    sample: Sample
    finish_reason: FinishReason | None
    cached_tokens: int


@dataclass(frozen=True)
class Service:
    model: str
    vocab_size: int
    given_max_input_tokens: int | None
    tokenizer: "Tokenizer | DummyTokenizer"
    cluster: Cluster

    @property
    def max_input_tokens(self) -> int:
        return self.given_max_input_tokens or self.cluster.max_model_len - 1

    async def encode(self, text: str, param: str, add_special_tokens: bool = True) -> list[int]:
        if len(text) > self.max_input_tokens * self.tokenizer.longest_token_chars:
            raise _too_long(
                f"The prompt has {len(text)} characters, more than fit in the limit of "
                f"{self.max_input_tokens} tokens.",
                param,
            )
        if len(text) <= _INLINE_CHARS:
            return self.tokenizer.encode(text, add_special_tokens)
        return await asyncio.to_thread(self.tokenizer.encode, text, add_special_tokens)

    async def encode_chat(self, messages: list[dict[str, Any]]) -> list[int]:
        text = await asyncio.to_thread(self.tokenizer.render_chat, messages)
        return await self.encode(text, "messages", add_special_tokens=False)  # The template adds them.

    def prepare(self, prompt: list[int], options: Options, param: str) -> Generation:
        if not prompt:
            raise RequestError("The prompt is empty.", param)
        if len(prompt) > self.max_input_tokens:
            raise _too_long(
                f"The prompt has {len(prompt)} tokens, and the limit is {self.max_input_tokens}.", param
            )
        for token_id in (min(prompt), max(prompt)):
            if not 0 <= token_id < self.vocab_size:
                raise RequestError(
                    f"{param} holds token id {token_id}; ids run from 0 to {self.vocab_size - 1}.", param
                )
        limit = self.cluster.max_model_len
        room = limit - len(prompt)
        max_tokens = options.max_tokens or min(room, options.default_max_tokens or room)
        if max_tokens > room:
            raise _too_long(
                f"The prompt's {len(prompt)} tokens and max_tokens {max_tokens} make "
                f"{len(prompt) + max_tokens}, "
                f"and the maximum context length is {limit}.",
                "max_tokens",
            )
        stop_token_ids = () if options.ignore_eos else self.tokenizer.eos_token_ids
        salt = options.cache_salt.encode()
        request = Request(tuple(prompt), max_tokens, options.sampling, stop_token_ids, options.priority, salt)
        return Generation(request, options.stop)

    async def stream(self, generation: Generation) -> AsyncGenerator[Delta, None]:
        """Closing the generator cancels the request."""
        detokenizer = Detokenizer(self.tokenizer.decode, generation.request.prompt)
        stops = StopStrings(generation.stop)
        cached_tokens = None
        async with aclosing(self.cluster.generate(generation.request)) as tokens:
            async for token in tokens:
                reason = token.finish_reason
                text = "" if reason == "stop" else detokenizer.add(token.sample.token_id)
                text = stops.add(text + detokenizer.flush()) + stops.flush() if reason else stops.add(text)
                if cached_tokens is None:  # Later tokens may come from a worker that did not read the prompt.
                    cached_tokens = token.cached_tokens
                yield Delta(text, token.sample, "stop" if stops.matched else reason, cached_tokens)
                if stops.matched:
                    return


def _too_long(message: str, param: str) -> RequestError:
    return RequestError(message, param, "context_length_exceeded")
