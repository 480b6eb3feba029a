"""An image's place in a text. With it a message stays one string, however it is rewritten."""

import re
import secrets
from collections.abc import Callable
from itertools import pairwise

# No client can know it, so nothing that a client writes is taken for an image.
_EDGE = f"\ufffc{secrets.token_hex(8)}\ufffc"
_MARK = re.compile(f"{_EDGE}(.*?){_EDGE}", re.DOTALL)


def mark(reference: str) -> str:
    """`reference` is an image's URL, and later its number."""
    return f"{_EDGE}{reference}{_EDGE}"


def references(text: str) -> list[str]:
    return _MARK.findall(text)


def texts_between(text: str) -> list[str]:
    return _MARK.split(text)[::2]


def replace_marks(text: str, replacement: Callable[[str], str]) -> str:
    return _MARK.sub(lambda match: replacement(match[1]), text)


def join_parts(parts: list[str], separator: str) -> str:
    """Joins texts and marks. Only two texts get the separator: a template decides what surrounds an image."""
    joined = parts[:1]
    for before, part in pairwise(parts):
        joined += [part] if before.startswith(_EDGE) or part.startswith(_EDGE) else [separator, part]
    return "".join(joined)
