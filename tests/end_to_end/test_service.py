"""What an operator has: tenants, traces, alerts, and the means to find a slow request."""

import json
import os
import re
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import pytest

from tests.support.browser import open_browser
from tests.support.chart import render
from tests.support.collector import Collector, attributes
from tests.support.models import Oracle, edit_config, edit_weights
from tests.support.needs import needs_programs
from tests.support.server import Api, Server, wait_until
from twinpool.observability.tracing import Tracing
from twinpool.serving.admission import RequestContext

TEXT = "/v1/completions"
TENANTS = """
tenants:
  chat: {keys: [chat, chat-too], highest_priority: -1}
  flood: {keys: flood}
  narrow: {keys: narrow, max_concurrent_requests: 1}
  metered: {keys: metered, tokens_per_minute: 60}
"""
TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"

pytestmark = pytest.mark.xdist_group("service")


@pytest.fixture(scope="module")
def collector():
    with closing(Collector()) as collector:
        yield collector


@pytest.fixture(scope="module")
def pools(tiny_folder, collector, tmp_path_factory):
    """Two pools whose steps take 10 ms and prefill 16 tokens, so that a prompt of 400 misses the TTFT SLO."""
    (file := tmp_path_factory.mktemp("tenants") / "tenants.yaml").write_text(TENANTS)
    flags = ["--mode", "disaggregated", "--launcher", "local", "--chunked-prefill-size", 16]
    flags += ["--max-batch-prefill-tokens", 16, "--ttft-slo-ms", 200, "--no-early-refusal"]
    flags += ["--tenants-file", file, "--admin-key", "boss"]
    flags += ["--otlp-traces-endpoint", f"127.0.0.1:{collector.grpc_port}"]
    path = os.pathsep.join(
        [str(Path(__file__).parents[1] / "support/faulty"), str(Path(__file__).parents[2])]
    )
    environment = {"PYTHONPATH": path, "OTEL_BSP_SCHEDULE_DELAY": "100"}
    with Server(tiny_folder, *flags, key="chat", environment=environment) as server:
        server.tenants_file = file
        yield server
        assert "Traceback" not in server.log


def log_line(server, request_id):
    return wait_until(lambda: re.search(f"request id={request_id} .*", server.log), 10)[0]


def test_a_tenant_passes_the_queue_of_another_that_cannot_raise_its_own_priority(pools):
    flood, ended = Api(pools.port, "flood"), []

    def ask(api, number, **more):
        api.tokens([number] * 200, 2, **more)
        ended.append(api.key)

    with ThreadPoolExecutor(20) as threads:
        asked = [threads.submit(ask, flood, 10 + number, priority=-100) for number in range(20)]
        wait_until(lambda: pools.metrics()["vllm:num_requests_waiting"] + len(ended) >= 18)
        queued = 20 - len(ended)
        ask(pools, 9)
        passed = 21 - len(ended)
        [each.result() for each in asked]
    assert passed >= queued / 2 > 0


def test_limits_refuse_with_the_reason_and_usage_is_counted(pools):
    narrow, metered = Api(pools.port, "narrow"), Api(pools.port, "metered")
    with narrow.complete([5], 500, stream=True) as stream:
        next(stream)
        status, body = narrow.call(TEXT, {"prompt": [5]}, **{"X-Request-Id": "second"})
    assert (status, body["error"]["code"]) == (429, "rate_limit_exceeded")
    assert re.search(
        'tenant=narrow .* reason="The tenant narrow is at its limit of 1 ', log_line(pools, "second")
    )

    assert len(metered.tokens([5] * 100, 20)) == 20
    with metered.open(TEXT, {"prompt": [5]}) as response:
        assert response.status == 429 and 30 < int(response.headers["Retry-After"]) <= 60
    metrics = pools.metrics()
    assert metrics['twinpool_tenant_tokens_total{kind="prompt",tenant="metered"}'] == 100
    assert metrics['twinpool_tenant_tokens_total{kind="completion",tenant="metered"}'] == 20
    assert metrics['twinpool_tenant_requests_total{status="429",tenant="metered"}'] == 1
    assert metrics['twinpool_worker_generated_tokens_total{worker="decode-0"}'] >= 19


def test_a_new_key_works_without_a_restart_and_has_its_tenants_cache(pools):
    def cached(key):
        return Api(pools.port, key).complete([7] * 100, 1).usage.prompt_tokens_details.cached_tokens

    assert (cached("chat"), cached("flood")) == (0, 0)
    pools.tenants_file.write_text(TENANTS.replace("chat-too", "rotated"))
    wait_until(lambda: Api(pools.port, "chat-too").call("/v1/models")[0] == 401, 10)
    assert cached("rotated") == 96


