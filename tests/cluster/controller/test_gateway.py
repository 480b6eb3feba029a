import asyncio
import os
from contextlib import asynccontextmanager

import pytest

from cluster.calls import CALLS, REPLIES
from cluster.controller.gateway import FrontEndDoor, Gateway
from cluster.protocol import wire
from cluster.protocol.connection import address_of, connect, listen, split
from cluster.protocol.joining import Greeting, Join, RefusedError, Uplink, Verdict
from cluster.protocol.messages import Hello
from engine.models.adapters.weights import InstallAdapterLayer

WORKER_SCHEMA, FRONT_END_SCHEMA = wire.COMMANDS.digest + wire.EVENTS.digest, CALLS.digest + REPLIES.digest


async def join(address, token, schema=WORKER_SCHEMA, settings="", on_commands=lambda commands: None):
    connection = await connect(address, 10)
    await connection.hear(Greeting)
    connection.say(Join(token, schema, settings))
    verdict = await connection.hear(Verdict)
    connection.start(wire.COMMANDS, wire.EVENTS, on_commands)
    return connection, verdict.refusal


@asynccontextmanager
async def gateway(epoch=1, port=None):
    """It has an `address`, a queue of what it has `heard`, and a list of the workers that have `closed`."""
    heard, closed, port = asyncio.Queue(), [], port or listen("127.0.0.1")
    door = FrontEndDoor("key", "settings", lambda connection: connection.closed)
    made = Gateway(port, epoch, lambda worker_id, events, rank: heard.put_nowait(events), closed.append, door)
    made.address, made.heard, made.closed = address_of(port), heard, closed
    await made.start()
    try:
        yield made
    finally:
        made.close()


def run(scenario):
    asyncio.run(asyncio.wait_for(scenario(), 60))


@pytest.mark.parametrize(
    ("token", "schema", "settings", "refusal"),
    [
        (None, WORKER_SCHEMA, "", ""),
        ("another cluster's", WORKER_SCHEMA, "", "no worker of this cluster"),
        (None, "another version's", "", "versions"),
        ("key", FRONT_END_SCHEMA, "settings", ""),
        ("key", "another version's", "settings", "versions"),
        ("key", FRONT_END_SCHEMA, "others", "settings"),
    ],
)
def test_only_its_own_workers_and_front_ends_may_join(token, schema, settings, refusal):
    async def scenario():
        async with gateway() as it:
            connection, said = await join(it.address, token or it.invite("w"), schema, settings)
            assert refusal in said and bool(said) == bool(refusal)
            if refusal:
                connection.send(Hello(1))
                await connection.closed
                assert it.heard.empty()

    run(scenario)


@pytest.mark.parametrize("noise", [b"GET / HTTP/1.1\r\n\r\n" * 1000, b"\0\0\0\1\xc1", b"\0\0\0\1\x01"])
def test_a_stranger_is_cut_off(noise):
    async def scenario():
        async with gateway() as it:
            reader, writer = await asyncio.open_connection(*split(it.address))
            writer.write(noise)
            (said,) = await asyncio.gather(reader.read(), return_exceptions=True)
            assert isinstance(said, ConnectionError) or len(said) < 20
            writer.close()

    run(scenario)


def test_a_token_works_once_and_a_fenced_worker_is_neither_heard_nor_mourned():
    async def scenario():
        async with gateway() as it:
            old, _ = await join(it.address, token := it.invite("w"))
            old.send(Hello(1))
            assert await it.heard.get() == [Hello(1)]
            assert (await join(it.address, token))[1]
            old.send(Hello(3))
            it.fence("w")
            late = it.invite("w")
            it.fence("w")
            new, _ = await join(it.address, it.invite("w"))
            await old.closed
            assert (await join(it.address, late))[1]
            new.send(Hello(2))
            assert await it.heard.get() == [Hello(2)] and it.closed == []
            new.close()
            while not it.closed:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            assert it.closed == ["w"]

    run(scenario)


def test_large_commands_arrive_whole_and_in_order():
    async def scenario():
        async with gateway() as it:
            token, got = it.invite("w"), asyncio.Queue()
            sent = [InstallAdapterLayer(1, layer, os.urandom(3 << 20)) for layer in range(8)]
            for command in sent:
                it.send("w", command)
            await join(it.address, token, on_commands=got.put_nowait)
            assert [await got.get() for _ in sent] == [[each] for each in sent]

    run(scenario)


def test_a_caller_leaves_a_silent_controller_only_for_a_later_one():
    async def scenario():
        port, joined = listen("127.0.0.1"), asyncio.Queue()
        async with gateway(5, port.dup()) as first:
            uplink = Uplink(first.address, Join(first.invite("w"), WORKER_SCHEMA), silence_s=0.05)
            following = asyncio.create_task(uplink.follow(joined.put_nowait, patience_s=0))
            kept = await joined.get()
            await asyncio.sleep(0.5)  # It has found the same one again, several times.
            first._listener._server.close()
            async with gateway(4, port.dup()) as earlier:
                earlier.expect(*first.invitations("w"))
                await asyncio.sleep(0.5)
                assert joined.empty() and not kept.closed.done() and not first.closed
            async with gateway(6, port.dup()) as later:
                later.expect(*first.invitations("w"))
                await joined.get()
                await kept.closed
                later.fence("w")
                with pytest.raises(RefusedError):
                    await following
        port.close()

    run(scenario)
