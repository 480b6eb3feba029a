"""Learns what a chat template accepts by rendering made-up conversations, and fits real ones to it."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice, product
from os.path import commonprefix
from typing import TYPE_CHECKING, Any, NamedTuple

from twinpool.errors import RequestError
from twinpool.images import marks
from twinpool.text.dummy import DummyTokenizer
from twinpool.text.formats import HARMONY_CALLS, HERMES, TOOL_CALL_PARSERS, TOOL_FORMATS, ToolFormat
from twinpool.text.history import (
    THOUGHT_KEYS,
    Message,
    Tool,
    add_tools_note,
    fit_calls,
    is_tool_use,
    order_results,
    rewritings,
    spell_out_calls,
)
from twinpool.text.parsing.tool_calls import ToolCallParser
from twinpool.text.spelling import spell_calls, to_json

if TYPE_CHECKING:
    from twinpool.text.tokenizer import Tokenizer

log = logging.getLogger("twinpool")

_PROBE_TOOL_NAME = "probe_tool"
_PROBE_FUNCTION = {
    "name": _PROBE_TOOL_NAME,
    "description": "A made-up tool.",
    "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "Any text."}}},
}
_PROBE_TOOLS = [{"type": "function", "function": _PROBE_FUNCTION}]
_PROBE_TEXT = re.compile(r"probe_(\d+)_(\d+)_end")  # The index of its message, and of its call from 1.
_PROBE_THOUGHT = "probe_thought"
_OPTIONAL_TOOL_FIELDS = {"description": "", "parameters": {"type": "object", "properties": {}}}
_FITS_CACHED = 64


class _Outline(NamedTuple):
    """What decides whether a template accepts a message."""

    role: str
    has_text: bool
    calls: int


_QUESTION = _Outline("user", has_text=True, calls=0)


@dataclass(frozen=True)
class _Dialect:
    """How a template wants the fields of a message."""

    content_as_parts: bool = False  # As those of some vision models do.
    arguments_as_text: bool = False
    null_content_with_calls: bool = False
    thought_key: str = ""  # Empty if it renders no thought.
    text_before_calls_is_thought: bool = False  # gpt-oss's shows either as the thought, and refuses both.

    def adapt(self, message: Message) -> Message:
        message = dict(message)
        calls = message.get("tool_calls")
        if self.thought_key:
            given = [message.pop(key, None) for key in THOUGHT_KEYS]
            thought = next((each for each in given if each and isinstance(each, str)), "")
            if thought and calls and message["content"] and self.text_before_calls_is_thought:
                thought, message["content"] = f"{thought}\n\n{message['content']}", ""
            if thought:
                message[self.thought_key] = thought
        if calls and self.arguments_as_text:
            message["tool_calls"] = list(map(_with_arguments_as_text, calls))
        if calls and self.null_content_with_calls and not message["content"]:
            message["content"] = None
        elif marks.references(message["content"]):
            texts = marks.texts_between(message["content"])
            parts = [part for text in texts for part in ({"type": "image"}, {"type": "text", "text": text})]
            message["content"] = [part for part in parts[1:] if part.get("text") != ""]
        elif self.content_as_parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        return message


class Template:
    def __init__(
        self, tokenizer: "Tokenizer | DummyTokenizer", tool_call_parser: str, image_token: str = ""
    ) -> None:
        """`image_token` is what it writes where the model's processor is to put an image."""
        self._tokenizer, self._dialect, self._image_token = tokenizer, _Dialect(), image_token
        self._first_fits: dict[tuple[tuple[_Outline, ...], bool, bool], int] = {}  # A cache.
        self._learn_content()
        self.rendered_thought = self._learn_thought()  # A message with one, or "" if it is dropped.
        self._lists_tools = _PROBE_TOOL_NAME in self._try(_probe_messages(_QUESTION), _PROBE_TOOLS)
        own_format = self._learn_calls()
        named = [TOOL_FORMATS[name] for name in TOOL_CALL_PARSERS.get(tool_call_parser, ())]
        self.tool_format = named[0] if named and own_format not in named else own_format or HERMES
        self._renders_calls = self.tool_format == own_format or (self._lists_tools and bool(named))
        # The model was trained to write calls in a format that no parser here reads.
        self.has_unknown_tool_format = self._lists_tools and not self._renders_calls
        if self.has_unknown_tool_format:
            log.warning(
                "the chat template's tool-call format is not known, so a grammar will hold calls to the "
                "hermes format, which the model may follow less well; --tool-call-parser can name one of: %s",
                ", ".join(TOOL_FORMATS),
            )
        elif own_format and own_format != self.tool_format:
            log.warning(
                "--tool-call-parser is %s, but the chat template writes calls in the %s format",
                tool_call_parser,
                own_format.name,
            )

    def render(
        self,
        messages: list[Message],
        tools: list[Tool],
        variables: dict[str, Any],
        add_generation_prompt: bool,
        continue_final_message: bool = False,
    ) -> str:
        """Renders the least changed form of the conversation from which the template drops nothing."""

        def render(messages: list[Message], tools: list[Tool]) -> str:
            options = (variables, add_generation_prompt, continue_final_message)
            return self._with_images(messages, lambda each: self._render(each, tools, *options))

        outlines = tuple(
            _Outline(each["role"], bool(each["content"]), len(each.get("tool_calls", ())))
            for each in messages
        )
        key = (outlines, bool(tools), add_generation_prompt)
        if (position := self._first_fits.get(key)) is None:
            if len(self._first_fits) >= _FITS_CACHED:
                self._first_fits.clear()
            position = self._first_fits[key] = self._first_fit(*key)
        messages, tools = next(islice(self._forms(order_results(messages), tools), position, None))
        try:
            return render(messages, tools)
        except RequestError:
            # A template that rewrites the tools' schemas can fail on a valid one.
            if tools:
                with suppress(RequestError):
                    return render(messages, list(map(_with_optional_fields, tools)))
                with suppress(RequestError):
                    return render(add_tools_note(messages, tools, self.tool_format), [])
            raise

    def accepts(self, variables: dict[str, Any]) -> bool:
        try:
            self._render(_probe_messages(_QUESTION), [], variables, True, False)
        except RequestError:
            return False
        return True

    def _with_images(self, messages: list[Message], render: Callable[[list[Message]], str]) -> str:
        """The rendered text, with the messages' marks in place of the template's image tokens."""
        token = self._image_token
        references = [each for message in messages if token for each in marks.references(message["content"])]
        if not references:
            return render(messages)
        if any(token in message["content"] for message in messages):
            raise RequestError(f"Beside images, no text may hold the model's token {token}.", "messages")
        pieces = []
        with suppress(RequestError):
            pieces = render(messages).split(token)
        if len(pieces) != len(references) + 1:  # Many templates take image parts only from the user.
            spelled = self._spelled_image()
            as_text = [
                each | {"content": marks.replace_marks(each["content"], lambda _: spelled)}
                for each in messages
            ]
            pieces = render(as_text).split(token)
        if len(pieces) != len(references) + 1:
            raise RequestError("The model's chat template would drop or repeat an image.", "messages")
        return pieces[0] + "".join(
            marks.mark(each) + text for each, text in zip(references, pieces[1:], strict=True)
        )

    def _spelled_image(self) -> str:
        """What it writes for an image in the middle of a question."""
        text = self._try([{"role": "user", "content": f"probe_before{marks.mark('')}probe_after"}], [])
        between = text.partition("probe_before")[2].partition("probe_after")[0]
        return between if between.count(self._image_token) == 1 else self._image_token

    def _learn_content(self) -> None:
        for dialect in (self._dialect, replace(self._dialect, content_as_parts=True)):
            if _PROBE_TEXT.search(self._try(_probe_messages(_QUESTION), [], dialect=dialect)):
                self._dialect = dialect
                return

    def _learn_thought(self) -> str:
        """Finds the key under which the template takes a thought, and returns what it renders for one."""
        question, answer = _probe_messages(_QUESTION, _Outline("assistant", has_text=True, calls=0))
        for key in THOUGHT_KEYS:
            text = self._try([question, answer | {key: _PROBE_THOUGHT}], [], add_generation_prompt=False)
            if _PROBE_THOUGHT in text:
                self._dialect = replace(self._dialect, thought_key=key)
                return text.rpartition(question["content"])[2]
        return ""

    def _learn_calls(self) -> ToolFormat | None:
        """What a template renders for a call is what its model writes, so that text must parse back."""
        messages = _probe_messages(_QUESTION, _Outline("assistant", has_text=False, calls=1))
        function = messages[1]["tool_calls"][0]["function"]
        prompt = self._try(messages[:1], _PROBE_TOOLS)
        one_for_each_form_of_id = {each.call_id: each for each in TOOL_FORMATS.values()}.values()
        for id_format, is_null, is_text in product(one_for_each_form_of_id, (False, True), (False, True)):
            dialect = replace(self._dialect, arguments_as_text=is_text, null_content_with_calls=is_null)
            text = self._try(fit_calls(messages, id_format), _PROBE_TOOLS, False, dialect)
            turns = (text.removeprefix(prompt), text.rpartition(messages[0]["content"])[2])
            if own_format := _format_of(turns, function["name"], function["arguments"]):
                self._dialect = replace(dialect, text_before_calls_is_thought=own_format == HARMONY_CALLS)
                return own_format
        return None

    def _forms(
        self, messages: list[Message], tools: list[Tool]
    ) -> Iterator[tuple[list[Message], list[Tool]]]:
        """Ways to give the conversation and the tools to the template, best first."""
        if not tools and not any(map(is_tool_use, messages)):
            yield from ((form, []) for form in rewritings(messages))
            return
        messages = fit_calls(messages, self.tool_format)
        if self._renders_calls and self._lists_tools:
            yield from ((form, tools) for form in rewritings(messages))
        elif self._renders_calls:
            yield from ((form, []) for form in rewritings(add_tools_note(messages, tools, self.tool_format)))
        spelled = add_tools_note(spell_out_calls(messages, self.tool_format), tools, self.tool_format)
        yield from ((form, []) for form in rewritings(spelled))

    def _first_fit(self, outlines: tuple[_Outline, ...], has_tools: bool, add_generation_prompt: bool) -> int:
        """The position in `_forms` of the first that loses nothing.

        Made-up text shows what is dropped, where real text could be repeated, trimmed or escaped.
        """
        messages, lost = _probe_messages(*outlines), set[tuple[str, str]]()
        expected = set(_PROBE_TEXT.findall(str(messages)))
        previous = None
        for position, form in enumerate(self._forms(messages, _PROBE_TOOLS if has_tools else [])):
            if form != previous and (text := self._try(*form, add_generation_prompt)):
                found = _PROBE_TEXT.findall(text)
                lost = expected - set(found)
                if not lost and _has_text_before_calls(found) and (not has_tools or _PROBE_TOOL_NAME in text):
                    return position
            previous = form
        if lost:
            index = min(int(message) for message, _ in lost)
            raise RequestError(f"The model's chat template would drop message {index}.", f"messages.{index}")
        return 0  # The template refused every form. It may accept the real text, or else will say why.

    def _try(
        self,
        messages: list[Message],
        tools: list[Tool],
        add_generation_prompt: bool = True,
        dialect: _Dialect | None = None,
    ) -> str:
        """Like `_render`, but returns "" if the template refuses."""
        try:
            return self._render(messages, tools, {}, add_generation_prompt, False, dialect)
        except RequestError:
            return ""

    def _render(
        self,
        messages: list[Message],
        tools: list[Tool],
        variables: dict[str, Any],
        add_generation_prompt: bool,
        continue_final_message: bool,
        dialect: _Dialect | None = None,
    ) -> str:
        return self._tokenizer.render_chat(
            list(map((dialect or self._dialect).adapt, messages)),
            variables,
            tools=tools or None,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )


