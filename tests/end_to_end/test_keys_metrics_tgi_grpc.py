"""Keys, logs, metrics, TGI's routes and gRPC."""

import json
import re
import socket
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError

from tests.support.models import SMOL
from tests.support.server import Api, wait_until
from tests.support.smol import KEYS, QUESTION, STORY
from twinpool.rpc import twinpool_pb2 as proto
from twinpool.rpc.twinpool_pb2_grpc import TwinpoolStub

ROOT = Path(__file__).parents[2]
KEY = (("authorization", f"Bearer {KEYS[0]}"),)


def test_the_key_guards_every_route_but_six(server):
    paths, stranger = server.call("/openapi.json")[1]["paths"], Api(server.port, "first-ke")
    answers = {}
    for path, methods in {**paths, "/nothing": {"get"}, "/health/": {"get"}}.items():
        with stranger.open(
            path.replace("{", "").replace("}", ""), {} if "post" in methods else None
        ) as response:
            answers[path] = response.status
    assert {path for path, status in answers.items() if status != 401} == {
        "/health",
        "/ping",
        "/metrics",
        "/dashboard",
        "/docs",
        "/openapi.json",
    }
    assert len(answers) == 34 and server.call("/v1/models", Authorization=f"bearer {KEYS[1]}")[0] == 200


def test_a_request_has_one_line_in_the_log_and_none_of_its_text(server):
    body = {"prompt": "Zanzibar secret", "max_tokens": 3, "ignore_eos": True}
    with server.open("/v1/completions", body, **{"X-Request-Id": "mine-1"}) as response:
        assert response.headers["X-Request-Id"] == "mine-1"
    with server.open("/v1/completions", body | {"n": "Zanzibar"}, **{"X-Request-Id": 'a" b=c'}) as response:
        assert response.headers["X-Request-Id"].isalnum()
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(b"Zanzibar is no request\r\n\r\n")
        assert b" 400 " in connection.recv(100)
    (line,) = wait_until(lambda: [json.loads(each) for each in server.log.splitlines() if "mine-1" in each])
    assert line.items() >= {"status": 200, "prompt_tokens": 4, "completion_tokens": 3, "resumes": 0}.items()
    assert line["workers"] == ("prefill-0,decode-0" if server.pools else "colocated-0")
    assert 0 < line["ttft_ms"] < line["total_ms"]
    assert not any(text in server.log for text in ("Zanzibar", *KEYS))


def test_metrics_count_what_happened(server):
    prompt = list(range(3000, 3040))
    server.complete(prompt, 1)
    before = server.metrics()
    server.complete(prompt, 5)
    changed = server.metrics() - before
    decode, prefill = ("decode", "prefill") if server.pools else ("colocated", "colocated")
    expected = {
        'twinpool_requests_total{route="/v1/completions",status="200"}': 1,
        "twinpool_prompt_tokens_total": 40,
        "twinpool_prefix_cache_hit_tokens_total": 32,
        f'twinpool_generated_tokens_total{{role="{prefill}"}}': 1,
        f'twinpool_generated_tokens_total{{role="{decode}"}}': 5 - server.pools,
        "twinpool_token_gap_seconds_count": 4,
        'twinpool_token_gap_seconds_bucket{le="+Inf"}': 4,
        "gen_ai_server_time_to_first_token_seconds_count": 1,
        'twinpool_stage_seconds_count{stage="prefill"}': 1,
        'twinpool_stage_seconds_count{stage="transfer"}': server.pools,
        'twinpool_kv_transfers_total{outcome="completed"}': server.pools,
        "twinpool_slo_requests_total": 1,
    }
    assert {series: changed[series] for series in expected} == expected
    stages = sum(changed[f'twinpool_stage_seconds_sum{{stage="{stage}"}}'] for stage in ("queue", "prefill"))
    assert 0 < stages <= changed["gen_ai_server_time_to_first_token_seconds_sum"]
    with server.complete(prompt, 900, stream=True) as stream:
        next(stream), next(stream)
        gauges = [
            server.metrics()[f"vllm:{name}"] for name in ("num_requests_running", "num_requests_waiting")
        ]
        assert gauges == [1, 0] and 0 < server.metrics()["vllm:kv_cache_usage_perc"] < 1


def test_the_hubs_client_speaks_to_the_tgi_routes(server, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    client, expected = InferenceClient(server.url, token=KEYS[0]), server.complete(STORY, 6).choices[0]
    before = server.cluster()["kv_transfers"]["completed"]
    whole = client.text_generation(
        STORY, max_new_tokens=6, details=True, decoder_input_details=True, top_n_tokens=2
    )
    assert (whole.generated_text, whole.details.finish_reason) == (STORY + expected.text, "length")
    assert [each.logprob for each in whole.details.tokens] == expected.logprobs.token_logprobs
    assert len(whole.details.prefill) == 14 and len(whole.details.top_tokens[0]) == 2
    assert "".join(client.text_generation(STORY, max_new_tokens=6, stream=True)) == expected.text
    assert server.cluster()["kv_transfers"]["completed"] - before == 2 * server.pools
    stop = expected.logprobs.tokens[2]
    status, stopped = server.call(
        "/generate", {"inputs": STORY, "parameters": {"stop": [stop], "details": True}}
    )
    assert stopped["generated_text"].endswith(stop) and stopped["details"]["finish_reason"] == "stop_sequence"
    assert client.text_generation(
        "x",
        grammar={"type": "regex", "value": "[ab]{2}"},
        seed=2**64 - 1,
        do_sample=True,
        return_full_text=False,
    ) in {"aa", "ab", "ba", "bb"}
    assert (
        client.chat_completion(QUESTION, temperature=0, max_tokens=2).choices[0].message.content
        == "The capital"
    )
    with pytest.raises(ValidationError, match="typical_p is not supported"):
        client.text_generation(STORY, typical_p=0.5)
    with server.open("/generate_stream", {"inputs": STORY, "parameters": {"max_new_tokens": 6}}) as response:
        events = [json.loads(each.removeprefix(b"data: ")) for each in response.read().split(b"\n\n")[:-1]]
    assert [each["generated_text"] for each in events] == [None] * 5 + [expected.text]
    info = server.call("/info")[1]
    assert status == 200 and info.items() >= {"model_id": SMOL, "max_total_tokens": 1024}.items()
    assert (
        info["validation_workers"] >= 1 and info["max_client_batch_size"] >= 1
    )  # TGI's schema requires them.


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}") as channel:
        yield channel


