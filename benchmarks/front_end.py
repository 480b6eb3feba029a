"""What one front end carries, and what it adds to a first token, with a worker that costs nothing.

    python -m benchmarks.front_end [apart]

Three processes: the real front end with SmolLM2's tokenizer, a worker that hands each stream a token at a
fixed pace, and clients that only count events. With `apart`, it measures what a token costs each of 1, 2 and
4 front ends that have the same load, while the number of steps that their tokens come in grows with them.
"""

import asyncio
import dataclasses
import json
import multiprocessing
import os
import random
import socket
import statistics
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from unittest import mock

import psutil

from cluster.launchers.local import LocalLauncher
from cluster.protocol.messages import Cancel, Command, Submit
from cluster.worker.network import Network
from cluster.worker.process import CONFIG_JSON
from engine.platforms.host import raise_file_limit
from engine.scheduling.request import Sample, Token
from tests.support.policy import ready
from tests.support.server import Api, free_port, wait_until

STREAMS, SECONDS, TURNS = 1000, 6, 5
PACES = (10, 20, 30, 40)  # Tokens a second for each stream. A request asks for one as its priority.


def be_the_worker() -> None:
    router, paces = Network(CONFIG_JSON.validate_json(sys.stdin.buffer.read())), dict[int, int]()
    turns = int(os.environ.get("TURNS", TURNS))
    samples = [Sample(token_id) for token_id in range(300, 20_000)]

    def obey(commands: list[Command]) -> None:
        for command in commands:
            if isinstance(command, Submit):
                request = command.request
                router.send([Token(request.id, samples[0], "length" if request.max_tokens == 1 else None)])
                paces.update({request.id: request.priority} if request.max_tokens > 1 else {})
            elif isinstance(command, Cancel):
                paces.pop(command.request_id, None)

    roomy = ready(max_num_seqs=2 * STREAMS, kv_blocks=1 << 20)
    router.serve(dataclasses.replace(roomy, max_model_len=8192, itl_slo_ms=50), obey, lambda: True)
    due_s = time.monotonic()
    while True:
        for turn in range(turns):  # As several workers would, each with its share of the streams.
            streams = list(paces.items())
            if own := streams[turn::turns]:
                router.send([Token(request_id, random.choice(samples)) for request_id, _ in own])
            due_s += 1 / turns / (streams[0][1] if streams else 10)
            time.sleep(max(0, due_s - time.monotonic()))


class FreeWorkers(LocalLauncher):
    def launch(self, ranks) -> None:
        ((config, _),) = ranks
        command = [sys.executable, "-m", "benchmarks.front_end", "worker"]
        process = subprocess.Popen(command, stdin=subprocess.PIPE)
        self._processes[config.id] = [process]
        threading.Thread(
            target=process.communicate, args=(CONFIG_JSON.dump_json(config),), daemon=True
        ).start()


def be_the_server(port: int, front_ends: int | None) -> None:
    from twinpool import runtime, server
    from twinpool.processes import keeper
    from twinpool.settings.declaration import Settings

    os.environ["TURNS"] = str(TURNS * (front_ends or 1))
    with mock.patch.object(runtime, "_launcher", lambda settings, name: FreeWorkers()):
        (keeper if front_ends else server).run(
            Settings(port=port, load_format="dummy", front_ends=front_ends)
        )


@contextmanager
def serving(front_ends: int | None = None):
    """Gives the port, and the front ends' processes."""
    api = Api(free_port())
    process = multiprocessing.get_context("spawn").Process(target=be_the_server, args=(api.port, front_ends))
    process.start()
    try:
        wait_until(lambda: api.health() == 200 and len(api.cluster()["front_ends"]) == (front_ends or 1), 120)
        yield api.port, [psutil.Process(each["pid"]) for each in api.cluster()["front_ends"]]
    finally:
        process.terminate()
        process.join()


