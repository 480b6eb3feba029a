"""How a model converses: its template, how it calls tools, and whether it thinks aloud."""

import json
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from engine.grammars import Grammars
from twinpool.errors import RequestError
from twinpool.text.dummy import DummyTokenizer
from twinpool.text.reasoning import THINK_END, THINK_START
from twinpool.text.tool_calls import CALL_END, CALL_START, ToolFormat

if TYPE_CHECKING:
    from twinpool.text.tokenizer import Tokenizer

Message = dict[str, Any]

_MESSAGE_CHARS = 200  # Rendering one more message costs about as much as tokenizing this many.
_TOOLS_NOTE = f"""You can call these functions:
{{tools}}

To call one, write its name and arguments like this, and wait for the result:
{CALL_START}
{{{{"name": "...", "arguments": {{{{...}}}}}}}}
{CALL_END}"""


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)  # For the template.
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @property
    def size_chars(self) -> int:
        text = sum(len(message["content"]) for message in self.messages)
        return text + _MESSAGE_CHARS * (len(self.messages) + 10 * len(self.tools))


class Chat:
    def __init__(
        self,
        tokenizer: "Tokenizer | DummyTokenizer",
        grammars: Grammars,
        tool_call_parser: Literal["auto", "hermes", "llama3_json"] = "auto",
        reasoning_parser: Literal["auto", "think", "none"] = "auto",
    ) -> None:
        self._tokenizer, self._grammars = tokenizer, grammars
        self.template = template = tokenizer.chat_template
        own: ToolFormat | None = None
        if "tools" in template:
            own = "hermes" if CALL_START in template else "llama3_json" if "ipython" in template else None
        self.tool_format: ToolFormat = (own or "hermes") if tool_call_parser == "auto" else tool_call_parser
        self._template_has_tools = "tools" in template and (own is not None or tool_call_parser != "auto")
        self.thinks = THINK_END in template if reasoning_parser == "auto" else reasoning_parser == "think"

    def render(self, conversation: Conversation) -> str:
        if not self.template:
            raise RequestError("This model has no chat template; use /v1/completions.", "messages")
        messages, tools = conversation.messages, conversation.tools
        if not self._template_has_tools and (tools or any(each.get("tool_calls") for each in messages)):
            messages, tools = _spell_out_tools(messages, tools), []
        return self._tokenizer.render_chat(
            messages,
            conversation.variables,
            tools=tools or None,
            add_generation_prompt=conversation.add_generation_prompt,
            continue_final_message=conversation.continue_final_message,
        )

    def thinking_after(self, prompt: str) -> Literal["no", "maybe", "yes"]:
        """Some templates open the thought themselves, and some close it to turn thinking off."""
        end = prompt[-64:].rstrip()
        if not self.thinks or end.endswith(THINK_END):
            return "no"
        return "yes" if end.endswith(THINK_START) else "maybe"

    def marker_id(self, tag: str) -> int | None:
        """The tag's token, if a grammar has to name it so."""
        token_ids = self._tokenizer.encode(tag, add_special_tokens=False)
        return token_ids[0] if len(token_ids) == 1 and self._grammars.is_marker(token_ids[0]) else None


def _spell_out_tools(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    """For a template that knows nothing of tools, or only a format that is not parsed here."""
    spelt: list[Message] = []
    for message in messages:
        role, parts = message["role"], [message["content"]]
        for call in message.get("tool_calls") or ():
            fields = {name: call["function"][name] for name in ("name", "arguments")}
            parts.append(f"{CALL_START}\n{json.dumps(fields, ensure_ascii=False)}\n{CALL_END}")
        if role == "tool":
            role, parts = "user", [f"<tool_response>\n{message['content']}\n</tool_response>"]
        if spelt and spelt[-1]["role"] == role:  # Many templates insist that roles alternate.
            parts.insert(0, spelt.pop()["content"])
        spelt.append({"role": role, "content": "\n".join(filter(None, parts))})
    if tools:
        note = _TOOLS_NOTE.format(
            tools="\n".join(json.dumps(each["function"], ensure_ascii=False) for each in tools)
        )
        before = f"{spelt.pop(0)['content']}\n\n" if spelt[0]["role"] == "system" else ""
        spelt.insert(0, {"role": "system", "content": before + note})
    return spelt