def code_of(call, *arguments, **options):
    with pytest.raises(grpc.RpcError) as failed:
        call(*arguments, **options)
    return failed.value.code().name


def test_grpc_gives_what_http_does(server, channel):
    stub, fields = TwinpoolStub(channel), {"n": 2, "seed": -(2**62), "temperature": 1, "ignore_eos": True}
    expected = server.complete(STORY, 4, logit_bias={28: -100}, **fields)
    request = proto.GenerateRequest(prompt=STORY, max_tokens=4, logprobs=0, logit_bias={28: -100}, **fields)
    whole, stream = stub.Generate(request, metadata=KEY), list(stub.GenerateStream(request, metadata=KEY))
    for index, (own, other) in enumerate(zip(whole.choices, expected.choices, strict=True)):
        assert [token.logprob for token in own.tokens] == other.logprobs.token_logprobs
        streamed = "".join(each.choices[0].text for each in stream if each.choices[0].index == index)
        assert own.text == other.text == streamed and own.finish_reason == proto.FINISH_REASON_LENGTH
    assert [each.usage.completion_tokens for each in (whole, *stream)] == [8] + [0] * 7 + [8]
    shaped = proto.GenerateRequest(messages=QUESTION, structured_outputs={"choice": ["Lyon"]})
    assert stub.Generate(shaped, metadata=KEY).choices[0].text == "Lyon"


def test_grpc_has_the_same_key_and_limits_and_a_deadline_cancels(server, channel):
    generate, request = TwinpoolStub(channel).Generate, proto.GenerateRequest
    assert code_of(generate, request(prompt="x")) == "UNAUTHENTICATED"
    assert code_of(generate, request(prompt="x", model="other"), metadata=KEY) == "NOT_FOUND"
    assert code_of(generate, request(prompt="x" * (17 << 20)), metadata=KEY) == "RESOURCE_EXHAUSTED"
    for bad in (
        request(),
        request(token_ids=[-1]),
        request(prompt="x", top_p=float("nan")),
        request(prompt="x", max_tokens=1024),
    ):
        assert code_of(generate, bad, metadata=KEY) == "INVALID_ARGUMENT"
    series = 'twinpool_requests_total{route="/twinpool.v1.Twinpool/Generate",status="499"}'
    assert (
        code_of(generate, request(prompt="x", max_tokens=1000, ignore_eos=True), metadata=KEY, timeout=1)
        == "DEADLINE_EXCEEDED"
    )
    wait_until(lambda: server.metrics()[series] == 1)
    stream = TwinpoolStub(channel).GenerateStream(
        request(prompt="x", max_tokens=1000, ignore_eos=True), metadata=KEY
    )
    assert next(stream).choices and stream.cancel()


def test_grpc_health_is_open_and_reflection_needs_the_key(channel):
    check = health_pb2_grpc.HealthStub(channel).Check(
        health_pb2.HealthCheckRequest(service="twinpool.v1.Twinpool")
    )
    assert check.status == check.SERVING
    assert code_of(ProtoReflectionDescriptorDatabase(channel).get_services) == "UNAUTHENTICATED"

    class WithKey(grpc.StreamStreamClientInterceptor):
        def intercept_stream_stream(self, continuation, details, requests):
            return continuation(details._replace(metadata=KEY), requests)

    database = ProtoReflectionDescriptorDatabase(grpc.intercept_channel(channel, WithKey()))
    assert "twinpool.v1.Twinpool" in database.get_services()
    assert database.FindFileContainingSymbol("twinpool.v1.Twinpool").name == "twinpool/rpc/twinpool.proto"


def test_the_generated_grpc_code_is_current(tmp_path):
    outputs = [f"--{kind}_out={tmp_path}" for kind in ("python", "pyi", "grpc_python")]
    command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", *outputs, "twinpool/rpc/twinpool.proto"]
    subprocess.run(command, cwd=ROOT, check=True)
    written = list(tmp_path.rglob("*_pb2*"))
    assert len(written) == 3
    for file in written:
        assert file.read_text() == (ROOT / file.relative_to(tmp_path)).read_text(), "run `make proto`"


def test_the_dashboard_asks_only_for_series_and_labels_that_exist(server):
    server.complete("x", 2)
    labels = defaultdict(lambda: {"job", "instance"})
    for series in server.metrics():
        labels[series.split("{")[0]].update(re.findall(r'(\w+)="', series))
    for panel in json.loads((ROOT / "helm/dashboards/twinpool.json").read_text())["panels"]:
        for target in panel["targets"]:
            sums = re.findall(r"sum(?: by \((.*?)\))? \((?:rate\()?([\w:]+)\{", target["expr"])
            assert len(sums) == target["expr"].count("{") > 0
            for grouped, name in sums:
                assert name in labels and set(re.findall(r"\w+", grouped)) <= labels[name], target["expr"]
            assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= set(
                re.findall(r"\w+", sums[0][0])
            )
