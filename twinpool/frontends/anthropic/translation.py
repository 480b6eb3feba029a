"""Rewrites a Messages body as a chat request. Like chat's translation, it may run in a sandbox."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING

from twinpool.errors import RequestError
from twinpool.frontends.anthropic.bodies import (
    TOOL_SEARCH_TYPES,
    ContentBlock,
    CountTokensBody,
    CustomTool,
    ImageBlock,
    MessagesBody,
    TextBlock,
    ThinkingBlock,
    ToolChangeBlock,
    ToolReferenceBlock,
    ToolResultBlock,
    ToolUseBlock,
)
from twinpool.frontends.anthropic.signatures import thought_in
from twinpool.frontends.as_chat import count_as_chat, other_fields, translate_as_chat
from twinpool.frontends.openai.replies import ChatReplyOptions, Object
from twinpool.images import marks
from twinpool.serving.validation import Translation, Validator

if TYPE_CHECKING:
    from twinpool.serving.model import Model

TOO_LONG = "prompt is too long"  # Anthropic's words, at which Claude Code compacts its conversation.

_PARAMS = {
    "messages": "messages",
    "tools": "tools",
    "response_format": "output_config.format",
    "continue_final_message": "A last assistant message",  # These errors have no `param`.
}
_REFUSED = {
    "container": "the server runs no code",
    "mcp_servers": "the server calls no tools; pass them in tools and call them in the client",
    "compaction": "the server does not compact a conversation",
    "thread": "nothing is stored, so send the whole conversation",
    "resumption": "nothing is stored, so send the whole conversation",
}
_ROLE_OF_BLOCK = {
    ThinkingBlock: "assistant",
    ToolUseBlock: "assistant",
    ToolResultBlock: "user",
    ToolChangeBlock: "system",
}
# Claude Code's system prompt begins with this line. It is meant for Anthropic's billing, and has a hash that
# changes, which would make every prompt miss the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


@dataclass(frozen=True)
class MessageReplyOptions:
    chat: ChatReplyOptions
    max_tokens: int
    omits_thinking: bool


def translate_messages(
    model: "Model", validator: Validator, given: bytes
) -> Translation[MessageReplyOptions]:
    body = MessagesBody.parse(given)
    fields = _chat_fields(body) | body.model_dump(
        include={"max_tokens", "temperature", "top_p", "top_k", "stop_sequences", "stream"}, exclude_none=True
    )
    chat = translate_as_chat(model, validator, fields, _PARAMS)
    (prompt,) = chat.request.prompts
    if len(prompt) > validator.max_input_tokens:
        message = f"{TOO_LONG}: {len(prompt)} tokens > {validator.max_input_tokens} maximum"
        raise RequestError(message, "messages", "context_length_exceeded")
    budget = body.thinking.budget_tokens if body.thinking else None
    if budget and budget < body.max_tokens and chat.request.output.thinking != "no":
        message = 'thinking.budget_tokens is not supported; use {"type": "adaptive"}.'
        raise RequestError(message, "thinking.budget_tokens")
    options = MessageReplyOptions(
        chat.reply_options,
        max_tokens=chat.request.default_max_tokens or body.max_tokens,
        omits_thinking=body.thinking is not None and body.thinking.display == "omitted",
    )
    return Translation(chat.request, options)


def count_tokens(model: "Model", validator: Validator, given: bytes) -> Object:
    """The reply of /v1/messages/count_tokens."""
    return {
        "input_tokens": count_as_chat(model, validator, _chat_fields(CountTokensBody.parse(given)), _PARAMS)
    }


def _chat_fields(body: CountTokensBody) -> Object:
    messages = _messages(body)
    fields: Object = other_fields(body, _REFUSED) | {"model": body.model, "messages": messages}
    if isinstance(metadata := fields.get("metadata"), dict) and isinstance(metadata.get("user_id"), str):
        fields.setdefault("prompt_cache_key", metadata["user_id"][:1024])  # Claude Code's names its session.
    if messages[-1]["role"] == "assistant" and messages[-1]["content"]:
        fields["continue_final_message"] = True
    elif messages[-1] == {"role": "assistant", "content": ""} and len(messages) > 1:
        messages.pop()  # An empty prefill.
    if tools := _available_tools(body):
        fields["tools"] = list(map(_function, tools))
    if choice := body.tool_choice:
        named = {"type": "function", "function": {"name": choice.name}}
        fields["tool_choice"] = named if choice.type == "tool" else choice.type
        if choice.type == "tool" and not choice.name:
            raise RequestError("tool_choice.name is missing.", "tool_choice.name")
        fields["parallel_tool_calls"] = not choice.disable_parallel_tool_use
    if body.thinking:
        fields["enable_thinking"] = body.thinking.type != "disabled"
    for config in (body.output_config, *(turn.output_config for turn in body.messages)):  # The last wins.
        if config and config.effort:
            fields["reasoning_effort"] = config.effort
    if output_format := (body.output_config and body.output_config.format) or body.output_format:
        fields["response_format"] = {"type": "json_schema", "schema": output_format.definition}
    return fields


def _messages(body: CountTokensBody) -> list[Object]:
    system = _paragraphs([_BILLING_LINE.sub("", block.text) for block in body.system])
    messages: list[Object] = [{"role": "system", "content": system}] if system else []
    last_user = max((index for index, turn in enumerate(body.messages) if turn.role == "user"), default=0)
    shown = []
    for index, turn in enumerate(body.messages):
        for block in turn.content:
            if (role := _ROLE_OF_BLOCK.get(type(block), turn.role)) != turn.role:
                param = f"messages.{index}.content"
                raise RequestError(
                    f"{param}: a {block.type} block belongs in a message of the {role}.", param
                )
        if not (turn.clear_at == "next_user_message" and index < last_user):
            shown.append(turn)
    for role, turns in groupby(shown, key=lambda turn: turn.role):  # Neighbours of one role are one turn.
        blocks = [block for turn in turns for block in turn.content]
        if role == "assistant":
            messages.append(_assistant_message(blocks))
            continue
        results = [_tool_message(block) for block in blocks if isinstance(block, ToolResultBlock)]
        messages += results
        text = _text_of(blocks)
        if text or (role == "user" and not results):
            messages.append({"role": role, "content": text})
    if not messages:
        raise RequestError("messages has nothing that the model can read.", "messages")
    return messages


def _assistant_message(blocks: list[ContentBlock]) -> Object:
    message: Object = {"role": "assistant", "content": _text_of(blocks)}
    thoughts = [
        block.thinking or thought_in(block.signature or "")
        for block in blocks
        if isinstance(block, ThinkingBlock)
    ]
    if any(thoughts):
        message["reasoning_content"] = _paragraphs(thoughts)
    calls = [
        {"id": block.id, "function": {"name": block.name, "arguments": block.input}}
        for block in blocks
        if isinstance(block, ToolUseBlock)
    ]
    return message | {"tool_calls": calls} if calls else message


def _tool_message(result: ToolResultBlock) -> Object:
    text = _text_of(result.content)
    content = f"Error: {text}" if result.is_error else text
    return {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}


def _available_tools(body: CountTokensBody) -> list[CustomTool]:
    """The tools that the model may call now. Those that were loaded later come last."""
    declared = {tool.name: tool for tool in body.tools or () if tool.type not in TOOL_SEARCH_TYPES}
    shows_all = any(tool.type in TOOL_SEARCH_TYPES for tool in body.tools or ())
    available = {name: tool for name, tool in declared.items() if shows_all or not tool.defer_loading}

    def load(name: str) -> None:
        if name in declared:  # A client may have withdrawn it since.
            available[name] = declared[name]

    for block in (block for turn in body.messages for block in turn.content):
        if isinstance(block, ToolResultBlock):
            for each in block.content:
                if isinstance(each, ToolReferenceBlock):
                    load(each.tool_name)
        elif isinstance(block, ToolChangeBlock):
            name = block.tool.name or ""
            if definition := block.tool.definition:
                name = definition.name
                declared[name] = definition
            if block.type == "tool_addition":
                load(name)
            else:
                available.pop(name, None)
    return list(available.values())


def _function(tool: CustomTool) -> Object:
    examples = [
        f"Example input: {json.dumps(each, ensure_ascii=False)}" for each in tool.input_examples or ()
    ]
    function = {
        "name": tool.name,
        "description": _paragraphs([tool.description or "", *examples]) or None,
        "parameters": tool.input_schema,
        "strict": tool.strict or None,
    }
    return {"type": "function", "function": function}


def _text_of(blocks: Iterable[ContentBlock | ToolReferenceBlock]) -> str:
    parts = []
    for block in blocks:
        if isinstance(block, TextBlock) and block.text:
            parts.append(block.text)
        elif isinstance(block, ImageBlock):
            parts.append(marks.mark(block.source.url))
        elif isinstance(block, ToolReferenceBlock):
            parts.append(f"The tool {block.tool_name} is now available.")
    return marks.join_parts(parts, "\n\n")


def _paragraphs(texts: list[str]) -> str:
    return "\n\n".join(filter(None, texts))
