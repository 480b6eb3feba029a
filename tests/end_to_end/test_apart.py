"""Front ends and the controller in processes of their own, any of which may die."""

import json
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from itertools import pairwise
from pathlib import Path

import grpc
import psutil
import pytest

from tests.support.server import Api, Server, free_port, wait_until
from twinpool.rpc import twinpool_pb2, twinpool_pb2_grpc

FAULTY = {"PYTHONPATH": str(Path(__file__).parents[1] / "support/faulty"), "STEP_S": "0.02"}
TENANTS = """
tenants:
  free: {keys: [free-key]}
  narrow: {keys: [narrow-key], max_concurrent_requests: 2}
  thrifty: {keys: [thrifty-key], tokens_per_minute: 100}
"""
WORKER_TIMEOUT_S = 4
shared = pytest.mark.xdist_group("apart")


@pytest.fixture(scope="module")
def server(tiny_folder, tmp_path_factory):
    (tenants := tmp_path_factory.mktemp("apart") / "tenants.yaml").write_text(TENANTS)
    flags = ["--front-ends=2", "--workers=2", "--launcher=local", f"--worker-timeout-s={WORKER_TIMEOUT_S}"]
    flags += ["--ttft-slo-ms=600000", f"--tenants-file={tenants}", "--admin-key=admin"]
    with Server(
        tiny_folder, *flags, "--grpc-port", port := free_port(), key="admin", environment=FAULTY
    ) as server:
        server.grpc_port = port
        wait_until(lambda: "serving" in server.log)
        assert server.call("/admin/workers/colocated-0/role/prefill", {})[0] == 200
        assert server.call("/admin/workers/colocated-1/role/decode", {})[0] == 200
        yield server
        server.process.terminate()
        assert server.wait_until_gone() == 0 and "Traceback" not in server.log


def settle(server):
    wait_until(lambda: len(server.cluster()["front_ends"]) == 2)
    server.wait_until_ready()
    server.wait_until_clean()


def on_each_front_end(server, action):
    """Has each take a connection in turn, by stopping the other for that moment."""
    results = []
    for other in [psutil.Process(each["pid"]) for each in server.cluster()["front_ends"]]:
        other.suspend()
        try:
            results.append(action())
        finally:
            other.resume()
    return results


def open_stream(server, prompt, max_tokens, key="admin", **more):
    """On a connection of its own."""
    body = {"prompt": prompt, "max_tokens": max_tokens, "stream": True, "ignore_eos": True, "temperature": 0}
    return Api(server.port, key).open(
        "/v1/completions", body | {"return_token_ids": True, "logprobs": 0} | more
    )


def read(response, tokens=None):
    """Each token's id, logprob and time."""
    seen = []
    while len(seen) != tokens and (line := response.readline()) not in (b"", b"data: [DONE]\n"):
        if line.strip():
            (choice,) = json.loads(line[6:])["choices"]
            seen.append((*choice["token_ids"], *choice["logprobs"]["token_logprobs"], time.monotonic()))
    return seen


@shared
def test_every_front_end_answers_for_all(server, tiny_oracle):
    settle(server)
    before = server.metrics()
    streams = on_each_front_end(server, lambda: open_stream(server, list(range(70)), 30))
    for stream in streams:
        tiny_oracle.check_greedy(range(70), *list(zip(*read(stream), strict=True))[:2])
    server.wait_until_clean()
    for stream in streams:
        status, explained = server.call(f"/v1/requests/{stream.headers['X-Request-Id']}")
        assert status == 200 and explained["completion_tokens"] == 30
        stages = explained["choices"][0]["stages"]
        assert (stages[0]["stage"], stages[-1]["stage"]) == ("queue", "decode")
        assert 0 < explained["ttft_ms"] < explained["total_ms"]
    listed = {each["id"] for each in server.call("/v1/requests")[1]["requests"]}
    assert listed >= {stream.headers["X-Request-Id"] for stream in streams}
    grown = server.metrics() - before
    for label in "01":
        assert (
            grown[f'twinpool_requests_total{{front_end="{label}",route="/v1/completions",status="200"}}'] == 1
        )
    assert sum(value for name, value in grown.items() if name.startswith("twinpool_generated_tokens")) == 60
    cluster = server.cluster()
    assert (
        len(
            {
                server.process.pid,
                cluster["controller"]["pid"],
                *(each["pid"] for each in cluster["front_ends"]),
            }
        )
        == 4
    )
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}") as channel:
        request = twinpool_pb2.GenerateRequest(token_ids=[1, 2], max_tokens=3, ignore_eos=True)
        reply = twinpool_pb2_grpc.TwinpoolStub(channel).Generate(
            request, metadata=[("authorization", "Bearer admin")]
        )
    assert reply.usage.completion_tokens == 3


