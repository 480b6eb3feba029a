"""Checks a request against the model, and turns it into what the cluster runs."""

import hashlib
import secrets
import struct
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

from engine.scheduling.request import Adapter, LogitsProcessing, Request, SamplingParams, Tile
from twinpool.errors import RequestError
from twinpool.images.sources import ProcessedImage
from twinpool.serving.options import MAX_CHOICES, Options
from twinpool.text.parsing.output import OutputConfig

MAX_PROMPT_TOKENS_IN_ALL = 1 << 22  # Over a request's choices, each of which is sent its prompt.
MAX_PROMPT_LOGPROBS = 1 << 18  # Each takes over 500 bytes while the reply is written.
_SMALLEST_PENALTY = 1e-30  # A smaller one is 0 in float32, so it acts as this.

ReplyOptionsT = TypeVar("ReplyOptionsT", covariant=True)


@dataclass(frozen=True)
class GenerationRequest:
    """The one request type, into which every API translates its own format. It is not yet validated."""

    prompts: list[list[int]]
    options: Options
    param: str  # The field that an error about a prompt names.
    logprobs: int | None = None
    default_max_tokens: int | None = None  # Without it, what the context leaves.
    grammar: str = ""
    grammar_param: str = "structured_outputs"
    output: OutputConfig = field(default_factory=OutputConfig)
    adapter: Adapter | None = None
    tiles: tuple[Tile, ...] = ()  # Of the only prompt, and without their inputs.


@dataclass(frozen=True)
class Translation(Generic[ReplyOptionsT]):
    """What an API makes of a body: the request, and what its reply needs to know."""

    request: GenerationRequest
    reply_options: ReplyOptionsT


@dataclass(frozen=True)
class ValidatedRequest:
    """A request that has passed every check. Only `Validator.check` makes one."""

    requests: list[Request]  # One for each choice: all of the first prompt's, then the next one's.
    options: Options
    output: OutputConfig
    adapter: Adapter | None = None

    @property
    def n(self) -> int:
        return self.options.n or 1

    def with_pixels(self, images: Iterable[ProcessedImage]) -> "ValidatedRequest":
        inputs = {tile.digest: tile.inputs for image in images for tile in image.tiles}
        tiles = tuple(replace(tile, inputs=inputs[tile.digest]) for tile in self.requests[0].tiles)
        return replace(self, requests=[replace(request, tiles=tiles) for request in self.requests])


