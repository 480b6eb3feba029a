"""Compiles grammars against a model's vocabulary."""

import functools
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from engine.errors import first_line

_KEPT = 128
_LIMITS = LLParserLimits(verbose_errors=False)  # A verbose error quotes the output.


class Grammars:
    """Make it at start-up, since reading the vocabulary holds the GIL for up to seconds."""

    def __init__(self, folder: Path | None, vocab_size: int, eos_token_ids: tuple[int, ...]) -> None:
        self._tokenizer: LLTokenizer | None = None
        self._unusable = "the model has no tokenizer.json, or no end-of-sequence token"
        if folder and (file := folder / "tokenizer.json").exists() and eos_token_ids:
            try:
                self._tokenizer = LLTokenizer(file.read_text("utf-8"), vocab_size, list(eos_token_ids))
            except ValueError as error:
                self._unusable = f"llguidance cannot use the model's tokenizer: {first_line(error)}"
        self._kept = functools.lru_cache(_KEPT)(self._compile)

    def is_marker(self, token_id: int) -> bool:
        """Whether a grammar must name the token by id, as it does not match as text."""
        return bool(self._tokenizer and self._tokenizer.is_special_token(token_id))

    def compiled(self, grammar: str) -> LLMatcher:
        """Shared, so advance only a `deep_copy`. Releases the GIL. Raises `ValueError` with the cause."""
        return self._kept(grammar)

    def _compile(self, grammar: str) -> LLMatcher:
        if not self._tokenizer:
            raise ValueError(self._unusable)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # Some grammars show only here that they match nothing.
        if matcher.is_error():
            raise ValueError(failure_of(matcher))
        return matcher


def failure_of(matcher: LLMatcher) -> str:
    """Without the position in, and the quotation of, a grammar that the user did not write."""
    message = matcher.get_error().split("\n   1 |")[0].split("): ", 1)[-1]
    return " ".join(message.split()).replace("NoExtensionBias", "no text matches it")[:300]
