"""Text Generation Inference's routes, translated into the one request type."""

import secrets
from contextlib import aclosing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from pydantic import AliasChoices, Field

from engine.scheduling.request import Sample
from twinpool import __version__
from twinpool.errors import RequestError
from twinpool.frontends.http.exchange import ApiFormat, Events, EventStream
from twinpool.frontends.openai.translation import encode, require_model
from twinpool.serving.admission import RequestContext
from twinpool.serving.choices import Delta
from twinpool.serving.options import (
    MAX_CHOICES,
    MAX_STOP_STRINGS,
    MAX_TOP_LOGPROBS,
    Json,
    LenientIntegers,
    MaxTokens,
    Options,
    TopLogprobs,
)
from twinpool.serving.service import Service
from twinpool.serving.validation import GenerationRequest, Translation, ValidatedRequest, Validator
from twinpool.text.lark import write_grammar

if TYPE_CHECKING:
    from twinpool.serving.model import Model

_DEFAULT_NEW_TOKENS = 1024
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "typical_p": (1,),
    "watermark": (False,),
}


def _error(error: RequestError) -> tuple[int, Any]:
    kinds = {400: "validation", 401: "unauthorized", 413: "validation", 429: "overloaded"}
    status = 422 if error.status == 400 else error.status
    return status, {"error": str(error), "error_type": kinds.get(error.status, "generation")}


FORMAT = ApiFormat(_error)


class Grammar(Json):
    type: Literal["json", "json_schema", "regex"]
    value: dict[str, Any] | str


class Parameters(LenientIntegers):
    max_new_tokens: MaxTokens | None = None
    do_sample: bool | None = None
    """Giving a temperature, top_k or top_p also turns sampling on."""
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = Field(None, ge=0, lt=2**64)
    stop: list[str] | None = Field(None, validation_alias=AliasChoices("stop", "stop_sequences"))
    truncate: MaxTokens | None = None
    """Drop the prompt's first tokens until this many are left. A BOS token is kept, and counts."""
    return_full_text: bool | None = None
    """If unset, true for `POST /` and false for the other routes."""
    details: bool | None = None
    decoder_input_details: bool | None = None
    top_n_tokens: TopLogprobs | None = None
    grammar: Grammar | None = None
    adapter_id: str | None = None


class Body(Json):
    inputs: str
    parameters: Parameters | None = None
    stream: bool | None = None


def info(service: Service) -> dict[str, Any]:
    length = service.cluster.view.max_model_len
    return {
        "model_id": service.model.names[0],
        "model_sha": None,
        "model_pipeline_tag": "text-generation",
        "max_concurrent_requests": service.service_config.max_concurrent_requests,
        "max_best_of": 1,
        "max_stop_sequences": MAX_STOP_STRINGS,
        "max_top_n_tokens": MAX_TOP_LOGPROBS,
        "max_input_tokens": service.validator.max_input_tokens if length else None,
        "max_total_tokens": length or None,
        "validation_workers": 1,
        "max_client_batch_size": MAX_CHOICES,
        "router": "twinpool",
        "version": __version__,
        "sha": None,
        "docker_label": None,
    }


@dataclass(frozen=True)
class ReplyOptions:
    """What a request asks of its reply."""

    stream: bool
    in_list: bool  # `POST /` wraps a whole reply in a list.
    prefix: str  # The prompt, with `return_full_text`.
    details: bool
    top_tokens: bool
    seed: int | None


def translate(
    model: "Model", validator: Validator, given: bytes, stream: bool | None
) -> Translation[ReplyOptions]:
    """Synchronous and stateless, like `openai.translation`. `stream` is None for `POST /`."""
    body = Body.parse(given)
    parameters = body.parameters or Parameters.parse({})
    streamed = body.stream if stream is None else stream
    if streamed and parameters.decoder_input_details:
        raise RequestError("decoder_input_details is not supported with streaming.", "decoder_input_details")
    sampled = (
        parameters.do_sample
        or parameters.temperature not in (None, 1)
        or parameters.top_k
        or parameters.top_p not in (None, 1)
    )
    seed = (secrets.randbits(63) if parameters.seed is None else parameters.seed) if sampled else None
    options = _options(parameters, seed)
    if parameters.truncate and parameters.truncate <= validator.max_input_tokens:
        prompt = model.tokenizer.encode_tail(body.inputs, parameters.truncate)
    else:
        prompt = encode(model, validator, body.inputs, "inputs")
    full_text = stream is None if parameters.return_full_text is None else parameters.return_full_text
    top_count = parameters.top_n_tokens or 0
    request = GenerationRequest(
        prompts=[prompt],
        options=options.sampling_options(),
        param="inputs",
        logprobs=top_count,
        default_max_tokens=_DEFAULT_NEW_TOKENS,
        grammar=write_grammar(options.structured_outputs),
        grammar_param="grammar",
        adapter=require_model(model, validator, parameters.adapter_id),
    )
    reply_options = ReplyOptions(
        stream=bool(streamed),
        in_list=stream is None,
        prefix=body.inputs if full_text else "",
        details=bool(parameters.details or parameters.decoder_input_details),
        top_tokens=bool(top_count),
        seed=seed,
    )
    return Translation(request, reply_options)


