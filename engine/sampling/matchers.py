"""What runs in a grammar's sandbox on a worker. `masks.py` is the other end."""

import os

from llguidance import LLMatcher

from engine.sampling.grammars import Grammars
from engine.sandbox import limit_cpu_time

TOKEN_CPU_S = 2.0
_NICENESS = 10  # However many grammars are busy, the step loop keeps most of its cores.


class Matchers:
    """One grammar, and a matcher for each sequence that follows it."""

    def __init__(self, grammars: Grammars) -> None:
        self._grammars = grammars
        self._matchers: dict[int, LLMatcher] = {}  # By cursor id.
        self._start: LLMatcher | str = ""  # A matcher at the grammar's start, or why it does not compile.

    def compile(self, grammar: str) -> None:
        os.nice(_NICENESS)
        try:
            self._start = self._grammars.compiled(grammar)
        except ValueError as error:
            self._start = str(error)

    def advance(
        self, token_ids: dict[int, tuple[list[int], list[int]]], in_use: set[int]
    ) -> dict[int, list[bytes | str]]:
        """Gives each sequence its new tokens, and tries its draft tokens.

        Returns its next mask, or why it has none, and then the same after each draft that the grammar allows.
        """
        self._matchers = {key: matcher for key, matcher in self._matchers.items() if key in in_use}
        return {key: self._advance(key, *own) for key, own in token_ids.items()}

    def _advance(self, key: int, token_ids: list[int], drafts: list[int]) -> list[bytes | str]:
        if isinstance(self._start, str):
            return [self._start]
        limit_cpu_time(TOKEN_CPU_S)
        if key not in self._matchers:
            self._matchers[key] = self._start.deep_copy()
        masks = [self._mask_after(self._matchers[key], token_ids)]
        ahead = self._matchers[key].deep_copy() if drafts else self._matchers[key]
        for draft in drafts:
            if isinstance(last := masks[-1], str) or not last[draft // 8] >> draft % 8 & 1:
                break
            masks.append(self._mask_after(ahead, [draft]))
        return masks

    def _mask_after(self, matcher: LLMatcher, token_ids: list[int]) -> bytes | str:
        for token_id in token_ids:
            limit_cpu_time(TOKEN_CPU_S)  # Anew for each, since a resumed request brings all its tokens.
            matcher.consume_token(token_id)
        try:
            return self._grammars.next_mask(matcher)
        except ValueError as error:
            return str(error)
