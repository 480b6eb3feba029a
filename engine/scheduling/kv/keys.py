"""Prefix cache keys, for workers and for the router.

A key stands for everything that decides the KV of a prefix: its tokens, the cache salt and the request's
extra keys. Each key hashes the one before it, so equal keys mean equal prefixes.

A worker has a key for each block. The router, where a collision costs only time, has marks: far fewer keys,
made with the built-in `hash`.
"""

import hashlib
import marshal
from bisect import bisect_right
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from engine.scheduling.request import Request

Key = TypeVar("Key")
Marks = tuple[int, ...]

_MARK_SPACING = 256  # Between the marks of a long text. Those before it are at these positions:
_FIRST_MARKS = (*range(32, 512, 32), *range(512, 1024, 64), *range(1024, 2048, 128), 2048)


def mark_position(index: int) -> int:
    """The length of the prefix that a text's mark of this index stands for."""
    beyond = index + 1 - len(_FIRST_MARKS)
    return _FIRST_MARKS[-1] + beyond * _MARK_SPACING if beyond > 0 else _FIRST_MARKS[index]


def marks_up_to(position: int) -> int:
    if position < _FIRST_MARKS[-1]:
        return bisect_right(_FIRST_MARKS, position)
    return len(_FIRST_MARKS) + (position - _FIRST_MARKS[-1]) // _MARK_SPACING


def marks_of(request: Request, tokens: tuple[int, ...] | list[int], count: int, known: Marks = ()) -> Marks:
    """A text's first `count` marks, of which some may be known."""
    marks, start = list(known), mark_position(len(known) - 1) if known else 0
    extend_keys(marks, request, tokens, start, map(mark_position, range(len(known), count)), hash)
    return tuple(marks)


def sha256(value: tuple[Any, ...]) -> bytes:
    """A worker's digest. A collision would give one request another's KV, so it is cryptographic."""
    # Version 2 is the last whose bytes depend on the value alone, and not on which objects are shared.
    return hashlib.sha256(marshal.dumps(value, 2)).digest()


def extend_keys(
    keys: list[Key],
    request: Request,
    tokens: tuple[int, ...] | list[int],
    start: int,
    ends: Iterable[int],
    digest: Callable[[tuple[Any, ...]], Key],
) -> None:
    """Appends the key of `tokens[:end]` for each of `ends`. The last so far is of `tokens[:start]`."""
    # Bytes go in as integers, since `hash` of bytes differs between processes.
    key = keys[-1] if keys else digest(tuple(request.cache_salt))
    extra_keys = request.extra_keys
    for end in ends:
        if extra_keys:
            for extra in extra_keys:
                if start <= extra.position < end:
                    key = digest((key, extra.position, tuple(extra.digest)))
        key = digest((key, tuple(tokens[start:end])))
        keys.append(key)
        start = end