def request(max_tokens: int, pace: int = 0) -> bytes:
    messages = [{"role": "user", "content": "Tell me about the history of the printing press. " * 10}]
    body = json.dumps({"messages": messages, "max_tokens": max_tokens, "stream": True, "priority": pace})
    return (
        f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    )


def first_token_ms(port: int) -> list[float]:
    times = []
    with socket.create_connection(("127.0.0.1", port)) as connection:
        for _ in range(300):
            time.sleep(0.01)
            start_s, received = time.perf_counter(), b""
            connection.sendall(request(1))
            while b"data: " not in received:
                received += connection.recv(65536)
            times.append(1000 * (time.perf_counter() - start_s))
            while not received.endswith(b"0\r\n\r\n"):
                received += connection.recv(65536)
    return times


def held_up_ms(port: int) -> tuple[float, float]:
    """How long a prompt of 600,000 characters takes, and the longest that others wait meanwhile."""
    api, waits_s = Api(port), []
    huge = threading.Thread(target=api.call, args=("/v1/completions", {"prompt": "Many words. " * 50_000}))
    huge.start()
    while huge.is_alive():
        start_s = time.perf_counter()
        api.health()
        waits_s.append(time.perf_counter() - start_s)
    return 1000 * sum(waits_s), 1000 * max(waits_s)


async def carry(port: int, pace: int, front_ends: list[psutil.Process], streams: int = STREAMS) -> str:
    class Client(asyncio.Protocol):
        tokens = reads = 0
        has_begun = False

        def data_received(self, data: bytes) -> None:
            Client.tokens += data.count(b"data: ")
            Client.reads += 1
            self.has_begun = self.has_begun or b"data: " in data

    loop, transports, clients = asyncio.get_running_loop(), [], []
    for _ in range(streams):
        transport, client = await loop.create_connection(Client, "127.0.0.1", port)
        transport.write(request(4000, pace))
        transports.append(transport)
        clients.append(client)
    async with asyncio.timeout(120):  # Admitting the streams is not part of carrying them.
        while not all(client.has_begun for client in clients):  # noqa: ASYNC110
            await asyncio.sleep(0.1)
    await asyncio.sleep(2)
    Client.tokens = Client.reads = 0
    before_s = sum(sum(each.cpu_times()[:2]) for each in front_ends)
    await asyncio.sleep(SECONDS)
    cpu_s = sum(sum(each.cpu_times()[:2]) for each in front_ends) - before_s
    tokens, reads = Client.tokens, Client.reads
    for transport in transports:
        transport.abort()
    await asyncio.sleep(2)
    return (
        f"offered {streams * pace:,} tokens/s on {streams:,} streams: delivered {tokens / SECONDS:,.0f}, "
        f"{tokens / reads:.2f} to a read, with {cpu_s / SECONDS:.0%} of a core, "
        f"or {1e6 * cpu_s / tokens:.1f} us each"
    )


def main() -> None:
    with serving() as (port, processes):
        cuts = statistics.quantiles(first_token_ms(port), n=100)
        print(f"first token of a 130-token chat, idle: p50 {cuts[49]:.1f} ms, p99 {cuts[98]:.1f} ms")
        print(
            "tokenizing a huge prompt took {:.0f} ms, and others waited {:.0f} at most".format(
                *held_up_ms(port)
            )
        )
        for pace in PACES:
            print(asyncio.run(carry(port, pace, processes)))


def apart() -> None:
    for front_ends in (1, 2, 4):
        with serving(front_ends) as (port, processes):
            idle_ms = statistics.median(first_token_ms(port))
            carried = asyncio.run(carry(port, 20, processes, 200 * front_ends))
            print(f"{front_ends} front end(s), first token in {idle_ms:.1f} ms: {carried}")


if __name__ == "__main__":
    raise_file_limit()
    {"worker": be_the_worker, "apart": apart, "": main}["".join(sys.argv[1:])]()
