"""Drafts a stream's next tokens from where its last few occurred before.

Every token is compared with what the lookup would have drafted, whether or not that draft was run. So the
acceptance rate is known at no cost.
"""

from collections.abc import Iterator
from itertools import count
from weakref import WeakKeyDictionary

from engine.scheduling.sequence import Sequence

_MATCH_LENGTHS = (2, 3, 5, 8)  # The n-grams that a search tries. A match then grows while it stays right.
_LONG_MATCH = 16  # An acceptance rate is kept for each match length up to this.
_AVERAGED_TOKENS = 32  # The span of the acceptance rates' moving average.


class _Match:
    """One stream's n-gram match. Tokens are kept as characters, so `str.rfind` searches with no index."""

    def __init__(self, tokens: list[int]) -> None:
        self.text = "".join(map(chr, tokens))
        self.source = 0  # The position after the earlier occurrence, from which drafts are copied.
        self.match_length = 0
        self.search()

    def search(self) -> None:
        self.match_length = 0
        for length in _MATCH_LENGTHS:
            start = self.text.rfind(self.text[-length:], 0, -1)
            if start < 0:
                return
            self.source = start + length
            self.match_length = length

    def draft(self, ahead: int) -> int:
        """The token `ahead` positions after the next. A copy that reaches the text's end starts over."""
        return ord(self.text[self.source + ahead % (len(self.text) - self.source)])


class NgramLookup:
    def __init__(self) -> None:
        self._matches = WeakKeyDictionary[Sequence, _Match]()
        self._acceptance = [length / (length + 3) for length in range(_LONG_MATCH + 1)]  # By match length.

    def drafts(self, sequence: Sequence) -> Iterator[tuple[int, float]]:
        """The tokens after the sequence's last, each with its chance if those before it are accepted."""
        match = self._updated_match(sequence)
        for ahead in count():
            yield match.draft(ahead), self._acceptance[min(match.match_length + ahead, _LONG_MATCH)]

    def acceptance(self, sequence: Sequence) -> float:
        """The chance of the first of `drafts`."""
        return next(self.drafts(sequence))[1]

    def _updated_match(self, sequence: Sequence) -> _Match:
        """Feeds a stream's new tokens to its match, and learns from whether it would have drafted them."""
        match = self._matches.get(sequence)
        if match is None:
            match = self._matches[sequence] = _Match(sequence.tokens)
        for token_id in sequence.tokens[len(match.text) :]:
            was_right = match.match_length > 0 and match.draft(0) == token_id
            length = min(match.match_length, _LONG_MATCH)
            self._acceptance[length] += (float(was_right) - self._acceptance[length]) / _AVERAGED_TOKENS
            match.text += chr(token_id)
            if was_right:
                match.source += 1
                match.match_length += 1
            else:
                match.search()
        return match