def test_every_refusal_is_logged_on_one_line_with_its_reason_and_no_text_of_the_prompt(pools):
    for name, key, path, body, reason in [
        ("unknown", "chat", "/v1/embeddings%0Aforged", {}, r"status=404 .*POST /v1/embeddings\\nforged"),
        ("keyless", "wrong", TEXT, {}, "status=401 .*missing or wrong"),
        ("unallowed", "chat", "/admin/workers", b"", "status=403 .*needs an admin key"),
        ("long", "chat", TEXT, {"prompt": [5] * 600}, "status=400 .*maximum context length"),
        ("grammar", "chat", TEXT, {"prompt": [5], "guided_regex": "private("}, "cannot be enforced"),
    ]:
        Api(pools.port, key).call(path, body, **{"X-Request-Id": name})
        assert re.search(reason, log_line(pools, name)) and pools.log.count(f"id={name} ") == 1
    assert "private" not in pools.log


def test_a_request_is_found_by_either_id_and_only_by_its_tenant_or_an_admin(pools):
    reply = pools.call(TEXT, {"prompt": [5], "max_tokens": 2}, **{"X-Request-Id": "mine"})[1]
    for key, status in (("chat", 200), ("boss", 200), ("flood", 404)):
        api = Api(pools.port, key)
        assert [api.call(f"/v1/requests/{each}")[0] for each in ("mine", reply["id"])] == [status] * 2
        listed = [each["id"] for each in api.call("/v1/requests")[1]["requests"]]
        assert ("mine" in listed) == (status == 200)
    assert pools.call("/v1/requests?kind=other")[0] == 400


def test_a_request_that_is_handed_off_and_resumed_is_one_trace(pools, collector):
    body = {"prompt": [6] * 50, "max_tokens": 200, "ignore_eos": True, "stream": True}
    with pools.open(TEXT, body, traceparent=f"00-{TRACE}-{PARENT}-01") as response:
        for _ in range(10):
            response.readline()
        os.kill(pools.workers("decode")[0]["pid"], signal.SIGKILL)
        response.read()
    wait_until(lambda: any(span.name == TEXT for span in collector.trace(TRACE)), 20)
    *stages, root = collector.trace(TRACE)
    assert root.parent_span_id.hex() == PARENT and collector.services == {"twinpool"}
    assert (
        attributes(root)["gen_ai.usage.output_tokens"] == 200
        and attributes(root)["twinpool.tenant"] == "chat"
    )
    assert [(span.name, attributes(span)["twinpool.worker"]) for span in stages] == [
        ("queue", "prefill-0"), ("prefill", "prefill-0"), ("transfer", "decode-0"), ("decode", "decode-0"),
        ("queue", "prefill-0"), ("prefill", "prefill-0"), ("decode", "prefill-0"),
    ]  # fmt: skip
    assert attributes(stages[3])["twinpool.interrupted_by"] == "death"
    assert {span.parent_span_id for span in stages} == {root.span_id}
    assert all(one.end_time_unix_nano == then.start_time_unix_nano for one, then in pairwise(stages))
    assert root.start_time_unix_nano <= stages[0].start_time_unix_nano
    assert stages[-1].end_time_unix_nano <= root.end_time_unix_nano < time.time_ns()
    assert pools.call("/v1/cluster/history")[1]["deaths"][0]["worker"] == "decode-0"


def test_traces_also_go_over_http_and_follow_the_callers_sampling(collector):
    with closing(Tracing(f"http://127.0.0.1:{collector.http_port}/v1/traces", None, "model")) as tracing:
        for name, parent in (
            ("kept", "1" * 32 + f"-{PARENT}-01"),
            ("dropped", "2" * 32 + f"-{PARENT}-00"),
            ("new", "x"),
        ):
            call = RequestContext.of_headers(name, {"traceparent": f"00-{parent}"})
            call.ended_s = time.monotonic()
            tracing.record(call)
    assert {"kept", "dropped", "new"} & {span.name for span in collector.spans} == {"kept", "new"}


