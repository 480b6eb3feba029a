"""Two pools of local processes with tiny KV pools, under pressure and faults."""

import json
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.models import Oracle, save_tiny
from tests.support.server import Server, wait_until

POOLS = ["--mode", "disaggregated", "--launcher", "local"]
POOL_TOKENS = 256


def text(seed, length):
    return random.Random(seed).choices(range(259), k=length)


def check(server, oracle, prompt, max_tokens):
    (choice,) = server.complete(prompt, max_tokens).choices
    assert len(choice.token_ids) == max_tokens
    oracle.check_greedy(prompt, choice.token_ids, choice.logprobs.token_logprobs)


@pytest.fixture(scope="module")
def server(tiny_folder):
    limits = [
        "--max-batch-total-tokens",
        POOL_TOKENS,
        "--chunked-prefill-size",
        23,
        "--max-concurrent-requests",
        12,
        "--worker-timeout-s",
        300,
    ]
    with Server(tiny_folder, *POOLS, *limits) as server:
        yield server


def test_lengths_around_the_pool(server, tiny_oracle):
    assert "shrunk to fit the KV pool" in server.log
    for length, max_tokens in [(POOL_TOKENS - 1, 1), (POOL_TOKENS - 2, 2), (1, POOL_TOKENS - 1)]:
        check(server, tiny_oracle, text(length, length), max_tokens)
    for length, max_tokens in [(POOL_TOKENS - 1, 2), (POOL_TOKENS, 1), (POOL_TOKENS + 1, 1)]:
        with pytest.raises(
            openai.BadRequestError,
        ) as refused:
            server.complete(text(0, length), max_tokens)
        assert refused.value.code == "context_length_exceeded"
    check(server, tiny_oracle, text(0, 5), 5)


def test_final_lengths_several_times_the_decode_pool(server, tiny_oracle):
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda seed: check(server, tiny_oracle, text(seed, 20), 230), range(6)))
    assert server.workers("decode")[0]["preemptions"] > 0
    server.wait_until_clean()


def test_answers_are_unchanged_while_other_clients_abort(server, tiny_oracle):
    def abort(seed):
        rng = random.Random(seed)
        for _ in range(40):
            with server.send_raw({"prompt": text(rng.random(), rng.randint(50, 200)), "max_tokens": 50}):
                for _ in range(rng.randint(0, 6)):
                    server.health()

    with ThreadPoolExecutor(3) as pool:
        aborting = [pool.submit(abort, seed) for seed in range(3)]
        for seed in range(20):
            check(server, tiny_oracle, text(seed, 60), 20)
        assert [each.result() for each in aborting] == [None] * 3
    server.wait_until_clean()
    check(server, tiny_oracle, text(1, POOL_TOKENS - 2), 2)


def test_a_full_cluster_answers_429_before_reading_the_request(server):
    decode = server.workers("decode")[0]["pid"]
    os.kill(decode, signal.SIGSTOP)
    try:
        held = [
            server.send_raw({"prompt": text(n, 100), "max_tokens": 5, "ignore_eos": True}) for n in range(12)
        ]
        # With no grant, prefill holds what its pool takes and reads no more.
        wait_until(lambda: [server.workers()[0][name] for name in ("running", "waiting")] == [2, 10])
        with pytest.raises(openai.RateLimitError) as refused:
            server.complete("", 1)
        assert refused.value.response.headers["Retry-After"] == "1"
        for connection in held:
            connection.close()
    finally:
        os.kill(decode, signal.SIGCONT)
    server.wait_until_clean()


def test_a_window_crosses_and_an_expired_hold_costs_only_a_recompute(tmp_path):
    folder = save_tiny(tmp_path, "mistral", sliding_window=40)
    oracle, block_bytes = Oracle(folder), 16 * 2 * 2 * 2 * 16 * 4
    with Server(
        folder,
        *POOLS,
        "--max-batch-total-tokens",
        96,
        "--chunked-prefill-size",
        32,
        "--handoff-timeout-s",
        2,
        "--worker-timeout-s",
        300,
    ) as server:
        check(server, oracle, text(0, 400), 40)
        assert server.cluster()["kv_transfers"] == {"completed": 1, "failed": 0, "bytes": 3 * block_bytes}
        decode = server.workers("decode")[0]["pid"]
        os.kill(decode, signal.SIGSTOP)
        with ThreadPoolExecutor(1) as pool:
            answer = pool.submit(check, server, oracle, text(1, 200), 20)
            try:
                wait_until(lambda: server.cluster()["kv_transfers"]["failed"] == 1)
            finally:
                os.kill(decode, signal.SIGCONT)
            answer.result()
        server.wait_until_clean()


def test_two_requests_with_one_id_are_both_answered(server, tiny_oracle):
    def ask(seed):
        body = {
            "prompt": text(seed, 90),
            "max_tokens": 9,
            "temperature": 0,
            "ignore_eos": True,
            "logprobs": 0,
        }
        with server.open(
            "/v1/completions", body | {"return_token_ids": True}, **{"X-Request-Id": "same"}
        ) as reply:
            assert reply.headers["X-Request-Id"] == "same"
            (choice,) = json.load(reply)["choices"]
        tiny_oracle.check_greedy(text(seed, 90), choice["token_ids"], choice["logprobs"]["token_logprobs"])

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(ask, range(100, 108)))


def test_each_choice_takes_a_seat(server):
    status, reply = server.call("/v1/completions", {"prompt": "x", "n": 13})
    assert (status, reply["error"]["message"]) == (
        400,
        "The request has 13 choices, and the server takes 12 at once.",
    )
