"""Roles, size and refusals on real processes, and the ways to watch them."""

import json
import os
import random
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.support.browser import open_browser
from tests.support.server import Api, Server, wait_until

SLOWED = {"PYTHONPATH": str(Path(__file__).parents[1] / "support/faulty"), "STEP_S": "0.03"}
NAME = "<img src=x onerror=document.title=1>"
FLAGS = ["--launcher", "local", "--min-workers", 2, "--max-workers", 3, "--served-model-name", NAME]
TARGETS = ["--ttft-slo-ms", 800, "--itl-slo-ms", 30, "--chunked-prefill-size", 128]


@pytest.fixture(scope="module")
def auto(tiny_folder):
    keys = {"TWINPOOL_API_KEY": "user,other", "TWINPOOL_ADMIN_KEY": "boss"}
    with Server(tiny_folder, *FLAGS, *TARGETS, key="user", environment=SLOWED | keys) as server:
        yield server
        server.wait_until_clean()
        assert "Traceback" not in server.log


def twinpool(server, *arguments, key="boss"):
    environment = os.environ | {
        "TWINPOOL_URL": server.url,
        "TWINPOOL_API_KEY": key,
        "TWINPOOL_ADMIN_KEY": key,
    }
    done = subprocess.run(
        [sys.executable, "-m", "twinpool", *arguments], env=environment, capture_output=True, text=True
    )
    return done.stdout + done.stderr


