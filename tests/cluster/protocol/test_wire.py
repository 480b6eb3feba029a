import typing

from cluster.protocol import messages as m
from cluster.protocol import wire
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
    m.Submit(Request((1,), 1)), m.Submit(REQUEST, 0),
    m.Reserve(REQUEST, 2, m.Outlet(m.TokenPort("h:1", "t"), 3)), m.Reset(), m.Heartbeat(),
    m.Cancel(0), m.ConfirmIdle(1),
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
    m.PrefillStarted(1), m.ConfirmIdle(1), m.Generated((1,), (2,)), m.Undelivered(1),
    PromptScores(1, 2, (Sample(3, -1.0), Sample(0, failure="x"))),
    m.Hello(1), m.Ready(1, 2, "h", 3, "é", ABILITIES), m.StartFailed(""), m.Status(), m.Notice("x", False),
    Token(1, Sample(0)), Token(1, Sample(2, 0.0, (2, 3), (0.0, -1e-300)), "stop", 16), p.Grant(1, 2, (3,)),
    p.FirstToken(1, 2, 3, 4),
    p.Received(1, 2**40), p.HandoffFailed(1, "x"), p.LinkUp(1), p.LinkDown(1, "x"),
)  # fmt: skip


def test_every_message_survives_the_wire():
    assert set(map(type, COMMANDS)) == set(typing.get_args(m.Command))
    assert set(map(type, EVENTS)) == set(typing.get_args(m.Event))
    assert wire.COMMANDS.decode(wire.COMMANDS.encode(COMMANDS)) == list(COMMANDS)
    assert wire.EVENTS.decode(wire.EVENTS.encode(EVENTS)) == list(EVENTS)
