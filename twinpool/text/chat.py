"""Turns a conversation into a prompt, a grammar and the parsers for the reply, in the model's own formats."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from engine.sampling.grammars import Grammars
from twinpool.errors import RequestError
from twinpool.images import marks
from twinpool.text.dummy import DummyTokenizer
from twinpool.text.formats import (
    HARMONY,
    HARMONY_CALLS,
    REASONING_FORMATS,
    REASONING_PARSERS,
    THINK,
    ReasoningFormat,
    ToolFormat,
)
from twinpool.text.history import Message, Tool
from twinpool.text.lark import MarkerTokens, ToolConstraint, write_grammar
from twinpool.text.parsing.output import OutputConfig
from twinpool.text.parsing.reasoning import Thinking
from twinpool.text.parsing.tool_calls import call_prefill
from twinpool.text.parsing.values import argument_types
from twinpool.text.template import Template

if TYPE_CHECKING:
    from twinpool.serving.options import StructuredOutputs
    from twinpool.text.tokenizer import Tokenizer

log = logging.getLogger("twinpool")

_THINKING_SWITCHES = ("enable_thinking", "thinking")  # The names that templates give that variable.
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class ToolChoice:
    names: frozenset[str] | None = None  # The tools that the model may call, if not all.
    required: bool = False
    parallel: bool = True


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)  # The model is told of these.
    variables: dict[str, Any] = field(default_factory=dict)  # For the template.
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None


@dataclass(frozen=True)
class Prompt:
    text: str
    thinking: Thinking  # At the start of the message that the model writes or continues.
    prefill: str = ""  # The start of that message, with which `text` ends.


@dataclass(frozen=True)
class Turn:
    """What it takes to generate and parse the next message."""

    prompt: str
    grammar: str  # Empty if the model writes as it likes.
    output: OutputConfig


class Chat:
    def __init__(
        self,
        tokenizer: "Tokenizer | DummyTokenizer",
        grammars: Grammars,
        tool_call_parser: str = "auto",
        reasoning_parser: str = "auto",
        image_token: str = "",
    ) -> None:
        """The parsers are values of the flags with those names."""
        self._tokenizer, self._grammars = tokenizer, grammars
        self.template = tokenizer.chat_template
        self._renderer = Template(tokenizer, tool_call_parser, image_token)
        self.tool_format = self._renderer.tool_format
        self.reasoning_format = self._choose_reasoning_format(reasoning_parser)
        self.thinks = self.reasoning_format is not None
        efforts = self.reasoning_format.efforts if self.reasoning_format else ()
        self._efforts = [each for each in efforts if self._renderer.accepts({"reasoning_effort": each})]
        special = tokenizer.special_texts.values()
        channel_markers = _tokens_in(special, HARMONY_CALLS) if self.reasoning_format == HARMONY else set()
        self.reasoning_markers = _tokens_in(special, self.reasoning_format or THINK) | channel_markers
        self._tool_markers = _tokens_in(special, self.tool_format)

    def prompt(self, conversation: Conversation) -> Prompt:
        if not self.template:
            raise RequestError("This model has no chat template; use /v1/completions.", "messages")
        if conversation.continue_final_message:
            return self._continuation(conversation)
        text = self._render(conversation)
        thinking, reasoning = self._thinking_after(text), self.reasoning_format
        is_turned_off = conversation.enable_thinking is False and conversation.add_generation_prompt
        if is_turned_off and thinking != "no" and reasoning and reasoning.empty_thought:
            # The template has no switch, so the model is shown an empty thought.
            start = reasoning.start if thinking == "maybe" else ""
            return Prompt(text + start + reasoning.empty_thought, "no")
        return Prompt(text, thinking)

    def turn(
        self, conversation: Conversation, shape: "StructuredOutputs | None", tool_choice: ToolChoice
    ) -> Turn:
        """`shape` is the structured output that the answer must be, unless it is a tool call."""
        prompt = self.prompt(conversation)
        functions = [tool["function"] for tool in conversation.tools]
        if tool_choice.names is not None:
            functions = [function for function in functions if function["name"] in tool_choice.names]
        output = OutputConfig(
            # Under a shape, a leading space is one that the shape demands, so it must stay.
            starts_message=not prompt.prefill and not shape,
            prefill=prompt.prefill,
            reasoning_format=self.reasoning_format,
            thinking=prompt.thinking,
            tool_format=self.tool_format if functions else None,
            tools={each["name"]: argument_types(each.get("parameters") or {}) for each in functions},
        )
        markers = self._tool_markers if functions else frozenset()
        thinking, answer = prompt.thinking, prompt.prefill
        if splitter := replace(output, prefill="").new_splitter():
            markers |= self.reasoning_markers
            _, answer = splitter.add(prompt.prefill, last=bool(prompt.prefill.strip()))
            thinking = splitter.thinking
        begun_calls = call_prefill(self.tool_format, answer) if functions else ""
        output = replace(output, markers=markers, call_prefill=begun_calls)

        constraint = self._tool_constraint(conversation, functions, tool_choice, bool(shape))
        if not (shape or constraint):
            return Turn(prompt.text, "", output)
        # A grammar begins at the first new token, so a prefill may hold only what the grammar leaves free.
        allows_text_first = not (shape or tool_choice.required) and bool(self.tool_format.openers)
        has_begun_channel = self.reasoning_format == HARMONY and conversation.continue_final_message
        if has_begun_channel or (answer and (begun_calls or not allows_text_first)):
            message = (
                "continue_final_message cannot be honoured once the answer has begun, "
                "since a grammar decides that answer from its first token."
            )
            raise RequestError(message, "continue_final_message")
        grammar = write_grammar(shape, constraint, self.reasoning_format, thinking, self._marker_tokens)
        return Turn(prompt.text, grammar, output)

    def _choose_reasoning_format(self, parser: str) -> ReasoningFormat | None:
        if (
            self.tool_format == HARMONY_CALLS
        ):  # Calls are found by their channels, so those are always parsed.
            return HARMONY
        if parser != "auto":
            return None if parser == "none" else REASONING_FORMATS[REASONING_PARSERS[parser]]
        # A template that drops past thoughts renders no markers, but its source has one to cut them at.
        for text in (self._renderer.rendered_thought, self.template):
            for each in REASONING_FORMATS.values():
                if (each.answer_start or each.end) in text:
                    return each
        if self._renderer.rendered_thought:
            log.warning(
                "the chat template's reasoning format is not known, so thoughts will be part of `content`; "
                "--reasoning-parser can name one of: %s",
                ", ".join(REASONING_FORMATS),
            )
        return None

    def _tool_constraint(
        self, conversation: Conversation, functions: list[Tool], choice: ToolChoice, has_shape: bool
    ) -> ToolConstraint | None:
        """None where the model is left to write calls as it likes."""
        needs_grammar = (
            choice.required
            or not choice.parallel
            or len(functions) < len(conversation.tools)
            or any(function.get("strict") for function in functions)
            or has_shape
            or self._renderer.has_unknown_tool_format  # Left free, the model would write that format.
        )
        if not (functions and needs_grammar):
            return None
        schemas = {}
        for function in functions:
            is_enforced = choice.required or function.get("strict")
            parameters = (function.get("parameters") or _NO_ARGUMENTS) if is_enforced else {}
            schemas[function["name"]] = {"type": "object"} | parameters
        return ToolConstraint(self.tool_format, schemas, choice.required, choice.parallel)

    @cached_property
    def _marker_tokens(self) -> MarkerTokens:
        """Found on first use, since llguidance takes seconds to load a vocabulary."""
        added, eos_token_ids = self._tokenizer.added_texts, self._tokenizer.eos_token_ids
        used = _tokens_in(added.values(), self.tool_format, self.reasoning_format or THINK)
        return MarkerTokens(
            ids={text: id for id, text in added.items() if text in used and self._grammars.is_marker(id)},
            end_of_sequence=frozenset(added[id] for id in eos_token_ids if id in added),
        )

    def _continuation(self, conversation: Conversation) -> Prompt:
        *history, final = conversation.messages
        if "tool_calls" in final:
            message = "A message with tool_calls cannot be continued; put the start of a call in its content."
            raise RequestError(message, "continue_final_message")
        prefill: str = final["content"]
        if marks.references(prefill):
            raise RequestError("A message with an image cannot be continued.", "continue_final_message")
        start = self.reasoning_format.start.strip() if self.reasoning_format else ""
        if start and history and final["role"] == "assistant" and prefill.lstrip().startswith(start):
            # Templates drop a thought from a message, or put an empty one before it.
            earlier = replace(
                conversation, messages=history, add_generation_prompt=True, continue_final_message=False
            )
            text = self._render(earlier)
            if self._thinking_after(text) == "yes":
                text = text.rstrip().removesuffix(start)
            return Prompt(text + prefill, "maybe", prefill)
        text = self._render(conversation)
        trimmed = prefill.strip()  # The template may have trimmed it.
        found = text.rfind(trimmed) if trimmed else -1
        before, written = (text[:found], text[found:]) if found >= 0 else (text, "")
        if self.reasoning_format == HARMONY:
            return Prompt(text, "no", HARMONY.answer_start + written)
        return Prompt(text, self._thinking_after(before), written)

    def _render(self, conversation: Conversation) -> str:
        def render(hints: dict[str, Any]) -> str:
            return self._renderer.render(
                conversation.messages,
                conversation.tools,
                hints | conversation.variables,
                conversation.add_generation_prompt,
                conversation.continue_final_message,
            )

        wanted = conversation.enable_thinking
        switches = {} if wanted is None else dict.fromkeys(_THINKING_SWITCHES, wanted)
        if effort := self._effort(conversation):
            with suppress(RequestError):  # The effort is a hint, and a template knows only some levels.
                return render(switches | {"reasoning_effort": effort})
        return render(switches)

    def _effort(self, conversation: Conversation) -> str | None:
        """The level for the template. Where the model's levels are known, it is the next one up."""
        if not self.reasoning_format:
            return None
        effort, levels = conversation.reasoning_effort, self._efforts
        if not levels:
            return effort
        if conversation.enable_thinking is False:
            effort = "none"
        elif conversation.enable_thinking and effort not in _EFFORTS:
            effort = "medium"
        if effort is None or effort not in _EFFORTS:
            return None
        return next((level for level in _EFFORTS[_EFFORTS.index(effort) :] if level in levels), levels[-1])

    def _thinking_after(self, text: str) -> Thinking:
        """Some templates open the thought themselves, and some close it to turn thinking off."""
        reasoning, tail = self.reasoning_format, text[-64:].rstrip()
        if reasoning == HARMONY:  # What ends its thought also ends every prompt.
            return "maybe"
        if not reasoning or tail.endswith(reasoning.end):
            return "no"
        return "yes" if tail.endswith(reasoning.start.strip()) else "maybe"


def _tokens_in(token_texts: Iterable[str], *formats: ToolFormat | ReasoningFormat) -> frozenset[str]:
    """Those of the tokens that are part of one of the formats' markers."""
    markers = "\0".join(_strings(tuple(astuple(each) for each in formats)))
    return frozenset(text for text in token_texts if text in markers)


def _strings(nested: tuple[Any, ...]) -> Iterator[str]:
    for item in nested:
        if isinstance(item, tuple):
            yield from _strings(item)
        else:
            yield item