async def answer(
    service: Service, context: RequestContext, validated: ValidatedRequest, reply_options: ReplyOptions
) -> Any:
    reply = _Reply(service, context, validated, reply_options)
    if reply_options.stream:
        return EventStream(reply.events(), lambda error: [_error(error)[1]])
    return [await reply.whole()] if reply_options.in_list else await reply.whole()


def _options(parameters: Parameters, seed: int | None) -> Options:
    for name, value in (parameters.model_extra or {}).items():
        if name in _UNSUPPORTED and value is not None and value not in _UNSUPPORTED[name]:
            raise RequestError(f"{name} is not supported with this value.", name)
    fields = parameters.model_dump(
        include={"top_k", "top_p", "temperature", "repetition_penalty", "frequency_penalty", "stop"}
    )
    if seed is None:
        fields["temperature"] = 0
    else:
        fields["seed"] = seed - 2**64 if seed >= 2**63 else seed  # TGI's is unsigned.
    if grammar := parameters.grammar:
        value = grammar.value
        if grammar.type == "json_schema" and isinstance(value, dict):
            value = value.get("schema", value)
        fields["structured_outputs"] = {"regex" if grammar.type == "regex" else "json": value}
    fields |= {
        "max_tokens": parameters.max_new_tokens,
        "prompt_logprobs": 0 if parameters.decoder_input_details else None,
    }
    return Options.parse(fields | {"include_stop_str_in_output": True})


class _Reply:
    def __init__(
        self,
        service: Service,
        context: RequestContext,
        validated: ValidatedRequest,
        reply_options: ReplyOptions,
    ) -> None:
        self._service = service
        self._context = context
        self._validated = validated
        self._options = reply_options
        self._texts = [reply_options.prefix]

    async def whole(self) -> dict[str, Any]:
        async with aclosing(self._service.generate(self._context, self._validated)) as batches:
            deltas = [delta async for batch in batches for delta in batch]
        reply: dict[str, Any] = {"generated_text": "".join([*self._texts, *(delta.text for delta in deltas)])}
        if self._options.details:
            details = reply["details"] = self._details(deltas[-1])
            details["prefill"] = [self._token(each.token_id, each.logprob) for each in deltas[0].prompt]
            details["tokens"] = list(map(self._generated, deltas))
            if self._options.top_tokens:
                details["top_tokens"] = [self._likeliest(delta.sample) for delta in deltas]
        return reply

    async def events(self) -> Events:
        index = 0
        async with aclosing(self._service.generate(self._context, self._validated)) as batches:
            async for deltas in batches:
                yield [self._event(index + offset, delta) for offset, delta in enumerate(deltas, 1)]
                index += len(deltas)

    def _event(self, index: int, delta: Delta) -> dict[str, Any]:
        self._texts.append(delta.text)
        event = {"index": index, "token": self._generated(delta), "generated_text": None, "details": None}
        if self._options.top_tokens:
            event["top_tokens"] = self._likeliest(delta.sample)
        if delta.finish_reason:
            event["generated_text"] = "".join(self._texts)
            event["details"] = self._details(delta) if self._options.details else None
        return event

    def _details(self, last: Delta) -> dict[str, Any]:
        if last.stop_string:
            reason = "stop_sequence"
        else:
            reason = "eos_token" if last.finish_reason == "stop" else "length"
        counts = {
            "generated_tokens": self._context.completion_tokens,
            "input_length": self._context.prompt_tokens,
        }
        return {"finish_reason": reason, "seed": self._options.seed, **counts}

    def _generated(self, delta: Delta) -> dict[str, Any]:
        """A generated token. Its text is the delta's, so that the tokens' texts join to the whole."""
        token = self._token(delta.sample.token_id, delta.sample.logprob)
        return token | {"text": delta.text, "special": token["special"] and not delta.text}

    def _likeliest(self, sample: Sample) -> list[dict[str, Any]]:
        return list(map(self._token, sample.top_token_ids, sample.top_logprobs))

    def _token(self, token_id: int, logprob: float | None) -> dict[str, Any]:
        tokenizer = self._service.model.tokenizer
        text = tokenizer.token_bytes(token_id).decode(errors="replace")
        return {
            "id": token_id,
            "text": text,
            "logprob": logprob,
            "special": token_id in tokenizer.special_texts,
        }
