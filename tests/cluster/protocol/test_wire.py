import asyncio
import typing

import grpc
import pytest

from cluster.protocol import messages as m
from cluster.protocol import wire
from cluster.protocol.gateway import Gateway
from engine.scheduling.request import (
    LogitsProcessing,
    PromptScores,
    Request,
    Sample,
    SamplingParams,
    Tile,
    Token,
)
from kvtransfer import protocol as p
from tests.support.policy import COST, ready

ABILITIES = ready(sliding_window=16).capacity
SAMPLING = SamplingParams(
    0.1, 2, 0.3, -(2**63), 0, 0.5, LogitsProcessing(1.0, 2.0, 3.0, (4,), (-5.0,), 6, "é")
)
TILE = Tile(4, 1e12, b"\x00", b"\xfe", 2, 1)
REQUEST = Request(
    (0, 2**31), 3, SAMPLING, (1,), -5, b"\xff", 0, 1, 7, 8, (9,), 2, (TILE.key,), (TILE,), b"s", (-(2**63),)
)
COMMANDS = (
    m.Submit(Request((1,), 1)), m.Submit(REQUEST, 0), m.Reserve(REQUEST, 2), m.Cancel(0), m.ConfirmIdle(1),
    p.Grant(1, 2, (0,)), p.FirstToken(1, 2, 3, 4),
    p.Connect(1, False, "::1", 9), p.Disconnect(1), m.LimitStepTokens(None), m.LeaderAddress("h", 1, 2),
    m.InstallAdapterLayer(1, 2, b"\x00\xff"),
)  # fmt: skip
EVENTS = (
    m.StepTimed(1, 2, 3, 4.5, 0.1), m.Ready(1, 2, "h", 3, "", ABILITIES, 4, 5.0,
    m.Machine("x", None, 1, COST)),
    m.LeaderAddress("h", 1, 2),
    m.Held((-(2**63), 5), (0, 7)), m.ReservationPreempted(1), m.Starting(), m.Starting("x"),
    m.Heartbeat(), m.PrefillProgress(1, 2), m.SpeedReport(1.5, 0.5), m.Leaving(),
    m.PrefillStarted(1), m.ConfirmIdle(1),
    PromptScores(1, 2, (Sample(3, -1.0), Sample(0, failure="x"))),
    m.Hello(1), m.Ready(1, 2, "h", 3, "é", ABILITIES), m.StartFailed(""), m.Status(), m.Notice("x", False),
    Token(1, Sample(0)), Token(1, Sample(2, 0.0, (2, 3), (0.0, -1e-300)), "stop", 16), p.Grant(1, 2, (3,)),
    p.FirstToken(1, 2, 3, 4),
    p.Received(1, 2**40), p.HandoffFailed(1, "x"), p.LinkUp(1), p.LinkDown(1, "x"),
)  # fmt: skip


def test_every_message_survives_the_wire():
    assert set(map(type, COMMANDS)) == set(typing.get_args(m.Command))
    assert set(map(type, EVENTS)) == set(typing.get_args(m.Event))
    assert wire.COMMANDS.decode(wire.COMMANDS.encode(m.Commands(COMMANDS))) == m.Commands(COMMANDS)
    assert wire.EVENTS.decode(wire.EVENTS.encode(m.Events(EVENTS))) == m.Events(EVENTS)
    events = [
        Token(1, Sample(5), None, 16),
        Token(2, Sample(6)),
        *EVENTS,
        Token(3, Sample(0, failure="x"), "stop"),
    ]
    assert m.Events.of(events).items[0] == m.Tokens((1, 2), (5, 6), (16, 0))
    assert wire.EVENTS.decode(wire.EVENTS.encode(m.Events.of(events))).expanded() == events


@pytest.mark.parametrize(
    ("token", "schema", "code"),
    [
        (None, wire.SCHEMA_DIGEST, grpc.StatusCode.OK),
        ("another cluster's", wire.SCHEMA_DIGEST, grpc.StatusCode.UNAUTHENTICATED),
        (None, "another version's", grpc.StatusCode.FAILED_PRECONDITION),
    ],
)
def test_the_gateway_hears_only_its_own_workers(token, schema, code):
    heard = []

    async def join():
        gateway = Gateway(
            "127.0.0.1", lambda worker_id, events, rank: heard.append(worker_id), lambda worker_id: None
        )
        await gateway.start()
        async with grpc.aio.insecure_channel(gateway.address) as channel:
            method = channel.stream_stream(f"/{wire.SERVICE}/{wire.METHOD}", wire.EVENTS.encode)
            headers = ((wire.TOKEN_HEADER, token or gateway.invite("w")), (wire.SCHEMA_HEADER, schema))
            status = await method(iter([m.Events((m.Hello(1),))]), metadata=headers).code()
        await gateway.stop()
        return status

    assert asyncio.run(join()) == code
    assert heard == ["w"] * (code == grpc.StatusCode.OK)


def test_a_token_works_once_and_a_fenced_worker_is_neither_heard_nor_mourned():
    heard, closed = asyncio.Queue(), []

    async def run():
        gateway = Gateway(
            "127.0.0.1", lambda worker_id, events, rank: heard.put_nowait(events), closed.append
        )
        await gateway.start()
        async with grpc.aio.insecure_channel(gateway.address) as channel:
            method = channel.stream_stream(f"/{wire.SERVICE}/{wire.METHOD}", wire.EVENTS.encode)

            def join(token):
                return method(metadata=((wire.TOKEN_HEADER, token), (wire.SCHEMA_HEADER, wire.SCHEMA_DIGEST)))

            old = join(token := gateway.invite("w"))
            await old.write(m.Events((m.Hello(1),)))
            assert await heard.get() == [m.Hello(1)]
            assert await join(token).code() == grpc.StatusCode.UNAUTHENTICATED
            gateway.fence("w")
            late = gateway.invite("w")
            gateway.fence("w")
            new = join(gateway.invite("w"))
            assert await old.code() == grpc.StatusCode.OK
            assert await join(late).code() == grpc.StatusCode.UNAUTHENTICATED
            await new.write(m.Events((m.Hello(2),)))
            assert await heard.get() == [m.Hello(2)] and closed == []
            await new.done_writing()
            await new.code()
        await gateway.stop()

    asyncio.run(run())
    assert closed == ["w"]