def ask(server, oracle, length, max_tokens, id=""):
    """False if it is refused."""
    prompt = random.choices(range(3, 250), k=length)
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True, "logprobs": 0}
    status, answer = server.call("/v1/completions", body | {"return_token_ids": True}, **{"X-Request-Id": id})
    if status != 429:
        (choice,) = answer["choices"]
        assert len(choice["token_ids"]) == max_tokens
        oracle.check_greedy(prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"])
    return status != 429


def test_long_prompts_make_a_worker_change_role_under_running_streams(auto, tiny_oracle):
    done = threading.Event()

    def keep_asking(length, max_tokens):
        while not done.wait(0.05):
            ask(auto, tiny_oracle, length, max_tokens)

    assert auto.cluster()["mode"] == "colocated"
    with ThreadPoolExecutor(6) as pool:
        try:
            clients = [pool.submit(keep_asking, 5, 100) for _ in range(2)]
            wait_until(lambda: auto.cluster()["recent"]["requests"] >= 2)
            assert not auto.cluster()["role_changes"]
            clients += [pool.submit(keep_asking, 480, 2) for _ in range(4)]
            wait_until(
                lambda: auto.cluster()["kv_transfers"]["completed"] or any(c.done() for c in clients), 120
            )
        finally:
            done.set()
        for client in clients:
            client.result()
    cluster = auto.cluster()
    assert cluster["role_changes"][-1]["role"] == "prefill" and not cluster["kv_transfers"]["failed"]
    reason = cluster["role_changes"][-1]["reason"]
    assert reason.startswith(("prompts that would be slow", "pools can serve"))  # Whichever holds first.
    assert f"became prefill: {reason}" in twinpool(auto, "status", key="user")


def test_a_burst_is_refused_by_its_status_and_each_request_is_explained(auto, tiny_oracle):
    wait_until(lambda: ask(auto, tiny_oracle, 20, 3, id="a/b"))
    status, told = auto.call("/v1/requests/a/b")
    (choice,) = told["choices"]
    assert (status, told["status"], told["completion_tokens"]) == (200, 200, 3)
    assert choice["placement"]["predicted"]["ttft_ms"] > 0 and choice["actual"]["ttft_ms"] >= 30
    assert choice["placement"]["reason"] in twinpool(auto, "status", "--request", "a/b", key="user")
    assert Api(auto.port, "other").call("/v1/requests/a/b")[0] == 404

    def stream(id):
        time.sleep(id / 100)  # A new worker needs a few steps to learn that this test slows them.
        body = {"prompt": random.choices(range(3, 250), k=500), "max_tokens": 2, "stream": True}
        with auto.open("/v1/completions", body, **{"X-Request-Id": str(id)}) as response:
            return response.status, response.headers["Retry-After"], response.read()

    with ThreadPoolExecutor(60) as pool:
        answers = list(pool.map(stream, range(60)))
    assert {each[:2] for each in answers} == {(200, None), (429, "1")}
    assert not [text for status, _, text in answers if status == 200 and b'"error"' in text]
    refused = next(id for id, each in enumerate(answers) if each[0] == 429)
    assert json.loads(answers[refused][2])["error"]["code"] == "overloaded"
    assert auto.call(f"/v1/requests/{refused}")[1]["refusal"]["predicted"]["queue_ms"] > 80
    assert auto.metrics()["twinpool_early_refusals_total"] == auto.cluster()["refusals"] > 0


def test_an_operator_adds_re_roles_and_drains_under_a_stream(auto, tiny_oracle):
    assert "needs an admin key" in twinpool(auto, "worker", "add", key="user")
    assert "no worker 'x y'" in twinpool(auto, "worker", "drain", "x y")
    twinpool(auto, "worker", "add")  # The load may have done so already.
    assert "all 3 worker slot(s) are taken" in twinpool(auto, "worker", "add")
    wait_until(lambda: [each["state"] for each in auto.workers()] == ["ready"] * 3, 180)
    auto.wait_until_clean()
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(ask, auto, tiny_oracle, 5, 300, "long")
        wait_until(lambda: auto.call("/v1/requests/long")[1].get("completion_tokens", 0) > 2)
        writer = auto.call("/v1/requests/long")[1]["choices"][0]["placement"]["decode_on"]
        assert "prefill (pinned)" in twinpool(auto, "worker", "role", writer, "prefill")
        (pid,) = [each["pid"] for each in auto.workers() if each["id"] == writer]
        twinpool(auto, "worker", "drain", writer)
        assert answer.result()
    assert auto.call("/v1/requests/long")[1]["choices"][0]["resumes"] == 1
    wait_until(lambda: not psutil.pid_exists(pid))


@pytest.mark.skipif(
    not shutil.which("chromedriver") and not os.environ.get("CI"), reason="needs chromedriver"
)
def test_the_dashboard_asks_for_a_key_follows_the_cluster_and_keeps_text_as_text(auto, tiny_oracle):
    boss, (first, second) = (
        Api(auto.port, "boss"),
        [each["id"] for each in auto.workers() if each["state"] == "ready"][:2],
    )

    def text(selector):
        return browser.execute_script(
            "return document.querySelector(arguments[0])?.innerText ?? ''", selector
        )

    with open_browser() as browser:
        browser.get(f"{auto.url}/dashboard")
        for key, shown, expected in (("wrong", "#problem", "wrong"), ("user", "#summary", NAME)):
            wait_until((box := browser.find_element(value="key")).is_displayed)
            box.clear(), box.send_keys(f"{key}\n")
            wait_until(lambda: expected in text(shown))  # noqa: B023
        for worker_id, role in (
            (first, "prefill"),
            (second, "decode"),
            (first, "decode"),
            (second, "prefill"),
        ):
            assert boss.call(f"/admin/workers/{worker_id}/role/{role}", b"")[0] == 200
        wait_until(lambda: second in text("#prefill") and first in text("#decode"))
        wait_until(lambda: ask(auto, tiny_oracle, 20, 3) and "p90" in text("#latencies"))
        assert "an operator asked" in text("#changes") and "SLO 800 ms" in text("#latencies")
        assert browser.title == "Twinpool" and not browser.find_elements("tag name", "img")
        fetched = browser.execute_script("return performance.getEntriesByType('resource').map(e => e.name)")
        assert {each.removeprefix(f"{auto.url}/v1/") for each in fetched} == {
            "cluster",
            "cluster/history",
            "requests?kind=recent",
        }
        assert [each for each in browser.get_log("browser") if each["source"] != "network"] == []