def _format_of(turns: tuple[str, ...], name: str, arguments: dict[str, str]) -> ToolFormat | None:
    """The format that parses the call out of one of the texts. Of several, the one spelled closest."""
    matching_chars = {}
    for tool_format, turn in product(TOOL_FORMATS.values(), turns):
        _, calls = ToolCallParser(tool_format, {name: {}}).add(turn, last=True)
        if any(call.name == name and _is_json_of(call.arguments, arguments) for call in calls):
            spelled = spell_calls(tool_format, [(name, arguments)])
            start = turn.rfind(spelled[:8], 0, turn.rfind(name))
            matching_chars[tool_format] = len(commonprefix([spelled, turn[start:]]))  # noqa: RUF071 - text
    return max(matching_chars, key=matching_chars.__getitem__, default=None)


def _is_json_of(parsed: str, arguments: dict[str, str]) -> bool:
    return "".join(parsed.split()) == "".join(to_json(arguments).split())


def _has_text_before_calls(found: list[tuple[str, str]]) -> bool:
    """Gemma 4's template puts a message's text after the results of its calls, and ends the turn there."""
    with_calls = set[str]()
    for message, call in found:
        if call != "0":
            with_calls.add(message)
        elif message in with_calls:
            return False
    return True


def _with_arguments_as_text(call: Message) -> Message:
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else to_json(arguments)
    return call | {"function": call["function"] | {"arguments": text}}


def _with_optional_fields(tool: Tool) -> Tool:
    return tool | {"function": _OPTIONAL_TOOL_FIELDS | tool["function"]}


def _probe_messages(*outlines: _Outline) -> list[Message]:
    """A conversation with these outlines, in which each text and each call's argument is unique."""
    messages: list[Message] = []
    unanswered: Iterator[Message] = iter(())
    for index, (role, has_text, call_count) in enumerate(outlines):
        message: Message = {"role": role, "content": f"probe_{index}_0_end" if has_text else ""}
        if call_count:
            message["tool_calls"] = [
                {
                    "id": f"{index:05}{number:04}",
                    "type": "function",
                    "function": {"name": "probe_call", "arguments": {"key": f"probe_{index}_{number}_end"}},
                }
                for number in range(1, call_count + 1)
            ]
            unanswered = iter(message["tool_calls"])
        if role == "tool" and (call := next(unanswered, None)):
            message["tool_call_id"] = call["id"]
        messages.append(message)
    return messages
