"""The request bodies of the completions and chat routes."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, WithJsonSchema, field_validator, model_validator

from twinpool.errors import RequestError
from twinpool.frontends.openai import aliases
from twinpool.serving.options import Json, MaxTokens, Options, StructuredOutputs, TopLogprobs

_IDS = {"type": "array", "items": {"type": "integer"}}
_PROMPT = {
    "anyOf": [{"type": "string"}, _IDS, {"type": "array", "items": {"anyOf": [{"type": "string"}, _IDS]}}]
}
_PART = {"type": "object", "properties": {"type": {"const": "text"}, "text": {"type": "string"}}}
_URL = {"type": "object", "properties": {"url": {"type": "string"}}, "required": ["url"]}
_IMAGE = {"type": "object", "properties": {"type": {"const": "image_url"}, "image_url": _URL}}
_PARTS = [_PART | {"required": ["type", "text"]}, _IMAGE | {"required": ["type", "image_url"]}]
_CONTENT = {"anyOf": [{"type": ["string", "null"]}, {"type": "array", "items": {"anyOf": _PARTS}}]}

# Text, or parts that are joined into one, with a mark for each image.
Text = Annotated[
    str, BeforeValidator(lambda content: aliases.text_of(content, with_images=True)), WithJsonSchema(_CONTENT)
]


def _normalized_by(normalize: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """A validator that normalizes a JSON object before its fields are checked."""
    return model_validator(mode="before")(
        lambda given: normalize(given) if isinstance(given, dict) else given
    )


class StreamOptions(Json):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(Json):
    definition: dict[str, Any] | bool | None = Field(None, alias="schema")
    """Without it, any JSON object."""


class ResponseFormat(NamedSchema):
    """`schema` may also stand beside `type`. TGI has `value` instead, and the types `json` and `regex`."""

    type: Literal["text", "json_object", "json_schema", "json", "regex"]
    json_schema: NamedSchema | None = None
    value: dict[str, Any] | str | None = None

    def shape(self) -> StructuredOutputs | None:
        if self.type == "text":
            return None
        if self.type == "regex":
            if not isinstance(self.value, str):
                raise RequestError("response_format.value should be a regex.", "response_format.value")
            return StructuredOutputs.parse({"regex": self.value})
        places = [self._named_schema(), self.definition, self.value]
        if self.type == "json_schema" and self.json_schema is None and places == [None] * 3:
            raise RequestError("response_format.json_schema is missing.", "response_format.json_schema")
        if self.type == "json_schema" and isinstance(self.value, dict):
            places[-1] = self.value.get("schema", self.value)
        schema = next((each for each in places if each is not None), None)
        # Beside json_object, an empty schema must not widen the answer to any JSON value.
        is_any_object = schema is None or (schema == {} and self.type == "json_object")
        return StructuredOutputs.parse({"json_object": True} if is_any_object else {"json": schema})

    def _named_schema(self) -> dict[str, Any] | bool | None:
        """Some clients put the schema's keywords straight into `json_schema`."""
        if not self.json_schema or self.json_schema.definition is not None:
            return self.json_schema.definition if self.json_schema else None
        keywords = self.json_schema.model_extra or {}
        return keywords if keywords.keys() - {"name", "description", "strict"} else None


class Body(Options):
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    guided_json: dict[str, Any] | str | None = None
    """The three `guided_` fields are older spellings of `structured_outputs`."""
    guided_regex: str | None = None
    guided_choice: Annotated[list[str], Field(min_length=1, fail_fast=True)] | None = None
    best_of: int | None = None
    """Only equal to `n`."""
    return_token_ids: bool | None = None
    max_completion_tokens: MaxTokens | None = None
    """It wins over `max_tokens`."""
    add_special_tokens: bool | None = None
    """True for a prompt and false for messages, if unset."""
    truncate_prompt_tokens: int | None = Field(None, ge=-1, lt=2**31)
    """Keep only so many tokens from the prompt's end. -1 keeps as many as fit beside `max_tokens`."""

    _normalize = _normalized_by(aliases.normalize_body)

    @model_validator(mode="after")
    def _all_is_honoured(self) -> Self:
        refused = [
            name
            for name, value in (self.model_extra or {}).items()
            if name in aliases.UNSUPPORTED and value is not None and value not in aliases.UNSUPPORTED[name]
        ]
        if refused:
            raise aliases.unsupported(refused[0])
        if self.best_of not in (None, self.n or 1):
            raise aliases.unsupported("best_of")
        return self

    def shape(self) -> tuple[StructuredOutputs | None, str]:
        """The structured output that is asked for, and the field that asks for it."""
        shapes = {"structured_outputs": self.structured_outputs}
        for kind in ("json", "regex", "choice"):
            if (value := getattr(self, f"guided_{kind}")) is not None:
                shapes[f"guided_{kind}"] = StructuredOutputs.parse({kind: value})
        if self.response_format:
            shapes["response_format"] = self.response_format.shape()
        given = [name for name, shape in shapes.items() if shape]
        if len(given) > 1:
            raise RequestError(f"{given[0]} and {given[1]} cannot both be honoured.", given[1])
        return (shapes[given[0]], given[0]) if given else (None, "")


