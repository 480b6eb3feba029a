"""A model's tokenizer, chat template and end-of-sequence tokens."""

import json
import re
from pathlib import Path
from typing import Any

from tokenizers import decoders
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from engine.errors import SetupError, first_line
from twinpool.errors import RequestError

_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}
_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")


class Tokenizer:
    """Safe to use from several threads."""

    def __init__(self, folder: Path) -> None:
        if not any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
            raise SetupError(f"{folder} has no tokenizer.json")
        try:
            self._wrapper: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self._backend = self._wrapper.backend_tokenizer
            self.eos_token_ids = self._read_eos_token_ids(folder)
        except Exception as error:  # Neither library has one type for a file that it cannot read.
            raise SetupError(f"cannot read the model's tokenizer: {first_line(error)}") from error
        self._backend.no_truncation()
        self._backend.no_padding()
        self._byte_level = isinstance(self._backend.decoder, decoders.ByteLevel)
        self._added = {key: token.content for key, token in self._backend.get_added_tokens_decoder().items()}
        self.longest_token_chars = max(map(len, self._backend.get_vocab()))
        self.has_chat_template = bool(self._wrapper.chat_template)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, this releases the GIL.
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def decode(self, token_ids: list[int]) -> str:
        text: str = self._backend.decode(token_ids, skip_special_tokens=True)
        return text

    def token_bytes(self, token_id: int) -> bytes:
        """What one token stands for, which may be part of a character."""
        if token_id in self._added:
            return str(self._added[token_id]).encode()
        piece: str = self._backend.id_to_token(token_id) or ""  # Embedding tables are often padded.
        if self._byte_level:
            return b"".join(bytes([_BYTE_OF[each]]) if each in _BYTE_OF else each.encode() for each in piece)
        if byte := _BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace("▁", " ").encode()

    def render_chat(self, messages: list[dict[str, Any]]) -> str:
        """transformers runs the template in Jinja's sandbox."""
        if not self.has_chat_template:
            raise RequestError("This model has no chat template; use /v1/completions.", "messages")
        try:
            text: str = self._wrapper.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise RequestError(
                f"The model's chat template refused the messages: {first_line(error)}", "messages"
            ) from error
        return text

    def _read_eos_token_ids(self, folder: Path) -> tuple[int, ...]:
        """Chat models often name the token that ends a turn in only one of three places."""
        found = [self._wrapper.eos_token_id]
        for file in (folder / "generation_config.json", folder / "config.json"):
            named = json.loads(file.read_bytes()).get("eos_token_id") if file.exists() else None
            found += named if isinstance(named, list) else [named]
        return tuple(sorted({int(each) for each in found if each is not None}))
