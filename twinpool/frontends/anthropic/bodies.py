"""The request bodies of the Messages routes."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from twinpool.frontends.as_chat import typed_as
from twinpool.serving.options import Json, LenientIntegers, MaxTokens, Probability, Stops

_MEDIA = dict.fromkeys(("document", "search_result"), "only text and images are read")

# With one of these the model would search for deferred tools. It is told of them all instead.
TOOL_SEARCH_TYPES = (
    "tool_search_tool_regex",
    "tool_search_tool_regex_20251119",
    "tool_search_tool_bm25",
    "tool_search_tool_bm25_20251119",
)


def _as_blocks(content: Any) -> Any:
    if content is None:
        return []
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class TextBlock(Json):
    type: Literal["text"]
    text: str


class InlineImage(Json):
    type: Literal["base64"]
    data: str

    @property
    def url(self) -> str:
        return f"data:;base64,{self.data}"


class RemoteImage(Json):
    type: Literal["url"]
    url: str


class ImageBlock(Json):
    type: Literal["image"]
    source: Annotated[InlineImage | RemoteImage, Field(discriminator="type"), typed_as(("base64", "url"))]


class ThinkingBlock(Json):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str | None = None
    signature: str | None = None


class ToolUseBlock(Json):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolReferenceBlock(Json):
    """It makes a deferred tool available."""

    type: Literal["tool_reference"]
    tool_name: str


_ResultBlock = Annotated[
    TextBlock | ImageBlock | ToolReferenceBlock,
    Field(discriminator="type"),
    typed_as(("text", "image", "tool_reference"), _MEDIA),
]
_ResultBlocks = Annotated[list[_ResultBlock], Field(fail_fast=True)]


class ToolResultBlock(Json):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[
        _ResultBlocks, BeforeValidator(_as_blocks, json_schema_input_type=str | _ResultBlocks)
    ] = Field([])
    is_error: bool | None = None


class CustomTool(Json):
    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    """The model is told of the tool only once a `tool_reference` or `tool_addition` has named it."""
    type: str = "custom"


Tool = Annotated[CustomTool, typed_as(("custom", *TOOL_SEARCH_TYPES), default="custom")]


class ChangedTool(Json):
    type: Literal["tool_reference", "tool_definition"]
    name: str | None = None
    definition: Tool | None = None


class ToolChangeBlock(Json):
    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool


ContentBlock = Annotated[
    TextBlock | ImageBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock | ToolChangeBlock,
    Field(discriminator="type"),
    typed_as(
        (
            *("text", "image", "thinking", "redacted_thinking"),
            *("tool_use", "tool_result", "tool_addition", "tool_removal"),
        ),
        _MEDIA,
    ),
]
_ContentBlocks = Annotated[list[ContentBlock], Field(fail_fast=True)]
_TextBlocks = Annotated[list[Annotated[TextBlock, typed_as(["text"], _MEDIA)]], Field(fail_fast=True)]


class OutputFormat(Json):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class MessageOutputConfig(Json):
    effort: str | None = None
    """A hint, for a template that takes it."""
    format: OutputFormat | None = None
    task_budget: None = None


class InputTurn(Json):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        _ContentBlocks, BeforeValidator(_as_blocks, json_schema_input_type=str | _ContentBlocks)
    ] = Field([])
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: MessageOutputConfig | None = None


class ToolChoice(Json):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(LenientIntegers):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: MaxTokens | None = None
    display: Literal["summarized", "omitted"] | None = None
    """With `omitted` the thought is only in the block's signature. It is never summarized."""


class ContextEdit(Json):
    """The one edit that is supported is the one that changes nothing."""

    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"]


class ContextManagement(Json):
    edits: Annotated[list[ContextEdit], Field(fail_fast=True)] | None = None


class CountTokensBody(LenientIntegers):
    model: str | None = None
    messages: list[InputTurn] = Field(min_length=1, max_length=16_384, fail_fast=True)
    """A last message of the assistant is continued."""
    system: Annotated[_TextBlocks, BeforeValidator(_as_blocks, json_schema_input_type=str | _TextBlocks)] = (
        Field([])
    )
    tools: Annotated[list[Tool], Field(max_length=512, fail_fast=True)] | None = None
    tool_choice: ToolChoice | None = None
    thinking: ThinkingConfig | None = None
    """If unset, the model's template decides."""
    output_config: MessageOutputConfig | None = None
    output_format: OutputFormat | None = None
    """The older spelling of `output_config.format`."""
    context_management: ContextManagement | None = None


class MessagesBody(CountTokensBody):
    """Chat's other fields, such as `seed` and `min_p`, work here too."""

    max_tokens: MaxTokens
    """An upper bound: the end of the context may come first."""
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: Probability | None = None
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    stop_sequences: Stops | None = None
    stream: bool | None = None
