"""/tokenize and /detokenize, in vLLM's form."""

from typing import Annotated, Any

from pydantic import Field

from twinpool.calls import Call
from twinpool.errors import RequestError
from twinpool.openai_api.answers import conversation
from twinpool.openai_api.bodies import Chatting, Message
from twinpool.options import Json
from twinpool.service import Service


class TokenizeBody(Chatting):
    model: str | None = None
    prompt: str | None = None
    messages: list[Message] = Field([], max_length=16_384, fail_fast=True)
    add_special_tokens: bool | None = None
    """True for a prompt and false for messages, if unset."""
    return_token_strs: bool | None = None


class DetokenizeBody(Json):
    model: str | None = None
    tokens: Annotated[list[int], Field(fail_fast=True)]


async def tokenize(service: Service, call: Call, raw: bytes) -> dict[str, Any]:
    body, model = TokenizeBody.parse(raw), service.model
    service.require_model(body.model)
    if (body.prompt is not None) == bool(body.messages):
        raise RequestError("Give either prompt or messages.", "prompt")
    text = await service.render_chat(conversation(body, model.chat)) if body.prompt is None else body.prompt
    special = not body.messages if body.add_special_tokens is None else body.add_special_tokens
    token_ids = await service.encode(text, "messages" if body.messages else "prompt", special)

    def spell_each() -> list[str]:
        return [model.tokenizer.token_bytes(each).decode(errors="replace") for each in token_ids]

    strings = await service.off_loop(len(text), spell_each) if body.return_token_strs else None
    return {
        "count": len(token_ids),
        "max_model_len": service.rules.max_model_len,
        "tokens": token_ids,
        "token_strs": strings,
    }


async def detokenize(service: Service, call: Call, raw: bytes) -> dict[str, Any]:
    body = DetokenizeBody.parse(raw)
    service.require_model(body.model)
    service.rules.check_token_ids(body.tokens, "tokens")
    return {"prompt": await service.off_loop(len(body.tokens), service.model.tokenizer.spell, body.tokens)}
