"""Dataclasses as MessagePack. Nothing here is stored, and both ends check that they have one schema."""

import hashlib
import typing
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

import msgspec

from cluster.protocol.messages import Command, Direct, Event

_Message = TypeVar("_Message")


@dataclass(frozen=True, slots=True)
class PackedTokens:
    """A prompt as the controller holds it. Decoding and encoding each would be a quarter of its work."""

    encoded: bytes
    length: int

    @classmethod
    def of(cls, tokens: tuple[int, ...]) -> "PackedTokens":
        return cls(_ENCODER.encode(tokens), len(tokens))

    def as_tuple(self) -> tuple[int, ...]:
        """What has a length, can be iterated, and goes on the wire as the tuple would."""
        return typing.cast(tuple[int, ...], _StandIn(self))


class _StandIn:
    def __init__(self, packed: PackedTokens) -> None:
        self.encoded, self._length = packed.encoded, packed.length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        return iter(msgspec.msgpack.decode(self.encoded, type=list[int]))


def _plain(value: Any) -> object:
    return msgspec.Raw(value.encoded) if isinstance(value, _StandIn) else value.item()  # NumPy's numbers.


_ENCODER = msgspec.msgpack.Encoder(enc_hook=_plain)
_TAGGED = msgspec.msgpack.Decoder(list[tuple[int, msgspec.Raw]])


class Codec(Generic[_Message]):
    """For lists of messages, each of which is of one of a union's classes."""

    def __init__(self, union: Any) -> None:
        self._classes = typing.get_args(union) or (union,)
        self._tags = {cls: tag for tag, cls in enumerate(self._classes)}
        self._decoders = [msgspec.msgpack.Decoder(cls, dec_hook=_counter).decode for cls in self._classes]

    def encode(self, messages: Iterable[_Message]) -> bytes:
        tags = self._tags
        return _ENCODER.encode([(tags[type(message)], message) for message in messages])

    def decode(self, data: bytes | bytearray) -> list[_Message]:
        decoders = self._decoders
        return [decoders[tag](raw) for tag, raw in _TAGGED.decode(data)]

    @cached_property
    def digest(self) -> str:
        """Of the schema."""
        schema = msgspec.json.schema_components(self._classes, schema_hook=lambda cls: {"type": "object"})
        return hashlib.sha256(msgspec.json.encode(schema)).hexdigest()


def _counter(cls: Any, counts: dict[str, int]) -> Counter[str]:
    return Counter(counts)


COMMANDS, EVENTS, DIRECT = Codec[Command](Command), Codec[Event](Event), Codec[Direct](Direct)
