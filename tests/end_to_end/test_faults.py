"""Workers that die, freeze and leave, under real streams."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
import pytest

from tests.support.faulty.sitecustomize import CRASH, HANG
from tests.support.server import Server, wait_until

ROOT = Path(__file__).parents[2]
FAULTY = {"PYTHONPATH": str(ROOT / "tests/support/faulty")}
LIMITS = ["--launcher", "local", "--chunked-prefill-size", 16, "--worker-timeout-s", 3]

PROMPT = random.Random(0).choices(range(3, 250), k=300)
# Every kind of state that a resume has to rebuild.
KINDS = [
    {"echo": True, "logprobs": 2},
    {
        "temperature": 1,
        "seed": 1,
        "n": 2,
        "frequency_penalty": 1,
        "repetition_penalty": 1.2,
        "min_tokens": 100,
    },
    {"temperature": 1, "seed": 2, "guided_regex": "([a-f]{3}[0-9],){24}", "ignore_eos": False},
    {
        "temperature": 1,
        "seed": 3,
        "guided_regex": "a{60}b{40}",
        "ignore_eos": False,
        "stop": "a" * 50 + "b" * 30,
    },
]


class Streams:
    """One of each kind, and one with no seed. Each is read on a thread of its own."""

    def __init__(self, server, salt):
        self.seen, self._pool = [defaultdict(list) for _ in range(len(KINDS) + 1)], ThreadPoolExecutor(8)
        kinds = [
            {"cache_salt": f"{salt}{index}"} | kind for index, kind in enumerate([*KINDS, {"temperature": 1}])
        ]
        self._reading = [
            self._pool.submit(self._read, server.complete(PROMPT, 120, stream=True, **kind), seen)
            for kind, seen in zip(kinds, self.seen, strict=True)
        ]

    @staticmethod
    def _read(stream, seen):
        for chunk in stream:
            seen[chunk.choices[0].index].append(chunk.choices[0])

    def finish(self, oracle):
        for each in self._reading:
            each.result()
        *seeded, unseeded = self.seen
        token_ids = [each.token_ids[0] for each in unseeded[0]]
        logprobs = [each.logprobs.token_logprobs[0] for each in unseeded[0]]
        assert logprobs == pytest.approx(oracle.logprobs(PROMPT + token_ids)[-120:], abs=1e-3)
        return seeded


@pytest.fixture(scope="module")
def pools(tiny_folder, tiny_oracle):
    with Server(tiny_folder, "--mode", "disaggregated", *LIMITS, environment=FAULTY) as server:
        server.undisturbed = Streams(server, "").finish(tiny_oracle)
        yield server
        assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("role", "number"),
    [
        ("prefill", signal.SIGKILL),
        ("decode", signal.SIGKILL),
        ("prefill", signal.SIGSTOP),
        ("decode", signal.SIGSTOP),
        ("prefill", signal.SIGTERM),
        ("decode", signal.SIGTERM),
    ],
)
def test_streams_in_every_phase_go_on_unchanged(pools, tiny_oracle, role, number):
    """Prompts are read in turn, so at the fault one stream decodes, one is crossing and others are queued."""
    pools.wait_until_ready()
    before, (victim,) = pools.cluster(), pools.workers(role)
    streams = Streams(pools, f"{role}{number}")
    wait_until(lambda: len(streams.seen[0].get(0, ())) > 3)
    os.kill(victim["pid"], number)
    assert streams.finish(tiny_oracle) == pools.undisturbed
    assert pools.cluster()["resumes"] >= before["resumes"] + 3
    pools.wait_until_ready(restarts=sum(each["restarts"] for each in before["workers"]) + 1)
    pools.wait_until_clean()
    assert not psutil.pid_exists(victim["pid"])
    crossed = pools.cluster()["kv_transfers"]["completed"]
    assert pools.tokens(PROMPT, 3) and pools.cluster()["kv_transfers"]["completed"] == crossed + 1


def test_clients_that_left_and_a_killed_prefill_worker_leak_no_block(pools):
    pools.wait_until_ready()
    connections = [pools.send_raw({"prompt": PROMPT, "cache_salt": str(index)}) for index in range(20)]
    wait_until(lambda: pools.workers("decode")[0]["running"] == 20)
    for connection in connections:
        connection.close()
    os.kill(pools.workers("prefill")[0]["pid"], signal.SIGKILL)
    pools.wait_until_clean()
    assert len(pools.tokens([5] * 510, 2)) == 2


def test_a_client_that_does_not_read_costs_no_blocks_and_loses_nothing(pools):
    body = {"prompt": [5], "max_tokens": 500, "n": 16, "logprobs": 20, "ignore_eos": True, "stream": True}
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", pools.port))
        data = json.dumps(body | {"prompt": [[5], [6]]}).encode()
        connection.sendall(pools.head(len(data)).replace(b"1.1", b"1.0") + data)
        wait_until(lambda: pools.metrics()['twinpool_resumes_total{cause="slow_client"}'] == 32, 120)
        pools.wait_until_clean()
        assert pools.cluster()["unplaced_requests"] == 32
        assert connection.makefile("rb").read().count(b"data: {") == 32 * 500


def test_sigterm_lets_streams_finish_and_refuses_new_ones(pools, tiny_oracle):
    pools.wait_until_ready()
    streams = Streams(pools, "last")
    for pid in (pools.process.pid, *(each["pid"] for each in pools.workers())):  # As systemd does.
        os.kill(pid, signal.SIGTERM)
    wait_until(lambda: pools.health() == 503)
    assert "shutting down" in pools.call("/v1/completions", {"prompt": "x"})[1]["error"]["message"]
    assert streams.finish(tiny_oracle) == pools.undisturbed
    assert pools.wait_until_gone() == 0


@pytest.fixture(scope="module")
def single(tiny_folder):
    more = ["--shutdown-grace-s", 0.5, "--client-timeout-s", 2, "--max-num-seqs", 4]
    with Server(tiny_folder, *LIMITS, *more, environment=FAULTY) as server:
        yield server


@pytest.mark.xdist_group("single")
class TestTheOnlyWorker:
    def test_saturated_it_is_healthy_and_a_deadline_ends_a_request(self, single):
        with ThreadPoolExecutor(1) as pool:
            flood = pool.submit(single.complete, [PROMPT] * 20, 100)
            wait_until(lambda: single.workers()[0]["waiting"] > 10)
            with single.open("/v1/completions", {"prompt": "x", "timeout_s": 0.2, "priority": 1}) as late:
                assert (late.status, late.headers["X-Should-Retry"]) == (504, "false")
            while not flood.done():
                assert single.health() == 200
        assert flood.result().usage.completion_tokens == 2000 and single.workers()[0]["restarts"] == 0

    def test_a_body_that_never_comes_does_not_keep_its_seat(self, single):
        with socket.create_connection(("127.0.0.1", single.port), timeout=60) as connection:
            connection.sendall(single.head(10))
            assert connection.recv(12) == b"HTTP/1.1 408"

    def test_nor_does_a_stream_that_is_never_read(self, single):
        body = {"prompt": [5], "max_tokens": 500, "n": 4, "logprobs": 20, "ignore_eos": True, "stream": True}
        with socket.socket() as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            connection.connect(("127.0.0.1", single.port))
            connection.sendall(single.head(len(data := json.dumps(body).encode())) + data)
            wait_until(
                lambda: single.metrics()['twinpool_requests_total{route="/v1/completions",status="499"}']
            )
        single.wait_until_clean()

    def test_a_poisonous_request_fails_alone(self, single):
        expected = single.tokens(PROMPT, 150)
        with ThreadPoolExecutor(4) as pool:
            bystanders = [pool.submit(single.tokens, PROMPT, 150) for _ in range(2)]
            wait_until(lambda: single.workers()[0]["running"] == 2)
            poison = pool.submit(
                single.client.with_options(max_retries=2).completions.create, model="", prompt=[CRASH] * 2
            )
            wait_until(lambda: single.health() == 503)
            latecomer = pool.submit(single.tokens, PROMPT, 150)
            with pytest.raises(openai.InternalServerError, match="three workers died"):
                poison.result()
            assert [each.result() for each in (*bystanders, latecomer)] == [expected] * 3
        assert single.workers()[0]["restarts"] == 3

    def test_a_step_that_never_ends_is_noticed_although_the_process_lives(self, single):
        with single.send_raw({"prompt": [HANG] * 2}):
            wait_until(lambda: single.health() == 503)
        assert "made no progress" in single.workers()[0]["last_error"]
        assert len(single.tokens(PROMPT, 2)) == 2

    def test_after_the_grace_period_streams_end_with_an_error(self, single):
        stream = single.complete([5], 500, stream=True)
        next(stream)
        single.process.terminate()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert single.wait_until_gone() == 0


@pytest.mark.xdist_group("chaos")
def test_a_short_chaos_run(tiny_folder):
    command = [sys.executable, "-m", "benchmarks.chaos", tiny_folder, "--requests=150", "--faults=4"]
    more = ["--launcher=local", "--worker-timeout-s=4"]
    done = subprocess.run(
        [*command, *more], cwd=ROOT, env=os.environ | FAULTY, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