@needs_programs("chromedriver")
def test_a_slow_request_is_found_and_explained_from_the_dashboard_alone(pools):
    def text(selector):
        return browser.execute_script("return document.querySelector(arguments[0]).innerText", selector)

    reply = Api(pools.port, "flood").call(
        TEXT, {"prompt": [8] * 480, "max_tokens": 3}, **{"X-Request-Id": "crawl"}
    )[1]
    pools.call("/%3Cimg%20src=x%3E")
    with open_browser() as browser:
        browser.get(f"{pools.url}/dashboard")
        wait_until((box := browser.find_element(value="key")).is_displayed)
        box.send_keys("boss\n")
        wait_until((slow := browser.find_element("css selector", "[value=slow]")).is_displayed)
        slow.click()
        wait_until(lambda: "crawl\tflood\t200\t480" in text("#requests"))
        browser.execute_script("document.querySelector('#requests [value=crawl]').click()")
        wait_until(lambda: "went to the prefill of 480 tokens on prefill-0" in text("#request"))
        assert "against an SLO of 200 ms" in text("#request") and "queue on prefill-0" in text("#request")
        for asked, shown in (("nothing", "No request 'nothing'"), (reply["id"], "crawl")):
            (box := browser.find_element(value="find")).clear(), box.send_keys(f"{asked}\n")
            wait_until(lambda: shown in text("#request"))  # noqa: B023
        browser.find_element("css selector", "[value=refused]").click()
        wait_until(lambda: "<img src=x>" in text("#requests") and "Waiting requests" in text("#hour"))
        assert not browser.find_elements("tag name", "img")
        assert [each for each in browser.get_log("browser") if each["source"] != "network"] == []
    samples = wait_until(lambda: pools.call("/v1/cluster/history")[1]["samples"], 20)
    assert all(0 <= each["cached_tokens"] <= each["prompt_tokens"] for each in samples)


@needs_programs("helm")
def test_the_alerts_ask_only_for_series_that_exist_and_each_is_in_the_runbook(pools):
    pools.tokens([5], 2)
    series = list(pools.metrics())
    runbook = (Path(__file__).parents[2] / "docs/runbook.md").read_text()
    (group,) = render({"prometheusRule": {"enabled": True}})["PrometheusRule", "demo-twinpool"]["spec"][
        "groups"
    ]
    for rule in group["rules"]:
        assert f"`{rule['alert']}`" in runbook
        for name, selector in re.findall(r"(\w+)\{(.*?)\}", rule["expr"]):
            own = [
                each
                for each in re.findall(r'\w+="[^"]*"', selector)
                if not each.startswith(("namespace", "job"))
            ]
            assert any(
                each.startswith(name + "{") or each == name
                for each in series
                if all(label in each for label in own)
            ), json.dumps(rule)


def test_a_rolling_update_fails_no_request_mixes_no_kv_and_goes_back_from_weights_that_do_not_start(
    pools, tiny_folder, tmp_path
):
    def update(folder):
        status, body = boss.call("/admin/weights", {"model": str(folder)})
        assert status == 200 and body["weights"]["update"] == "updating", body
        wait_until(lambda: boss.cluster()["weights"]["update"] in ("complete", "rolled_back"), 240)
        return boss.cluster()

    def keep_asking():
        while not over.is_set():
            answers.append(pools.complete(prompt, 1).choices[0].logprobs.token_logprobs[0])
            assert len(pools.tokens(prompt, 20)) == 20

    def logprob(folder):
        return pytest.approx(Oracle(folder).next_logits(prompt).log_softmax(-1).max().item(), abs=1e-3)

    boss, prompt, answers, over = Api(pools.port, "boss"), list(range(10, 110)), [], threading.Event()
    new, broken, other = (
        shutil.copytree(tiny_folder, tmp_path / name) for name in ("new", "broken", "other")
    )
    values = "model.layers.0.self_attn.v_proj.weight"
    edit_weights(new, lambda weights: weights | {values: -weights[values]})
    edit_weights(
        broken, lambda weights: {name: weights[name] for name in weights if name != "model.norm.weight"}
    )
    edit_config(other, rms_norm_eps=0.5)
    status, body = boss.call("/admin/weights", {"model": str(other)})
    assert status == 400 and "differs in its config" in body["error"]["message"]

    pools.wait_until_ready()
    with ThreadPoolExecutor(1) as threads:
        asking = threads.submit(keep_asking)
        try:
            wait_until(lambda: answers)
            updated, gone_back = update(new), update(broken)
        finally:
            over.set()
        asking.result()
    assert updated["weights"]["update"] == "complete" and "model.norm.weight" in gone_back["weights"]["error"]
    assert [each["revision"] for each in updated["workers"] + gone_back["workers"]] == [1] * 4
    before, after = logprob(tiny_folder), logprob(new)
    assert answers[0] == before != answers[-1] and all(each in (before, after) for each in answers)
    pools.wait_until_ready()
    choice = pools.complete(prompt, 20).choices[0]
    Oracle(new).check_greedy(prompt, choice.token_ids, choice.logprobs.token_logprobs)
