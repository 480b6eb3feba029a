"""The reply objects of the completions and chat routes, whole and streamed."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from twinpool.errors import RequestError
from twinpool.frontends.openai.logprobs import LogprobWriter
from twinpool.serving.admission import RequestContext
from twinpool.serving.choices import Delta
from twinpool.text.parsing.output import OutputConfig
from twinpool.text.parsing.tool_calls import CallPiece, ToolCallParser

if TYPE_CHECKING:
    from twinpool.serving.model import Model

Object = dict[str, Any]


@dataclass(frozen=True)
class ReplyOptions:
    """What a request asks of its reply."""

    stream: bool
    usage_at_end: bool
    usage_throughout: bool
    token_ids: bool
    logprobs: int | None
    prompt_logprobs: int | None


@dataclass(frozen=True)
class Echo:
    text: str
    offsets: list[int]  # Of the prompt's tokens in the text. Empty unless logprobs were asked for.


@dataclass(frozen=True)
class CompletionReplyOptions(ReplyOptions):
    echoes: list[Echo]  # One for each prompt, or none.
    n: int
    prompt_only: bool


@dataclass(frozen=True)
class ChatReplyOptions(ReplyOptions):
    output: OutputConfig


class Reply(ABC):
    """Writes a reply. A whole choice is built as one chunk of all its deltas, so the two cannot disagree."""

    _id_prefix: str
    _whole_object: str
    _chunk_object: str

    def __init__(
        self, model: str, context: RequestContext, reply_options: ReplyOptions, logprobs: LogprobWriter
    ) -> None:
        self._context, self._logprobs, self._tokens = context, logprobs, 0
        self._with_ids, self._prompt_logprobs = reply_options.token_ids, reply_options.prompt_logprobs
        self.streamed = reply_options.stream
        context.reply_id = f"{self._id_prefix}-{uuid.uuid4().hex}"
        self._head = {
            "id": context.reply_id,
            "object": self._chunk_object if reply_options.stream else self._whole_object,
            "created": int(time.time()),
            "model": model,
        }
        self._usage_at_end, self._usage_throughout = (
            reply_options.usage_at_end,
            reply_options.usage_throughout,
        )

    def whole(self, deltas: list[Delta]) -> Object:
        by_choice = defaultdict(list)
        for delta in deltas:
            by_choice[delta.index].append(delta)
        choices = [self._choice(by_choice[index]) for index in sorted(by_choice)]
        return {**self._head, "choices": choices, "usage": self._usage()}

    def chunk(self, delta: Delta) -> Object:
        chunk: Object = {**self._head, "choices": [self._choice([delta])]}
        if self._usage_throughout:
            chunk["usage"] = self._usage()
        elif self._usage_at_end:
            chunk["usage"] = None
        return chunk

    def events(self, deltas: list[Delta]) -> list[Object]:
        return [self.chunk(delta) for delta in deltas]

    def error_events(self, error: RequestError) -> list[Object]:
        return [error_object(error)]

    def closing_events(self) -> list[Object]:
        return [{**self._head, "choices": [], "usage": self._usage()}] if self._usage_at_end else []

    def _choice(self, deltas: list[Delta]) -> Object:
        first = deltas[0]
        choice: Object = {"index": first.index, "logprobs": None, "finish_reason": deltas[-1].finish_reason}
        generated = self._fill(choice, deltas)
        self._tokens += len(generated)
        if self._with_ids:
            choice["token_ids"] = [delta.sample.token_id for delta in generated]
        if first.prompt and self._prompt_logprobs is not None:
            choice["prompt_logprobs"] = self._logprobs.by_token_id(first.prompt, self._prompt_logprobs)
        return choice

    def _usage(self) -> Object:
        return {
            "prompt_tokens": self._context.prompt_tokens,
            "completion_tokens": self._tokens,
            "total_tokens": self._context.prompt_tokens + self._tokens,
            "prompt_tokens_details": {"cached_tokens": self._context.cached_tokens},
        }

    @abstractmethod
    def _fill(self, choice: Object, deltas: list[Delta]) -> list[Delta]:
        """Adds the text and the logprobs. Returns the deltas that count as the answer."""


class CompletionReply(Reply):
    _id_prefix, _whole_object, _chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(
        self,
        model: str,
        context: RequestContext,
        reply_options: CompletionReplyOptions,
        logprobs: LogprobWriter,
    ) -> None:
        super().__init__(model, context, reply_options, logprobs)
        self._options, self._echoed = reply_options, set[int]()

    def _fill(self, choice: Object, deltas: list[Delta]) -> list[Delta]:
        first, reply_options = deltas[0], self._options
        if reply_options.prompt_only:  # A worker always samples one token.
            deltas, choice["finish_reason"] = [], "length"
        choice["text"] = "".join([delta.text for delta in deltas])
        echo = reply_options.echoes[first.index // reply_options.n] if reply_options.echoes else None
        is_first = first.index not in self._echoed
        if echo and is_first:
            self._echoed.add(first.index)
            choice["text"] = echo.text + choice["text"]
        if reply_options.logprobs is not None:
            samples = [delta.sample for delta in deltas]
            offsets = [delta.offset + (len(echo.text) if echo else 0) for delta in deltas]
            if echo and is_first:
                samples, offsets = [*first.prompt, *samples], echo.offsets + offsets
            choice["logprobs"] = self._logprobs.columns(samples, offsets, reply_options.logprobs)
        return deltas


class ChatReply(Reply):
    _id_prefix, _whole_object, _chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(
        self, model: str, context: RequestContext, reply_options: ChatReplyOptions, logprobs: LogprobWriter
    ) -> None:
        super().__init__(model, context, reply_options, logprobs)
        self._options = reply_options
        self._parsers: dict[int, ToolCallParser | None] = {}  # For each choice that has begun.

    def _fill(self, choice: Object, deltas: list[Delta]) -> list[Delta]:
        message: Object = {}
        reply_options = self._options
        # The role comes with the first token, since benchmarks take the first chunk for that token.
        if (index := deltas[0].index) not in self._parsers:
            message["role"] = "assistant"
            self._parsers[index] = reply_options.output.new_tool_parser()
        text = thought = ""
        for delta in deltas:
            text += delta.text
            thought += delta.reasoning
        if thought:  # Clients know it by either name.
            message["reasoning"] = message["reasoning_content"] = thought
        if parser := self._parsers[index]:
            text, pieces = parser.add(text, last=choice["finish_reason"] is not None)
            if pieces:
                message["tool_calls"] = [self._tool_call(piece) for piece in pieces]
            is_cut = parser.in_call and deltas[-1].stop_string
            if parser.calls and choice["finish_reason"] == "stop" and not is_cut:
                choice["finish_reason"] = "tool_calls"
        message["content"] = text or (None if "tool_calls" in message else "")
        choice["delta" if reply_options.stream else "message"] = message
        if reply_options.logprobs is not None:
            choice["logprobs"] = self._logprobs.entries([delta.sample for delta in deltas])
        return deltas

    def _tool_call(self, piece: CallPiece) -> Object:
        call: Object = {"index": piece.index} if self._options.stream else {}
        if piece.name is None:
            return call | {"function": {"arguments": piece.arguments}}
        function = {"name": piece.name, "arguments": piece.arguments}
        return call | {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}


def new_reply(
    model: "Model", context: RequestContext, reply_options: CompletionReplyOptions | ChatReplyOptions
) -> Reply:
    name, logprobs = context.adapter or model.names[0], LogprobWriter(model.tokenizer.token_bytes)
    if isinstance(reply_options, ChatReplyOptions):
        return ChatReply(name, context, reply_options, logprobs)
    return CompletionReply(name, context, reply_options, logprobs)


def error_object(error: RequestError) -> Object:
    kinds = {401: "authentication_error", 429: "rate_limit_error"}
    kind = "server_error" if error.status >= 500 else kinds.get(error.status, "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}
