"""What Responses and Messages share: each rewrites its body as a chat request, with one choice."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pydantic import BeforeValidator

from twinpool.errors import RequestError
from twinpool.frontends.openai.aliases import Object, unsupported
from twinpool.frontends.openai.bodies import ChatBody
from twinpool.frontends.openai.replies import ChatReplyOptions
from twinpool.frontends.openai.translation import count_chat_tokens, translate_chat_body
from twinpool.images.sources import ImagesUnreadError
from twinpool.serving.options import Json
from twinpool.serving.validation import Translation, Validator

if TYPE_CHECKING:
    from twinpool.serving.model import Model

# Fields of chat whose answer has no place in these APIs' replies, with the values that ask for nothing.
_CHAT_ONLY: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "logprobs": (False,),
    "prompt_logprobs": (),
    "return_token_ids": (False,),
}


def translate_as_chat(
    model: "Model", validator: Validator, fields: Object, params: Mapping[str, str]
) -> Translation[ChatReplyOptions]:
    """`params` has the API's own name for a field of chat, so that an error names what the client sent.

    The limit on output tokens is only an upper bound, since agents ask for more than the context may leave.
    """
    with _errors_in_own_names(params):
        body = ChatBody.parse(fields)
        for name, harmless in _CHAT_ONLY.items():
            if getattr(body, name) not in (None, *harmless):
                raise unsupported(name)
        translation = translate_chat_body(model, validator, body)
    request = translation.request
    request = replace(
        request,
        options=request.options.sampling_options(max_tokens=None),
        default_max_tokens=request.options.max_tokens,
        param=params.get(request.param, request.param),
        grammar_param=params.get(request.grammar_param, request.grammar_param),
    )
    return Translation(request, translation.reply_options)


def count_as_chat(model: "Model", validator: Validator, fields: Object, params: Mapping[str, str]) -> int:
    with _errors_in_own_names(params):
        return count_chat_tokens(model, validator, ChatBody.parse(fields))


def other_fields(body: Json, refused: Mapping[str, str]) -> Object:
    """The fields that an API does not declare, for chat to honour, refuse or ignore as it does its own.

    `refused` has the reason for each field of the API that cannot be honoured.
    """
    fields = {name: value for name, value in (body.model_extra or {}).items() if value is not None}
    for name, reason in refused.items():
        if fields.get(name):
            raise RequestError(f"{name} is not supported: {reason}.", name, "unsupported_parameter")
    return fields


def typed_as(
    supported: Collection[str], reasons: Mapping[str, str] | None = None, default: str | None = None
) -> BeforeValidator:
    """Checks an object's `type` before its other fields, so that an unsupported one is refused by name."""

    def check(given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kind = given.get("type") or default
        if isinstance(kind, str) and kind in supported:
            return given | {"type": kind}
        name = str(kind)[:100]
        reason = (reasons or {}).get(name, f"the types are {', '.join(supported)}")
        raise ValueError(
            f"the type {name} is not supported: {reason}" if kind else f"it has no type: {reason}"
        )

    return BeforeValidator(check)


@contextmanager
def _errors_in_own_names(params: Mapping[str, str]) -> Iterator[None]:
    try:
        yield
    except ImagesUnreadError as unread:
        raise ImagesUnreadError(
            [replace(each, param=params["messages"]) for each in unread.sources]
        ) from None
    except RequestError as error:
        # An index into chat's messages or tools would mislead, so only the field is named.
        own = params.get((error.param or "").partition(".")[0])
        if not (own and error.param):
            raise
        message = str(error)
        if message.startswith(error.param):
            message = own + message.removeprefix(error.param)
        raise RequestError(message, own, error.code, error.status) from None
