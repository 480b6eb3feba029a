"""From a request's body to plain data: token ids, a grammar, and what the reply needs.

These functions are synchronous and keep no state, and their results can be sent to another process.
All the work whose cost a client's text decides is done here: parsing, templating and tokenizing.
"""

from itertools import accumulate
from typing import TYPE_CHECKING, Any

from engine.scheduling.request import Adapter
from twinpool.errors import RequestError
from twinpool.frontends.openai.bodies import (
    Body,
    ChatBody,
    ChatInput,
    CompletionBody,
    DetokenizeBody,
    PlainBody,
    TokenizeBody,
)
from twinpool.frontends.openai.replies import ChatReplyOptions, CompletionReplyOptions, Echo
from twinpool.frontends.openai.tool_choice import tool_choice
from twinpool.images.prompt import PromptImages
from twinpool.serving.validation import GenerationRequest, Translation, Validator, check_choice_count
from twinpool.text.chat import Chat, Conversation, ToolChoice
from twinpool.text.lark import write_grammar
from twinpool.text.parsing.output import OutputConfig
from twinpool.text.stream import Detokenizer

if TYPE_CHECKING:
    from twinpool.serving.model import Model

Given = bytes | dict[str, Any]

_ANY_MODEL = ("tgi", "dummy")  # What TGI's documentation and the hub's client send for "whichever it is".
_COMPLETION_MAX_TOKENS = 16
_PIECE_CHARS, _TOKENS_PER_CUT = 1 << 17, 64  # Cutting a text in two adds at most this many tokens.
_MAX_PARSED_PREFILL_CHARS = 16_384  # Over all choices, since each parses it where streams are served.


def translate_completion(
    model: "Model", validator: Validator, given: Given
) -> Translation[CompletionReplyOptions]:
    body = CompletionBody.parse(given)
    adapter = require_model(model, validator, body.model)
    check_choice_count(len(body.prompt), body.n)
    special = body.add_special_tokens is not False
    max_tokens = 1 if body.max_tokens == 0 else body.max_completion_tokens or body.max_tokens
    kept = _kept_tokens(validator, body, max_tokens or _COMPLETION_MAX_TOKENS)
    prompts = [_prompt_token_ids(model, validator, each, "prompt", special, kept) for each in body.prompt]
    changes = {"max_tokens": max_tokens}
    if body.echo and body.logprobs is not None:
        changes["prompt_logprobs"] = max(body.logprobs, body.prompt_logprobs or 0)
    shape, param = body.shape()
    request = GenerationRequest(
        prompts=prompts,
        options=body.sampling_options(**changes),
        param="prompt",
        logprobs=body.logprobs,
        default_max_tokens=_COMPLETION_MAX_TOKENS,
        grammar=write_grammar(shape),
        grammar_param=param,
        adapter=adapter,
    )
    echoes = []
    if body.echo:
        validator.check(request, b"")  # Only token ids that exist can be spelled.
        for given_prompt, token_ids in zip(body.prompt, prompts, strict=True):
            prompt = token_ids if len(token_ids) == kept else given_prompt  # What was dropped is not echoed.
            echoes.append(_echo(model, prompt, special, with_offsets=body.logprobs is not None))
    reply_options = CompletionReplyOptions(
        **_common_reply_options(body, body.logprobs),
        echoes=echoes,
        n=body.n or 1,
        prompt_only=body.max_tokens == 0,
    )
    return Translation(request, reply_options)


def translate_chat(model: "Model", validator: Validator, given: Given) -> Translation[ChatReplyOptions]:
    return translate_chat_body(model, validator, ChatBody.parse(given))


def translate_chat_body(
    model: "Model", validator: Validator, body: ChatBody
) -> Translation[ChatReplyOptions]:
    chat = model.chat
    adapter = require_model(model, validator, body.model)
    shape, shape_param = body.shape()
    choice = tool_choice(body)
    images = PromptImages(model.images, validator.images)
    turn = chat.turn(_conversation(body, chat, images), shape, choice)
    logprobs = (body.top_logprobs or 0) if body.logprobs else None
    max_tokens = body.max_completion_tokens or body.max_tokens
    kept = _kept_tokens(validator, body, max_tokens or 1)
    special = bool(body.add_special_tokens)  # The template adds its own.
    token_ids = _prompt_token_ids(model, validator, images.spell(turn.prompt), "messages", special, kept)
    request = GenerationRequest(
        prompts=[token_ids],
        options=body.sampling_options(max_tokens=max_tokens),
        param="messages",
        logprobs=logprobs,
        grammar=turn.grammar,
        grammar_param=shape_param if shape and not choice.required else "tools",
        output=turn.output,
        adapter=adapter,
        tiles=images.locate(token_ids),
    )
    if len(turn.output.call_prefill) * (body.n or 1) > _MAX_PARSED_PREFILL_CHARS:
        message = f"The final message's tool calls, times n, are over {_MAX_PARSED_PREFILL_CHARS} characters."
        raise RequestError(message, "continue_final_message")
    return Translation(request, ChatReplyOptions(**_common_reply_options(body, logprobs), output=turn.output))


