"""The reply objects of the completions and chat routes, whole and streamed."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from twinpool.http.bodies import Body
from twinpool.service import Delta

Json = dict[str, Any]


class Reply(ABC):
    """A whole reply is a chunk of all the deltas, so the two forms cannot disagree."""

    _id_prefix: str
    _whole_object: str
    _chunk_object: str

    def __init__(
        self, model: str, body: Body, prompt_tokens: int, token_bytes: Callable[[int], bytes]
    ) -> None:
        self._body, self._prompt_tokens, self._token_bytes = body, prompt_tokens, token_bytes
        self._head = {
            "id": f"{self._id_prefix}-{uuid.uuid4().hex}",
            "object": self._chunk_object if body.stream else self._whole_object,
            "created": int(time.time()),
            "model": model,
        }
        self._tokens = self._cached_tokens = 0

    def of(self, deltas: list[Delta]) -> Json:
        choice = {
            "index": 0,
            **self._content("".join(delta.text for delta in deltas)),
            "logprobs": None if deltas[0].sample.logprob is None else self._logprobs(deltas),
            "finish_reason": deltas[-1].finish_reason,
        }
        if self._body.return_token_ids:
            choice["token_ids"] = [delta.sample.token_id for delta in deltas]
        self._tokens += len(deltas)
        self._cached_tokens = deltas[0].cached_tokens
        reply: Json = {**self._head, "choices": [choice]}
        options = self._body.stream_options
        if not self._body.stream or (options and options.continuous_usage_stats):
            reply["usage"] = self._usage()
        elif options and options.include_usage:
            reply["usage"] = None
        return reply

    def closing_chunk(self) -> Json | None:
        options = self._body.stream_options
        return (
            {**self._head, "choices": [], "usage": self._usage()}
            if options and options.include_usage
            else None
        )

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._tokens,
            "total_tokens": self._prompt_tokens + self._tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }

    def _token_text(self, token_id: int) -> str:
        return self._token_bytes(token_id).decode(errors="replace")

    @abstractmethod
    def _content(self, text: str) -> Json: ...

    @abstractmethod
    def _logprobs(self, deltas: list[Delta]) -> Json: ...


class CompletionReply(Reply):
    _id_prefix, _whole_object, _chunk_object = "cmpl", "text_completion", "text_completion"
    _offset = 0

    def _content(self, text: str) -> Json:
        return {"text": text}

    def _logprobs(self, deltas: list[Delta]) -> Json:
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for sample in (delta.sample for delta in deltas):
            text, top = self._token_text(sample.token_id), dict[str, float | None]()
            # Likeliest first, so that of two tokens with one text the better stays.
            for token_id, logprob in zip(sample.top_token_ids, sample.top_logprobs, strict=True):
                top.setdefault(self._token_text(token_id), logprob)
            top.setdefault(text, sample.logprob)
            for column, value in zip(
                columns.values(), (text, sample.logprob, top, self._offset), strict=True
            ):
                column.append(value)
            self._offset += len(text)
        return columns


class ChatReply(Reply):
    _id_prefix, _whole_object, _chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, text: str) -> Json:
        # The role comes with the first token, since benchmarks take the first chunk for that token.
        role = {} if self._tokens else {"role": "assistant"}
        return {"delta" if self._body.stream else "message": {**role, "content": text}}

    def _logprobs(self, deltas: list[Delta]) -> Json:
        def entry(token_id: int, logprob: float | None) -> Json:
            return {
                "token": self._token_text(token_id),
                "logprob": logprob,
                "bytes": list(self._token_bytes(token_id)),
            }

        return {
            "content": [
                entry(sample.token_id, sample.logprob)
                | {"top_logprobs": list(map(entry, sample.top_token_ids, sample.top_logprobs))}
                for sample in (delta.sample for delta in deltas)
            ]
        }