class CompletionBody(Body):
    prompt: Annotated[Any, WithJsonSchema(_PROMPT)]
    """Text, token ids, or a list of either. Nothing is added to token ids."""
    max_tokens: int | None = Field(None, ge=0, lt=2**31)
    """16 if unset. 0 needs `echo`."""
    logprobs: TopLogprobs | None = None
    echo: bool | None = None

    @field_validator("logprobs", mode="before")
    @classmethod
    def _as_count(cls, logprobs: Any) -> Any:
        """Chat's spelling, which asks for no alternatives."""
        return (0 if logprobs else None) if isinstance(logprobs, bool) else logprobs

    @field_validator("prompt")
    @classmethod
    def _as_prompts(cls, prompt: Any) -> list[str | list[int]]:
        several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        prompts: list[Any] = prompt if several else [prompt]
        if all(
            isinstance(each, str) or (isinstance(each, list) and set(map(type, each)) <= {int})
            for each in prompts
        ):
            return prompts
        raise ValueError("should be a string, a list of token ids, or a list of either")

    @model_validator(mode="after")
    def _something_is_asked_for(self) -> Self:
        if self.max_tokens == 0 and not self.echo:
            raise RequestError("max_tokens: 0 needs echo to be true.", "max_tokens")
        return self


class FunctionCall(Json):
    name: str
    arguments: str | dict[str, Any] | None = None

    @field_validator("arguments")
    @classmethod
    def _as_object(cls, arguments: Any) -> Any:
        """Templates expect an object. A call that was cut short stays text."""
        with suppress(ValueError, RecursionError):
            return json.loads(arguments or "{}") if not isinstance(arguments, dict) else arguments
        return arguments


class ToolCall(Json):
    function: FunctionCall


class Message(Json):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text = ""
    tool_calls: Annotated[list[ToolCall], Field(max_length=1024, fail_fast=True)] | None = None

    _normalize = _normalized_by(aliases.normalize_message)

    def for_template(self) -> dict[str, Any]:
        # Open models' templates know OpenAI's developer role by its older name.
        role = "system" if self.role == "developer" else self.role
        fields = {**(self.model_extra or {}), "role": role, "content": self.content}
        if self.tool_calls:  # Templates take the mere key for a call.
            fields["tool_calls"] = [
                {
                    **(call.model_extra or {}),
                    "type": "function",
                    "function": {"name": call.function.name, "arguments": call.function.arguments or {}},
                }
                for call in self.tool_calls
            ]
        return fields


class Function(Json):
    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Json):
    type: Literal["function"] = "function"
    function: Function

    _normalize = _normalized_by(aliases.normalize_tool)


class ChatInput(Json):
    """What goes into a chat template."""

    messages: list[Message] = Field(min_length=1, max_length=16_384, fail_fast=True)
    tools: Annotated[list[Tool], Field(max_length=512, fail_fast=True)] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    """Variables for the model's template, such as `enable_thinking`."""
    reasoning_effort: str | None = None
    """A hint, for a template that takes it. "none" turns thinking off."""
    enable_thinking: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    _normalize_thinking = _normalized_by(aliases.normalize_thinking)


class AllowedTools(Json):
    """The model is told of all tools, and may call only these."""

    mode: Literal["auto", "required"]
    tools: list[Tool] = Field(max_length=512, fail_fast=True)


class ChatBody(Body, ChatInput):
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedTools | None = None
    parallel_tool_calls: bool | None = None

    @field_validator("tool_choice", mode="wrap")
    @classmethod
    def _one_message_for_both_forms(cls, choice: Any, validate: Any) -> Any:
        with suppress(ValueError):
            return validate(aliases.normalize_tool_choice(choice))
        raise ValueError(
            'should be "none", "auto", "required" or {"type": "function", "function": {"name": ...}}'
        )

    @model_validator(mode="after")
    def _logprobs_asked_for(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        return self


class TokenizeBody(ChatInput):
    model: str | None = None
    prompt: str | None = None
    messages: list[Message] = Field([], max_length=16_384, fail_fast=True)
    add_special_tokens: bool | None = None
    """True for a prompt and false for messages, if unset."""
    return_token_strs: bool | None = None


class DetokenizeBody(Json):
    model: str | None = None
    tokens: Annotated[list[int], Field(fail_fast=True)]


class PlainBody(Options):
    """The options of a gRPC request."""

    logprobs: TopLogprobs | None = None