def translate_plain(model: "Model", validator: Validator, fields: dict[str, Any]) -> GenerationRequest:
    """For gRPC, whose reply is unparsed text. `fields` has one of prompt, token_ids and messages."""
    asked = PlainBody.parse(fields)
    options, shape = asked.sampling_options(), asked.structured_outputs
    adapter = require_model(model, validator, fields.get("model"))
    if "messages" in fields:
        turn = model.chat.turn(_conversation(ChatInput.parse(fields), model.chat), shape, ToolChoice())
        token_ids = encode(model, validator, turn.prompt, "messages", add_special_tokens=False)
        output = OutputConfig(turn.output.starts_message, markers=model.chat.reasoning_markers)
        return GenerationRequest(
            [token_ids],
            options,
            "messages",
            asked.logprobs,
            grammar=turn.grammar,
            output=output,
            adapter=adapter,
        )
    if fields.get("prompt"):
        token_ids, param = encode(model, validator, fields["prompt"], "prompt"), "prompt"
    else:
        token_ids, param = fields["token_ids"], "token_ids"
    return GenerationRequest(
        [token_ids], options, param, asked.logprobs, grammar=write_grammar(shape), adapter=adapter
    )


def tokenize(model: "Model", validator: Validator, given: Given) -> dict[str, Any]:
    """The reply of /tokenize."""
    body = TokenizeBody.parse(given)
    require_model(model, validator, body.model)
    if (body.prompt is not None) == bool(body.messages):
        raise RequestError("Give either prompt or messages.", "prompt")
    text = _chat_text(model, validator, body) if body.prompt is None else body.prompt
    special = not body.messages if body.add_special_tokens is None else body.add_special_tokens
    _check_characters(model, validator, text, "messages" if body.messages else "prompt")
    # Not `encode`, which refuses: a client may count a text to learn that it is too long.
    token_ids = model.tokenizer.encode(text, special)
    strings = None
    if body.return_token_strs:
        strings = [model.tokenizer.token_bytes(each).decode(errors="replace") for each in token_ids]
    return {
        "count": len(token_ids),
        "max_model_len": validator.max_model_len,
        "tokens": token_ids,
        "token_strs": strings,
    }


def count_chat_tokens(model: "Model", validator: Validator, body: ChatBody) -> int:
    """The length of the prompt, even if it is somewhat too long to be served."""
    require_model(model, validator, body.model)
    text = _chat_text(model, validator, body)
    _check_characters(model, validator, text, "messages")
    return len(model.tokenizer.encode(text, bool(body.add_special_tokens)))


def detokenize(model: "Model", validator: Validator, given: Given) -> dict[str, Any]:
    """The reply of /detokenize."""
    body = DetokenizeBody.parse(given)
    require_model(model, validator, body.model)
    validator.check_token_ids(body.tokens, "tokens")
    return {"prompt": model.tokenizer.spell(body.tokens)}


def require_model(model: "Model", validator: Validator, name: str | None) -> Adapter | None:
    """The adapter of that name, or None for the base model."""
    if name and name not in (*model.names, *validator.adapters, *_ANY_MODEL):
        others = ", and the adapters that /v1/models lists" if validator.adapters else ""
        message = f"The model {name[:200]!r} is not served here; {model.names[0]!r} is{others}."
        raise RequestError(message, "model", "model_not_found", status=404)
    return validator.adapters.get(name or "")


