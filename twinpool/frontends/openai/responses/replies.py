"""The response object and its events."""

import time
from itertools import count
from typing import TYPE_CHECKING, Any

from twinpool.errors import RequestError
from twinpool.frontends.blocks import Block, BlockWriter, new_id
from twinpool.frontends.openai.replies import Object, error_object
from twinpool.frontends.openai.responses.translation import ResponseReplyOptions
from twinpool.serving.admission import RequestContext

if TYPE_CHECKING:
    from twinpool.serving.model import Model


class ResponseReply(BlockWriter):
    """Each block is an output item. Reasoning and text have one content part."""

    def __init__(self, model: "Model", context: RequestContext, options: ResponseReplyOptions) -> None:
        super().__init__(options.chat)
        self._context = context
        self._namespaced = options.namespaced
        context.reply_id = new_id("resp")
        self._head = {
            "id": context.reply_id,
            "object": "response",
            "created_at": int(time.time()),
            "model": context.adapter or model.names[0],
            **options.echo,
            "previous_response_id": None,
            "store": False,
            "background": False,
            "truncation": "disabled",
        }
        self._items: list[Object] = []  # Those that are done.
        self._item: Object = {}  # The one being written, as it was announced.
        self._has_cut_call = False
        self._sequence_numbers = count()

    def error_events(self, error: RequestError) -> list[Object]:
        """The openai package raises at the first of these two events, and Codex reads the second."""
        if not self._output_tokens:
            self._on_start()
        details = error_object(error)["error"]
        self._emit("error", code=error.code, message=str(error), param=error.param, error=details)
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        failed = self._response("failed") | {"error": {"code": code, "message": str(error)}}
        self._emit("response.failed", response=failed)
        return self._take_events()

    def _emit(self, event_type: str, **fields: Any) -> None:
        super()._emit(event_type, sequence_number=next(self._sequence_numbers), **fields)

    def _emit_for_item(self, event_type: str, **fields: Any) -> None:
        self._emit(event_type, item_id=self._item["id"], output_index=len(self._items), **fields)

    def _on_start(self) -> None:
        response = self._response("in_progress")
        self._emit("response.created", response=response)
        self._emit("response.in_progress", response=response)

    def _on_block_start(self, block: Block) -> None:
        self._item = self._new_item(block) | {"status": "in_progress"}
        self._emit("response.output_item.added", output_index=len(self._items), item=self._item)
        if block.kind != "tool_call":
            self._emit_for_item("response.content_part.added", content_index=0, part=_part(block))

    def _on_block_text(self, block: Block, text: str) -> None:
        if block.kind == "tool_call":
            self._emit_for_item("response.function_call_arguments.delta", delta=text)
        elif block.kind == "reasoning":
            self._emit_for_item("response.reasoning_text.delta", content_index=0, delta=text)
        else:
            self._emit_for_item("response.output_text.delta", content_index=0, delta=text, logprobs=[])

    def _on_block_end(self, block: Block) -> None:
        item = self._item | {"status": "incomplete" if block.is_open else "completed"}
        if block.kind == "tool_call":
            item["arguments"] = block.text
            if block.is_open:
                self._has_cut_call = self._was_cut
            else:
                self._emit_for_item("response.function_call_arguments.done", arguments=block.text)
        else:
            part = _part(block)
            item["content"] = [part]
            if block.kind == "reasoning":
                self._emit_for_item("response.reasoning_text.done", content_index=0, text=part["text"])
            else:
                self._emit_for_item(
                    "response.output_text.done", content_index=0, text=part["text"], logprobs=[]
                )
            self._emit_for_item("response.content_part.done", content_index=0, part=part)
        self._emit("response.output_item.done", output_index=len(self._items), item=item)
        self._items.append(item)

    def _on_finish(self) -> None:
        response = self._result()
        self._emit(f"response.{response['status']}", response=response)

    def _result(self) -> Object:
        assert self._last
        if self._last.finish_reason == "length":
            ending = self._response("incomplete") | {"incomplete_details": {"reason": "max_output_tokens"}}
        elif self._has_cut_call:
            ending = self._response("incomplete")
        else:
            ending = self._response("completed") | {"completed_at": int(time.time())}
        return ending | {"usage": self._usage()}

    def _response(self, status: str) -> Object:
        unset = dict.fromkeys(("error", "incomplete_details", "completed_at", "usage"))
        return self._head | unset | {"status": status, "output": list(self._items)}

    def _usage(self) -> Object:
        context = self._context
        return {
            "input_tokens": context.prompt_tokens,
            "input_tokens_details": {"cached_tokens": context.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self._output_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": context.prompt_tokens + self._output_tokens,
        }

    def _new_item(self, block: Block) -> Object:
        if block.kind == "reasoning":
            return {"id": new_id("rs"), "type": "reasoning", "summary": [], "content": []}
        if block.kind == "text":
            return {"id": new_id("msg"), "type": "message", "role": "assistant", "content": []}
        item = {"id": new_id("fc"), "type": "function_call", "call_id": new_id("call"), "arguments": ""}
        if block.tool_name in self._namespaced:
            namespace, name = self._namespaced[block.tool_name]
            return item | {"name": name, "namespace": namespace}
        return item | {"name": block.tool_name}


def _part(block: Block) -> Object:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
