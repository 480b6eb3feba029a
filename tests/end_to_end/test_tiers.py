"""KV in host memory, on disk and from a peer, in whole servers."""

import json
import os
import signal

import pytest

from tests.end_to_end.test_examples import python
from tests.end_to_end.test_parallel import ALL_SHAPES, SLOWED, pools
from tests.support.architectures import save_shrunk
from tests.support.models import GEMMA, save_tiny
from tests.support.server import Server, wait_until
from tests.support.sessions import write_sessions

PROMPT, OTHERS = list(range(5, 206)), [[first, *range(3, 240)] for first in (7, 8, 9)]
WIDE = {"intermediate_size": 1 << 16}  # Or computing would be quicker than any copy.
SMALL = ["--max-model-len", 256, "--max-batch-total-tokens", 256, "--max-num-seqs", 4, "--itl-slo-ms", 1e6]


def answer(server, prompt=PROMPT, tokens=6, **more):
    """Its token ids and logprobs, and the tokens that each tier gave for it."""
    before = server.cluster()["cache_hit_tokens"]
    (choice,) = server.complete(prompt, tokens, **more).choices
    server.wait_until_clean()
    hits = {tier: count - before[tier] for tier, count in server.cluster()["cache_hit_tokens"].items()}
    return (choice.token_ids, choice.logprobs.token_logprobs), {tier: n for tier, n in hits.items() if n}


def push_out(server):
    for prompt in OTHERS:
        answer(server, prompt)


@pytest.mark.xdist_group("disk")
def test_the_disk_serves_a_prompt_after_a_restart_and_survives_damage(tmp_path):
    folder, disk = save_tiny(tmp_path / "model", **WIDE), tmp_path / "kv"
    with Server(folder, *SMALL, "--kv-disk-path", disk, environment=SLOWED) as server:
        expected, hits = answer(server)
        assert not hits
        answer(server, OTHERS[0])
        assert answer(server) == (expected, {"host": 192})
        push_out(server), push_out(server)
        assert answer(server) == (expected, {"disk": 192})
        assert answer(server, cache_salt="another tenant") == (expected, {})

        os.kill(server.workers()[0]["pid"], signal.SIGKILL)
        server.wait_until_ready(restarts=1)
        assert answer(server) == (expected, {"disk": 192})
        assert server.metrics()['twinpool_cache_hit_tokens_total{tier="disk"}'] >= 384

        push_out(server), push_out(server)
        for file in disk.rglob("*/*/*/*/*"):
            file.write_bytes(file.read_bytes()[:-4] + b"\1\2\3\4")
        assert answer(server) == (expected, {})
        answer(server, OTHERS[0])
        assert server.log.count("--kv-disk-path: cannot read: a file is damaged") == 1


@pytest.mark.xdist_group("peers")
def test_the_next_turn_pulls_the_answer_from_the_decode_worker_and_bench_replays_sessions(tmp_path):
    folder, flags = save_tiny(tmp_path / "model", **WIDE), [*pools((1, 1), (2, 1)), "--kv-offload-gib", 0.01]
    with Server(folder, *SMALL, *flags, environment=SLOWED) as server:
        (token_ids, _), _ = answer(server, PROMPT[:40], 130)
        next_turn = [*PROMPT[:40], *token_ids, 5, 6, 7]
        with server.open(
            "/v1/completions", {"prompt": next_turn, "max_tokens": 2}, **{"X-Request-Id": "next"}
        ) as reply:
            assert json.load(reply)["usage"]["prompt_tokens_details"]["cached_tokens"] == 160
        placement = server.call("/v1/requests/next")[1]["choices"][0]["placement"]
        assert (placement["kv_source"], placement["kv_reason"]) == (
            "peer",
            "its prefix is pulled from decode-0",
        )
        pulled, computed = (answer(server, next_turn, **more)[0] for more in ({}, {"cache_salt": "new"}))
        assert pulled[0] == computed[0] and pulled[1] == pytest.approx(computed[1], abs=1e-4)

        flags = [
            "--trace",
            write_sessions(tmp_path / "sessions"),
            "--scale-lengths",
            "0.1",
            "--scale-pauses",
            "0",
        ]
        report = python(
            "-m", "twinpool", "bench", server.url, *flags, "--concurrency", "3", "--requests", "9", "--json"
        )
        (result,) = json.loads(report.stdout)["results"]
        assert (result["requests"], result["errors"]) == (9, {}) and result["cached_share"] > 0.5


@pytest.mark.parametrize(
    "model",
    [
        pytest.param("sliding", marks=pytest.mark.xdist_group("drain")),
        pytest.param("Qwen3.5", marks=ALL_SHAPES),
    ],
)
def test_a_draining_worker_passes_on_its_streams_kv(tmp_path, model):
    folder = save_tiny(tmp_path, **GEMMA | WIDE) if model == "sliding" else save_shrunk(tmp_path, model)
    flags = [
        "--max-model-len",
        400,
        "--workers",
        2,
        "--mode",
        "colocated",
        "--launcher",
        "local",
        "--admin-key",
        "none",
    ]
    with Server(folder, *flags, "--kv-offload-gib", 0.1, environment=SLOWED) as server:
        token_ids, logprobs = [], []
        for index, event in enumerate(server.complete(PROMPT, 150, stream=True)):
            if index == 3:
                (busy,) = (each["id"] for each in server.workers() if each["running"])
                assert server.call(f"/admin/workers/{busy}/drain", {})[0] < 300
            token_ids += event.choices[0].token_ids
            logprobs += event.choices[0].logprobs.token_logprobs
        wait_until(lambda: server.cluster()["cache_hit_tokens"]["peer"] >= 192, 10)
        expected, _ = answer(server, tokens=150, cache_salt="new")
        assert token_ids == expected[0] and logprobs == pytest.approx(expected[1], abs=1e-4)