def encode(
    model: "Model", validator: Validator, text: str, param: str, add_special_tokens: bool = True
) -> list[int]:
    """A long text is first counted in pieces, since tokenizing takes about 200 bytes for each character."""
    _check_characters(model, validator, text, param)
    if len(text) > 2 * _PIECE_CHARS:
        pieces = (text[at : at + _PIECE_CHARS] for at in range(0, len(text), _PIECE_CHARS))
        counts = (len(model.tokenizer.encode(piece, False)) - _TOKENS_PER_CUT for piece in pieces)
        if any(total > validator.max_input_tokens for total in accumulate(counts)):
            raise validator.too_long(
                f"The prompt has more tokens than the limit of {validator.max_input_tokens}.", param
            )
    return model.tokenizer.encode(text, add_special_tokens)


def _kept_tokens(validator: Validator, body: Body, max_tokens: int) -> int | None:
    """How many tokens `truncate_prompt_tokens` leaves of a prompt, or None for all."""
    kept, limit = body.truncate_prompt_tokens, validator.max_input_tokens
    if kept == -1:
        return max(1, min(limit, validator.max_model_len - max_tokens))
    if kept is not None and not 0 < kept <= limit:
        message = f"truncate_prompt_tokens should be -1, or from 1 to the limit of {limit} prompt tokens."
        raise RequestError(message, "truncate_prompt_tokens")
    return kept


def _prompt_token_ids(
    model: "Model",
    validator: Validator,
    prompt: str | list[int],
    param: str,
    add_special_tokens: bool,
    kept: int | None,
) -> list[int]:
    if not isinstance(prompt, str):
        return prompt[-kept:] if kept else prompt
    if not kept:
        return encode(model, validator, prompt, param, add_special_tokens)
    if add_special_tokens:
        return model.tokenizer.encode_tail(prompt, kept)
    # Twice the characters that can fit, so that the token which this cut may split is dropped too.
    tail = prompt[-2 * kept * model.tokenizer.longest_token_chars :]
    return model.tokenizer.encode(tail, add_special_tokens=False)[-kept:]


def _check_characters(model: "Model", validator: Validator, text: str, param: str) -> None:
    """Text that cannot fit, however it is cut into tokens, is refused without being tokenized."""
    if len(text) > (most := validator.max_input_tokens) * model.tokenizer.longest_token_chars:
        raise validator.too_long(
            f"The prompt has {len(text)} characters, more than fit in the limit of {most} tokens.", param
        )


def _common_reply_options(body: Body, logprobs: int | None) -> dict[str, Any]:
    """The reply options that completions and chat have in common."""
    streaming = body.stream_options
    return {
        "stream": bool(body.stream),
        "usage_at_end": bool(streaming and streaming.include_usage),
        "usage_throughout": bool(streaming and streaming.continuous_usage_stats),
        "token_ids": bool(body.return_token_ids),
        "logprobs": logprobs,
        "prompt_logprobs": body.prompt_logprobs,
    }


def _echo(model: "Model", prompt: str | list[int], add_special_tokens: bool, with_offsets: bool) -> Echo:
    tokenizer = model.tokenizer
    if isinstance(prompt, str):
        return Echo(prompt, tokenizer.offsets(prompt, add_special_tokens) if with_offsets else [])
    detokenizer = Detokenizer(tokenizer.spell, (), tokenizer.standalone_texts)
    lengths = (len(detokenizer.add(token_id)) for token_id in prompt[:-1])
    return Echo(tokenizer.spell(prompt), list(accumulate(lengths, initial=0)) if with_offsets else [])


def _chat_text(model: "Model", validator: Validator, body: ChatInput) -> str:
    images = PromptImages(model.images, validator.images)
    return images.spell(model.chat.prompt(_conversation(body, model.chat, images)).text)


def _conversation(body: ChatInput, chat: Chat, images: PromptImages | None = None) -> Conversation:
    messages = [message.for_template() for message in body.messages]
    offered = () if getattr(body, "tool_choice", None) == "none" else body.tools or ()
    continuing, effort = bool(body.continue_final_message), body.reasoning_effort
    thinking_by_effort = effort != "none" if effort and chat.thinks else None
    variables = body.chat_template_kwargs or {}
    is_switched_by_variable = "enable_thinking" in variables  # The template's own switch wins.
    enable_thinking = thinking_by_effort if body.enable_thinking is None else body.enable_thinking
    return Conversation(
        messages=images.number(messages) if images else messages,
        tools=[tool.model_dump(exclude_none=True) for tool in offered],
        variables=variables,
        add_generation_prompt=not continuing
        if body.add_generation_prompt is None
        else body.add_generation_prompt,
        continue_final_message=continuing,
        enable_thinking=None if is_switched_by_variable else enable_thinking,
        reasoning_effort=effort,
    )