@dataclass(frozen=True)
class Validator:
    vocab_size: int
    max_model_len: int
    max_input_tokens: int
    eos_token_ids: tuple[int, ...]
    sampling_defaults: dict[str, float]
    adapters: dict[str, Adapter] = field(default_factory=dict)
    images: dict[bytes, ProcessedImage] = field(
        default_factory=dict
    )  # The request's, by their sources' keys.

    def check(self, request: GenerationRequest, tenant: bytes, highest_priority: int = 0) -> ValidatedRequest:
        """A `priority` that is more urgent than the tenant may ask for is lowered, and not refused."""
        unset = {
            name: value
            for name, value in self.sampling_defaults.items()
            if getattr(request.options, name) is None
        }
        options = request.options.model_copy(update=unset) if unset else request.options
        n = options.n or 1
        if (tokens := n * sum(map(len, request.prompts))) > MAX_PROMPT_TOKENS_IN_ALL:
            message = f"The choices have {tokens} prompt tokens; the limit is {MAX_PROMPT_TOKENS_IN_ALL}."
            raise RequestError(message, request.param, "context_length_exceeded")
        scores = 0 if options.prompt_logprobs is None else tokens * (options.prompt_logprobs + 1)
        if scores > MAX_PROMPT_LOGPROBS:
            message = f"The choices ask for {scores} prompt logprobs; the limit is {MAX_PROMPT_LOGPROBS}."
            raise RequestError(message, "prompt_logprobs")
        self.check_token_ids(options.stop_token_ids or [], "stop_token_ids")
        stop_token_ids = (
            *(() if options.ignore_eos else self.eos_token_ids),
            *(options.stop_token_ids or ()),
        )
        sampling = SamplingParams(
            temperature=1.0 if options.temperature is None else options.temperature,
            top_k=max(0, options.top_k or 0),
            top_p=1.0 if options.top_p is None else options.top_p,
            logprobs=request.logprobs,
            min_p=options.min_p or 0.0,
            logits_processing=self._logits_processing(options, request.grammar),
        )
        salt = tenant + (options.cache_salt or "").encode(errors="backslashreplace")
        requests, adapter = [], request.adapter
        key = (options.prompt_cache_key or "").encode(errors="backslashreplace")
        session = hashlib.sha256(tenant + key).digest()[:16] if key else b""
        for prompt in request.prompts:
            engine_request = Request(
                tuple(prompt),
                self._max_tokens(prompt, request),
                stop_token_ids=stop_token_ids,
                priority=max(options.priority or 0, highest_priority),
                cache_salt=salt,
                prompt_logprobs=options.prompt_logprobs,
                adapter_slot=adapter.slot if adapter else 0,
                extra_keys=tuple(each.key for each in (adapter, *request.tiles) if each),
                tiles=request.tiles,
                session=session,
            )
            requests += [
                replace(engine_request, sampling=replace(sampling, seed=_seed(options.seed, index)))
                for index in range(n)
            ]
        return ValidatedRequest(requests, options, request.output, adapter)

    def check_token_ids(self, token_ids: list[int], param: str) -> None:
        for token_id in (min(token_ids), max(token_ids)) if token_ids else ():
            if not 0 <= token_id < self.vocab_size:
                message = f"{param} holds token id {token_id}; ids run from 0 to {self.vocab_size - 1}."
                raise RequestError(message[-200:], param)

    def too_long(self, detail: str, param: str) -> RequestError:
        """The error for too long a prompt. Clients such as LiteLLM know it by OpenAI's opening words."""
        message = f"This model's maximum context length is {self.max_model_len} tokens. {detail}"
        return RequestError(message, param, "context_length_exceeded")

    def _max_tokens(self, prompt: list[int], request: GenerationRequest) -> int:
        if not prompt:
            raise RequestError("The prompt is empty.", request.param)
        if len(prompt) > self.max_input_tokens:
            raise self.too_long(
                f"The prompt has {len(prompt)} tokens, and the limit is {self.max_input_tokens}.",
                request.param,
            )
        self.check_token_ids(prompt, request.param)
        room = self.max_model_len - len(prompt)
        min_tokens = request.options.min_tokens or 0
        max_tokens = request.options.max_tokens or min(
            room, max(min_tokens, request.default_max_tokens or room)
        )
        if max_tokens > room:
            raise self.too_long(
                f"The prompt's {len(prompt)} tokens and max_tokens {max_tokens} make "
                f"{len(prompt) + max_tokens}.",
                "max_tokens",
            )
        if min_tokens > max_tokens:
            raise RequestError(
                f"min_tokens is {min_tokens}, but the answer may have only {max_tokens}.", "min_tokens"
            )
        return max_tokens

    def _logits_processing(self, options: Options, grammar: str) -> LogitsProcessing | None:
        for name in ("ignore_eos", "min_tokens") if grammar else ():
            if getattr(options, name):
                raise RequestError(f"{name} cannot be honoured, since the grammar decides the end.", name)
        try:
            biases = {int(token_id): bias for token_id, bias in (options.logit_bias or {}).items()}
        except ValueError:
            raise RequestError("The keys of logit_bias should be token ids.", "logit_bias") from None
        self.check_token_ids(list(biases), "logit_bias")
        logits_processing = LogitsProcessing(
            options.presence_penalty or 0.0,
            options.frequency_penalty or 0.0,
            max(options.repetition_penalty or 1.0, _SMALLEST_PENALTY),
            tuple(biases),
            tuple(biases.values()),
            options.min_tokens or 0,
            grammar,
        )
        return None if logits_processing == LogitsProcessing() else logits_processing


def check_choice_count(prompts: int, n: int | None) -> int:
    if (choices := prompts * (n or 1)) > MAX_CHOICES:
        message = f"{prompts} prompt(s) and n make {choices} choices, and the limit is {MAX_CHOICES}."
        raise RequestError(message, "prompt" if prompts > MAX_CHOICES else "n")
    return choices


def _seed(request_seed: int | None, index: int) -> int:
    """The seed of one choice. The first has the request's own, so it does not depend on `n`."""
    if request_seed is None:
        return secrets.randbits(63)
    digest = hashlib.blake2b(
        struct.pack("<qq", request_seed, index), digest_size=8, person=b"choice"
    ).digest()
    return int.from_bytes(digest, signed=True) if index else request_seed
