"""Everything that passes between the router and a worker. `cluster.wire` derives the protobuf."""

from dataclasses import dataclass
from typing import Literal

from engine.scheduling.request import Request, Token
from kvtransfer.protocol import (
    Announce,
    Connect,
    Disconnect,
    FirstToken,
    Grant,
    HandoffFailed,
    LinkDown,
    LinkUp,
    Received,
)

Role = Literal["prefill", "decode", "colocated"]


@dataclass(frozen=True, slots=True)
class Submit:
    request: Request
    link_id: int | None = None  # Where the KV goes after one token. None runs to the end here.


@dataclass(frozen=True, slots=True)
class Reserve:
    request: Request
    link_id: int


@dataclass(frozen=True, slots=True)
class Cancel:
    request_id: int


Command = Submit | Reserve | Cancel | Grant | Announce | FirstToken | Connect | Disconnect


@dataclass(frozen=True, slots=True)
class Hello:
    """The first message, sent before the model is loaded."""

    worker_id: str
    pid: int


@dataclass(frozen=True, slots=True)
class Ready:
    kv_blocks_total: int
    max_model_len: int
    rendezvous_host: str
    rendezvous_port: int
    summary: str  # The worker's limits and memory budget, for the log.


@dataclass(frozen=True, slots=True)
class StartFailed:
    reason: str


@dataclass(frozen=True, slots=True)
class Status:
    running: int = 0  # Sequences with a seat, those that wait for a transfer included.
    waiting: int = 0
    kv_blocks_in_use: int = 0
    preemptions: int = 0


@dataclass(frozen=True, slots=True)
class Notice:
    """Something that the operator should know."""

    text: str
    warning: bool = True


Event = (
    Hello | Ready | StartFailed | Status | Notice | Token
    | Grant | Announce | FirstToken | Received | HandoffFailed | LinkUp | LinkDown
)  # fmt: skip


@dataclass(frozen=True, slots=True)
class Commands:
    items: tuple[Command, ...]


@dataclass(frozen=True, slots=True)
class Events:
    items: tuple[Event, ...]
