"""A model's tokenizer, chat template and end-of-sequence tokens."""

import inspect
import json
import re
from pathlib import Path
from typing import Any

from tokenizers import decoders
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.utils.chat_template_utils import render_jinja_template

from engine.errors import SetupError, first_line
from engine.tokenizer_files import load_tokenizer
from twinpool.errors import RequestError

_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}
_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")


class Tokenizer:
    """Wraps transformers' tokenizer, and calls its Rust back end directly. It is thread-safe."""

    def __init__(
        self, folder: Path, model_folder: Path | None = None, chat_template: str | None = None
    ) -> None:
        """`model_folder` is for a model whose tokenizer is kept elsewhere."""
        self._wrapper = load_tokenizer(folder)
        if chat_template:
            self._wrapper.chat_template = chat_template
        self._backend = self._wrapper.backend_tokenizer
        try:
            self.eos_token_ids = self._read_eos_token_ids(model_folder or folder)
        except (ValueError, TypeError, AttributeError) as error:
            raise SetupError(f"cannot read the model's eos_token_id: {first_line(error)}") from error
        self._backend.no_truncation()
        self._backend.no_padding()
        self._byte_level = isinstance(self._backend.decoder, decoders.ByteLevel)
        added = self._backend.get_added_tokens_decoder()
        self.added_texts = {key: token.content for key, token in added.items()}
        self.special_texts = {key: token.content for key, token in added.items() if token.special}
        self.longest_token_chars = max(map(len, self._backend.get_vocab()))
        self.standalone_texts = self._read_standalone_texts()
        templates = self._wrapper.chat_template or ""  # Some models have one for each purpose.
        self.chat_template: str = "".join(templates.values()) if isinstance(templates, dict) else templates
        self._reserved_names = {
            *inspect.signature(self._wrapper.apply_chat_template).parameters,
            *self._wrapper.SPECIAL_TOKENS_ATTRIBUTES,
            *("messages", "conversations", "raise_exception", "strftime_now"),
        }

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, this releases the GIL.
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def encode_tail(self, text: str, max_tokens: int) -> list[int]:
        """Drops tokens from the start of the text, but none that the tokenizer adds, such as BOS."""
        # Twice the characters that can fit, so that the token which this cut may split is dropped too.
        encoding = self._backend.encode_batch_fast([text[-2 * max_tokens * self.longest_token_chars :]])[0]
        ids, is_added = encoding.ids, encoding.special_tokens_mask
        start = is_added.index(0) if 0 in is_added else len(ids)
        dropped = min(max(0, len(ids) - max_tokens), is_added.count(0))
        return [*ids[:start], *ids[start + dropped :]]

    def offsets(self, text: str, add_special_tokens: bool) -> list[int]:
        """Where in the text each token of `encode` starts. An added token, such as BOS, takes no room."""
        encoding = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)[0]
        offsets, covered = [], 0
        for (start, end), is_added in zip(encoding.offsets, encoding.special_tokens_mask, strict=True):
            # Some tokenizers report a token's start after its leading space.
            offsets.append(covered if is_added else min(start, covered))
            covered = max(covered, end)
        return offsets

    def decode(self, token_ids: list[int]) -> str:
        text: str = self._backend.decode(token_ids, skip_special_tokens=True)
        return text

    def spell(self, token_ids: list[int]) -> str:
        """Like `decode`, but keeps special tokens and releases the GIL."""
        text: str = self._backend.decode_batch([token_ids], skip_special_tokens=False)[0]
        return text

    def describe(self) -> dict[str, Any]:
        named = {name: getattr(self._wrapper, name) for name in ("bos_token", "eos_token", "pad_token")}
        return named | {"chat_template": self._wrapper.chat_template}

    def token_bytes(self, token_id: int) -> bytes:
        """What one token stands for, which may be part of a character."""
        if token_id in self.added_texts:
            return str(self.added_texts[token_id]).encode()
        piece: str = self._backend.id_to_token(token_id) or ""  # Embedding tables are often padded.
        if self._byte_level:
            return b"".join(bytes([_BYTE_OF[each]]) if each in _BYTE_OF else each.encode() for each in piece)
        if byte := _BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace("▁", " ").encode()

    def render_chat(self, messages: list[dict[str, Any]], variables: dict[str, Any], **options: Any) -> str:
        """Applies the chat template, which transformers runs in Jinja's sandbox."""
        for name in self._reserved_names.intersection(variables):  # One of them is the template itself.
            raise RequestError(f"chat_template_kwargs may not set {name}.", "chat_template_kwargs")
        try:
            # Not `apply_chat_template`, which drops null fields. DeepSeek's templates test for null content.
            texts, _ = render_jinja_template(
                conversations=[messages],
                chat_template=self._wrapper.get_chat_template(tools=options.get("tools")),
                **options,
                **(self._wrapper.special_tokens_map | variables),
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise RequestError(
                "The model's chat template refused the messages", "messages", detail=first_line(error)
            ) from error
        return str(texts[0])

    def _read_standalone_texts(self) -> dict[int, str]:
        """The text of each token that decodes alike in any context: a byte-level one of whole characters."""
        token_ids = range(self._backend.get_vocab_size() if self._byte_level else 0)
        texts = self._backend.decode_batch([[each] for each in token_ids], skip_special_tokens=True)
        return {each: text for each, text in enumerate(texts) if text and "\ufffd" not in text}

    def _read_eos_token_ids(self, folder: Path) -> tuple[int, ...]:
        """The EOS tokens of all three files, since chat models often name one in only one of them."""
        found = [self._wrapper.eos_token_id]
        for file in (folder / "generation_config.json", folder / "config.json"):
            named = json.loads(file.read_bytes()).get("eos_token_id") if file.exists() else None
            found += named if isinstance(named, list) else [named]
        return tuple(sorted({int(each) for each in found if each is not None}))
