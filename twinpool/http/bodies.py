"""The request bodies of the completions and chat routes."""

import secrets
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from engine.scheduling.request import SamplingParams
from twinpool.errors import RequestError
from twinpool.service import Options

MAX_STOP_STRINGS, MAX_STOP_CHARS, MAX_TOP_LOGPROBS = 64, 1024, 20

# Fields that would change the answer and are not honoured, with the values that ask for nothing.
# Any other unknown field is ignored.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,), "best_of": (1,), "echo": (False,), "suffix": ("",), "prompt_logprobs": (),
    "presence_penalty": (0,), "frequency_penalty": (0,), "repetition_penalty": (1,),
    "logit_bias": ({},), "min_p": (0,), "min_tokens": (0,), "stop_token_ids": ([],),
    "use_beam_search": (False,), "response_format": ({"type": "text"},), "structured_outputs": (),
    "guided_json": (), "guided_regex": (), "guided_choice": (), "guided_grammar": (),
    "tools": ([],), "tool_choice": ("none", "auto"), "functions": ([],), "audio": (),
    "modalities": (["text"],), "chat_template": (), "chat_template_kwargs": ({},),
    "add_generation_prompt": (True,), "continue_final_message": (False,),
    "skip_special_tokens": (True,), "include_stop_str_in_output": (False,),
    "truncate_prompt_tokens": (),
}  # fmt: skip

MaxTokens = Annotated[int, Field(ge=1, lt=2**31)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Stop = Annotated[str, Field(max_length=MAX_STOP_CHARS)]


class _Json(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="allow")


class StreamOptions(_Json):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Body(_Json):
    """A null is the same as leaving the field out."""

    model: str | None = None
    max_tokens: MaxTokens | None = None
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: Annotated[list[Stop], Field(max_length=MAX_STOP_STRINGS, fail_fast=True)] | None = None
    ignore_eos: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    priority: int | None = Field(None, ge=-(2**31), lt=2**31)
    cache_salt: str | None = Field(None, max_length=1024)
    return_token_ids: bool | None = None

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:
            body = cls.model_validate_json(raw)
        except ValidationError as invalid:
            error = invalid.errors(include_input=False)[0]
            reason = error["msg"].removeprefix("Value error, ")
            if not error["loc"]:
                raise RequestError(f"The body is not a JSON object. {reason}.") from None
            param = ".".join(map(str, error["loc"]))
            raise RequestError(f"{param}: {reason}.", param) from None
        for name, value in (body.model_extra or {}).items():
            if name in _UNSUPPORTED and value is not None and value not in _UNSUPPORTED[name]:
                raise RequestError(f"{name} is not supported with this value.", name, "unsupported_parameter")
        return body

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    def _options(
        self, logprobs: int | None, max_tokens: int | None, default_max_tokens: int | None
    ) -> Options:
        sampling = SamplingParams(
            temperature=1.0 if self.temperature is None else self.temperature,
            top_k=max(0, self.top_k or 0),
            top_p=1.0 if self.top_p is None else self.top_p,
            seed=secrets.randbits(63) if self.seed is None else self.seed,
            logprobs=logprobs,
        )
        stop = tuple(filter(None, self.stop or ()))
        return Options(
            sampling,
            max_tokens,
            default_max_tokens,
            stop,
            bool(self.ignore_eos),
            self.priority or 0,
            self.cache_salt or "",
        )


class CompletionBody(Body):
    prompt: Any
    logprobs: TopLogprobs | None = None

    @field_validator("prompt")
    @classmethod
    def _one_prompt(cls, prompt: Any) -> Any:
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            if len(prompt) > 1:
                raise ValueError("several prompts in one request are not supported")
            prompt = prompt[0]
        if isinstance(prompt, str) or (isinstance(prompt, list) and set(map(type, prompt)) <= {int}):
            return prompt
        raise ValueError("should be a string or a list of token ids")

    def options(self) -> Options:
        return self._options(self.logprobs, self.max_tokens, default_max_tokens=16)


class Message(_Json):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""

    @field_validator("content", mode="before")
    @classmethod
    def _as_text(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return "" if content is None else content
        for part in content:
            kind = part.get("type") if isinstance(part, dict) else None
            if kind in ("image_url", "input_image", "input_audio", "video_url", "file"):
                raise ValueError(f"{kind} parts are not supported, only text")
            if kind != "text" or not isinstance(part.get("text"), str):
                raise ValueError('each part should be {"type": "text", "text": "..."}')
        return "\n".join(part["text"] for part in content)


class ChatBody(Body):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: MaxTokens | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None

    @model_validator(mode="after")
    def _logprobs_asked_for(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        return self

    def template_messages(self) -> list[dict[str, Any]]:
        # Open models' templates know OpenAI's developer role by its older name.
        return [
            each.model_dump() | ({"role": "system"} if each.role == "developer" else {})
            for each in self.messages
        ]

    def options(self) -> Options:
        logprobs = (self.top_logprobs or 0) if self.logprobs else None
        return self._options(logprobs, self.max_completion_tokens or self.max_tokens, None)
