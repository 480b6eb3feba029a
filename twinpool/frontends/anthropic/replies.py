"""The message object, its events and the API's errors."""

from typing import TYPE_CHECKING

from pydantic_core import to_json

from twinpool.errors import RequestError
from twinpool.frontends.anthropic.signatures import signature_of
from twinpool.frontends.anthropic.translation import TOO_LONG, MessageReplyOptions
from twinpool.frontends.blocks import Block, BlockWriter, new_id
from twinpool.frontends.openai.replies import Object
from twinpool.serving.admission import RequestContext

if TYPE_CHECKING:
    from twinpool.serving.model import Model

_TOKENS_PER_PING = 16  # While a block is held back, so that no client takes the stream for dead.
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def error_object(error: RequestError) -> Object:
    error_type = _ERROR_TYPES.get(
        error.status, "api_error" if error.status >= 500 else "invalid_request_error"
    )
    message = str(error)
    if error.code == "context_length_exceeded" and not message.startswith(TOO_LONG):
        message = f"{TOO_LONG}. {message}"
    return {"type": "error", "error": {"type": error_type, "message": message}}


class MessageReply(BlockWriter):
    """Each block is a content block.

    A tool call is sent only once it has ended. Its input is an object, with no way to mark it as unfinished,
    and clients parse the pieces of one leniently, so a call that was cut would look whole.
    """

    def __init__(self, model: "Model", context: RequestContext, options: MessageReplyOptions) -> None:
        super().__init__(options.chat)
        self._context = context
        self._options = options
        context.reply_id = new_id("msg")
        self._head = {
            "id": context.reply_id,
            "type": "message",
            "role": "assistant",
            "model": context.adapter or model.names[0],
        }
        self._content: list[Object] = []  # The blocks that have ended.

    def error_events(self, error: RequestError) -> list[Object]:
        return [error_object(error)]

    def _on_start(self) -> None:
        start: Object = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage()}
        self._emit("message_start", message=self._head | start)

    def _on_block_start(self, block: Block) -> None:
        if block.kind == "text":
            self._emit_start({"type": "text", "text": ""})
        elif block.kind == "reasoning":
            self._emit_start({"type": "thinking", "thinking": "", "signature": ""})

    def _on_block_text(self, block: Block, text: str) -> None:
        if block.kind == "text":
            self._emit_delta({"type": "text_delta", "text": text})
        elif not self._is_held_back(block):
            self._emit_delta({"type": "thinking_delta", "thinking": text})

    def _on_token(self) -> None:
        if self._output_tokens % _TOKENS_PER_PING == 0 and self._block and self._is_held_back(self._block):
            self._emit("ping")

    def _on_block_end(self, block: Block) -> None:
        content: Object
        if block.kind == "text":
            content = {"type": "text", "text": block.text}
        elif block.kind == "reasoning":
            shown, hidden = ("", block.text) if self._options.omits_thinking else (block.text, "")
            content = {"type": "thinking", "thinking": shown, "signature": signature_of(hidden)}
            self._emit_delta({"type": "signature_delta", "signature": content["signature"]})
        elif block.is_open and self._was_cut:
            return
        else:
            arguments = block.arguments()
            if arguments is None:  # The tool's check of its input then fails, and the model can try again.
                arguments = {"INVALID_JSON": block.text}
            content = {"type": "tool_use", "id": new_id("toolu"), "name": block.tool_name, "input": arguments}
            self._emit_start(content | {"input": {}})
            self._emit_delta({"type": "input_json_delta", "partial_json": to_json(arguments).decode()})
        self._emit("content_block_stop", index=len(self._content))
        self._content.append(content)

    def _on_finish(self) -> None:
        self._emit("message_delta", delta=self._ending(), usage=self._usage())
        self._emit("message_stop")

    def _result(self) -> Object:
        return self._head | {"content": self._content, **self._ending(), "usage": self._usage()}

    def _is_held_back(self, block: Block) -> bool:
        return block.kind == "tool_call" or (block.kind == "reasoning" and self._options.omits_thinking)

    def _emit_start(self, content_block: Object) -> None:
        self._emit("content_block_start", index=len(self._content), content_block=content_block)

    def _emit_delta(self, delta: Object) -> None:
        self._emit("content_block_delta", index=len(self._content), delta=delta)

    def _ending(self) -> Object:
        assert self._last
        if self._last.stop_string:
            return {"stop_reason": "stop_sequence", "stop_sequence": self._last.stop_string}
        if self._last.finish_reason == "length":
            is_at_limit = self._output_tokens >= self._options.max_tokens
            reason = "max_tokens" if is_at_limit else "model_context_window_exceeded"
        else:
            reason = "tool_use" if any(each["type"] == "tool_use" for each in self._content) else "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> Object:
        """Unlike OpenAI's, `input_tokens` leaves out those that were cached."""
        context = self._context
        return {
            "input_tokens": context.prompt_tokens - context.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": context.cached_tokens,
            "output_tokens": self._output_tokens,
            "output_tokens_details": {"thinking_tokens": self._reasoning_tokens},
        }
