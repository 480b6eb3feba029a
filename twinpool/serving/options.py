"""What a caller may ask of a generation, with its ranges. Every front end goes through `Options`."""

from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from twinpool.errors import RequestError

MAX_BODY_BYTES = 16 << 20
MAX_BODY_VALUES = 1 << 20  # Parsing holds the GIL, and this many take tens of milliseconds.
MAX_CHOICES = 1024  # Prompts times `n`.
MAX_STOP_STRINGS, MAX_STOP_CHARS, MAX_TOP_LOGPROBS = 64, 1024, 20

MaxTokens = Annotated[int, Field(ge=1, lt=2**31)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Probability = Annotated[float, Field(ge=0, le=1)]
Stops = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_CHARS)]],
    Field(max_length=MAX_STOP_STRINGS, fail_fast=True),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
]
Biases = Annotated[dict[str, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=4096)]


class Json(BaseModel):
    """A null is the same as leaving the field out, and unknown fields are ignored."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="allow", use_attribute_docstrings=True)

    @classmethod
    def parse(cls, given: bytes | dict[str, Any]) -> Self:
        if isinstance(given, bytes) and (len(given) > MAX_BODY_BYTES or given.count(b",") >= MAX_BODY_VALUES):
            raise RequestError(
                f"The body is over the limit of {MAX_BODY_BYTES} bytes or {MAX_BODY_VALUES} commas.",
                status=413,
            )
        try:
            return cls.model_validate_json(given) if isinstance(given, bytes) else cls.model_validate(given)
        except ValidationError as invalid:
            error = invalid.errors(include_input=False)[0]
            reason = error["msg"].removeprefix("Value error, ")
            if not error["loc"]:
                raise RequestError(f"The body is not a JSON object. {reason}.") from None
            param = ".".join(map(str, error["loc"]))[:200]
            raise RequestError(f"{param}: {reason}.", param) from None


class StructuredOutputs(Json):
    """Exactly one of these."""

    json_schema: dict[str, Any] | bool | str | None = Field(None, alias="json")
    """A JSON Schema, as an object or as text."""
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], Field(min_length=1, fail_fast=True)] | None = None

    @model_validator(mode="after")
    def _exactly_one(self) -> Self:
        given = (self.json_schema, self.json_object or None, self.regex, self.choice)
        if sum(each is not None for each in given) != 1 or any((self.model_extra or {}).values()):
            raise ValueError("give exactly one of json, json_object, regex and choice, and nothing else")
        return self


class LenientIntegers(Json):
    """JSON has one type of number, so 8.0 is the integer 8."""

    @field_validator("*", mode="before")
    @classmethod
    def _whole_floats_as_integers(cls, value: Any) -> Any:
        return int(value) if isinstance(value, float) and value.is_integer() else value


class Options(LenientIntegers):
    max_tokens: MaxTokens | None = None
    min_tokens: int | None = Field(None, ge=0, lt=2**31)
    """Nothing stops the answer before it has this many tokens."""
    n: int | None = Field(None, ge=1, le=128)
    """Answers to each prompt."""
    temperature: float | None = Field(None, ge=0, le=100)
    """Under 1e-5 is greedy."""
    top_p: Probability | None = None
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    """0 and -1 keep every token."""
    min_p: Probability | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: float | None = Field(None, gt=0, le=100)
    logit_bias: Biases | None = None
    """By token id."""
    stop: Stops | None = None
    stop_token_ids: Annotated[list[int], Field(max_length=256, fail_fast=True)] | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    """With false, special tokens other than a stop token are spelled out in the text."""
    prompt_logprobs: TopLogprobs | None = None
    structured_outputs: StructuredOutputs | None = None
    priority: int | None = Field(None, ge=-(2**31), lt=2**31)
    """Lower is admitted first and preempted last."""
    cache_salt: str | None = Field(None, max_length=1024)
    """Only requests with the same salt, and the same API key, share cached prefixes."""
    prompt_cache_key: str | None = Field(None, max_length=1024)
    """Names the conversation. Its KV is then kept for longer, in case it has a next turn."""
    timeout_s: float | None = Field(None, gt=0, le=1e8)
    """The request fails if it has not finished by then. It cannot exceed the server's own limit."""

    def sampling_options(self, **changes: Any) -> "Options":
        """A small copy, without a subclass's fields, unknown fields or the schema."""
        fields = {name: getattr(self, name) for name in Options.model_fields}
        return Options.model_construct(**fields | {"structured_outputs": None} | changes)