@shared
def test_a_tenant_s_limits_hold_over_all_front_ends(server):
    settle(server)
    streams = on_each_front_end(server, lambda: open_stream(server, [1], 400, "narrow-key"))
    assert [each.status for each in streams] == [200, 200]
    read(open_stream(server, list(range(150)), 2, "thrifty-key"))
    time.sleep(1)
    for key in ("narrow-key", "thrifty-key"):
        assert on_each_front_end(server, lambda key=key: open_stream(server, [1], 1, key).status) == [
            429,
            429,
        ]
    for stream in streams:
        stream.close()
    wait_until(lambda: open_stream(server, [1], 1, "narrow-key").status == 200)


@shared
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_losing_the_controller_fails_no_request_changes_no_token_and_reloads_no_model(
    server, tiny_oracle, fault
):
    settle(server)
    before, length = server.cluster(), 100 if fault == signal.SIGKILL else 330
    prompts = [[fault, number, *range(40 + 7 * number)] for number in range(6)]
    streams = [open_stream(server, prompt, length) for prompt in prompts[:4]]
    heads = [read(stream, 3) for stream in streams]
    os.kill(before["controller"]["pid"], fault)
    with ThreadPoolExecutor(6) as pool:
        tails = pool.map(read, streams)
        late = pool.map(lambda prompt: read(open_stream(server, prompt, 20)), prompts[4:])
        answers = [head + tail for head, tail in zip(heads, tails, strict=True)] + list(late)
    for prompt, answer in zip(prompts, answers, strict=True):
        tiny_oracle.check_greedy(prompt, *list(zip(*answer, strict=True))[:2])
    assert list(map(len, answers)) == [length] * 4 + [20] * 2
    print("longest pause", max(b[2] - a[2] for answer in answers for a, b in pairwise(answer[3:])))
    settle(server)
    after = server.cluster()
    assert after["controller"]["epoch"] > before["controller"]["epoch"]
    assert not psutil.pid_exists(before["controller"]["pid"])
    kept = ("id", "pid", "role", "pinned", "restarts")
    assert [[each[key] for key in kept] for each in after["workers"]] == [
        [each[key] for key in kept] for each in before["workers"]
    ]
    assert {each["pid"] for each in after["front_ends"]} == {each["pid"] for each in before["front_ends"]}
    assert server.complete(prompts[3], 1).usage.prompt_tokens_details.cached_tokens >= 48


@shared
def test_a_front_end_that_dies_costs_only_its_own_connections_and_a_retry_finds_its_prompt_cached(server):
    settle(server)
    prompts = iter([list(range(100, 200)), list(range(200, 100, -1))])
    streams = on_each_front_end(server, lambda: open_stream(server, next(prompts), 120))
    heads = [read(stream, 3) for stream in streams]
    os.kill(server.cluster()["front_ends"][0]["pid"], signal.SIGKILL)  # The one that took the second.
    assert len(heads[0] + read(streams[0])) == 120
    with pytest.raises((HTTPException, ConnectionError)):
        streams[1].read()
    server.wait_until_clean()
    retry = Api(server.port, "admin").complete(list(range(200, 100, -1)), 3)
    assert retry.usage.prompt_tokens_details.cached_tokens == 96
    assert retry.choices[0].token_ids == [each[0] for each in heads[1]]
    settle(server)


@shared
def test_a_worker_that_dies_under_diverted_streams_or_with_the_controller_changes_no_token(
    server, tiny_oracle
):
    settle(server)
    cluster, stream = server.cluster(), open_stream(server, list(range(50)), 150)
    answer = read(stream, 5)
    (worker_id,) = server.call(f"/v1/requests/{stream.headers['X-Request-Id']}")[1]["choices"][0][
        "last_workers"
    ][-1:]
    os.kill(next(each["pid"] for each in cluster["workers"] if each["id"] == worker_id), signal.SIGKILL)
    answer += read(stream, 20)
    os.kill(cluster["controller"]["pid"], signal.SIGKILL)  # While the worker's replacement starts.
    answer += read(stream)
    tiny_oracle.check_greedy(range(50), *list(zip(*answer, strict=True))[:2])
    assert len(answer) == 150
    explained = server.call(f"/v1/requests/{stream.headers['X-Request-Id']}")[1]
    assert any("died" in each for each in explained["why"]) and any(
        "controller" in each for each in explained["why"]
    )
    server.wait_until_ready(restarts=1)


def test_a_killed_keeper_leaves_nothing(tiny_folder):
    with Server(tiny_folder, "--front-ends=1") as server:
        server.process.kill()
        server.wait_until_gone()
        assert "Traceback" not in server.log
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", server.port))


def test_a_worker_that_cannot_start_ends_the_keeper_with_its_reason(tiny_folder):
    flags = ["--front-ends=0", f"--controller-address=127.0.0.1:{free_port()}", f"--cluster-key={'k' * 16}"]
    with Server(
        tiny_folder, *flags, "--max-batch-total-tokens=64", "--max-model-len=100", wait=False
    ) as server:
        assert server.wait_until_gone() == 1
        assert server.log.splitlines()[-1].startswith("twinpool: --max-model-len 100 does not fit")
        assert "Traceback" not in server.log
