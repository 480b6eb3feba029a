"""Finds tool calls in an answer as it streams, the same way wherever tokens happen to be cut.

    hermes        text <tool_call>{"name": "f", "arguments": {...}}</tool_call> ...
    llama3_json   {"name": "f", "parameters": {...}}; ...      and nothing before it

A call begins once its name is known. Whatever only looked like one is given back as text.
"""

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from twinpool.text.reasoning import undecided_suffix

ToolFormat = Literal["hermes", "llama3_json"]

CALL_START, CALL_END = "<tool_call>", "</tool_call>"


@dataclass
class CallPiece:
    index: int
    name: str | None  # Only in a call's first piece.
    arguments: str


class _CallReader:
    """Follows one JSON object just far enough to tell its name from its arguments."""

    def __init__(self) -> None:
        self.name: str | None = None
        self.unsent = ""  # Of the arguments.
        self.has_arguments = self.ended = False
        self._depth, self._in_string, self._escaped = 0, False, False
        self._key: str | None = None  # Set while its value is read.
        self._string = ""

    def read(self, character: str) -> None:
        if not self._depth:
            self._depth, self.ended = int(character == "{"), character != "{" and not character.isspace()
            return
        depth, was_in_string = self._depth, self._in_string
        if self._in_string:
            self._in_string = self._escaped or character != '"'
            self._escaped = character == "\\" and not self._escaped
        else:
            self._in_string = character == '"'
            self._depth += (character in "{[") - (character in "}]")
        self.ended = not self._depth
        if max(depth, self._depth) > 1:
            self._value(character)
        elif was_in_string or self._in_string:
            self._string = self._string + character if was_in_string else character
            if not self._in_string and self._key:
                self._string_value()
        elif character in ":,":
            self._key = self._string[1:-1] if character == ":" else None

    def _string_value(self) -> None:
        try:
            text = json.loads(self._string, strict=False).encode(errors="replace").decode()
        except ValueError:
            text = self._string[1:-1]
        if self._key == "name":
            self.name = self.name or text
        self._value(text)  # Some models write the arguments as a string of JSON.

    def _value(self, text: str) -> None:
        if text and self._key in ("arguments", "parameters"):
            self.unsent, self.has_arguments = self.unsent + text, True


class ToolCallParser:
    def __init__(self, tool_format: ToolFormat, names: Collection[str]) -> None:
        self._is_tagged, self._names = tool_format == "hermes", names
        self.calls = 0
        self._reader: _CallReader | None = None
        self._named = self._only_text = self._after_call = False
        self._held = ""

    def add(self, text: str, last: bool) -> tuple[str, list[CallPiece]]:
        content, pieces = "", list[CallPiece]()
        for character in text:
            content += (
                self._in_call(self._reader, character, pieces) if self._reader else self._outside(character)
            )
        if last and not self._named and not (self._after_call and self._is_between_calls(self._held)):
            content += self._held
        return content, pieces

    def _outside(self, character: str) -> str:
        self._held = held = self._held + character
        if self._after_call:
            if self._is_between_calls(held):
                if held.endswith(CALL_END):
                    self._held = ""
                return ""
            self._after_call = False
        if self._only_text:
            safe = len(held)
        elif held.endswith(CALL_START) if self._is_tagged else character == "{":
            self._reader = _CallReader()
            if not self._is_tagged:
                self._reader.read(character)
            return ""
        elif self._is_tagged:
            safe = undecided_suffix(held, CALL_START)
        else:
            safe, self._only_text = (0, False) if character.isspace() else (len(held), True)
        self._held = held[safe:]
        return held[:safe]

    def _is_between_calls(self, held: str) -> bool:
        return CALL_END.startswith(held.lstrip()) if self._is_tagged else not held.strip(";, \t\r\n")

    def _in_call(self, reader: _CallReader, character: str, pieces: list[CallPiece]) -> str:
        reader.read(character)
        if not self._named:
            self._held += character
            # Without a tag, only a tool's name tells a call from an answer in JSON.
            if reader.name and (self._is_tagged or reader.name in self._names):
                pieces.append(CallPiece(self.calls, reader.name, ""))
                self.calls, self._named, self._held = self.calls + 1, True, ""
            elif reader.ended or reader.name:
                text, self._held, self._reader, self._only_text = self._held, "", None, not self._is_tagged
                return text
            else:
                return ""
        arguments, reader.unsent = "{}" if reader.ended and not reader.has_arguments else reader.unsent, ""
        if pieces and pieces[-1].index == self.calls - 1:
            pieces[-1].arguments += arguments
        elif arguments:
            pieces.append(CallPiece(self.calls - 1, None, arguments))
        if reader.ended:
            self._reader, self._named, self._after_call = None, False, True
        return ""
