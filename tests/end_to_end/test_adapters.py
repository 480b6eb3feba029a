"""LoRA adapters on a quantised checkpoint, in a whole server whose pools differ in shape."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.end_to_end.test_parallel import ALL_SHAPES, LIMITS, SLOWED, pools
from tests.support.adapters import save_adapter
from tests.support.models import Oracle, save_tiny
from tests.support.quantized import SIZES, quantize_folder
from tests.support.server import Server

PROMPT = list(range(5, 60))
ADMIN = {"Authorization": "Bearer admin"}

pytestmark = pytest.mark.xdist_group("adapters")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def oracles(root):
    twin = save_tiny(root / "base", **SIZES)
    quantize_folder(twin, "awq")
    adapted = {name: save_adapter(root / name, twin, seed) for seed, name in enumerate(("sql", "chat"))}
    return adapted | {"base": Oracle(twin)}


@pytest.fixture(scope="module", params=[(1, 1), pytest.param((1, 2), marks=ALL_SHAPES)], ids=["TP1", "PP2"])
def server(request, root, oracles):
    flags = ["--lora-modules", f"sql={root / 'sql'}", "--max-loras", 2, "--admin-key", "admin"]
    flags += ["--served-model-name", "base", "--quantization", "awq", *pools((2, 1), request.param), *LIMITS]
    with Server(root / "base quantised", *flags, environment=SLOWED) as server:
        yield server


def ask(server, name, max_tokens=4, prompt=PROMPT, **more):
    extra = {"ignore_eos": True, "return_token_ids": True}
    return server.client.completions.create(
        model=name, prompt=prompt, max_tokens=max_tokens, temperature=0, logprobs=0, extra_body=extra, **more
    )


def check(oracle, replies, prompt=PROMPT):
    choices = [reply.choices[0] for reply in replies]
    token_ids = [each for choice in choices for each in choice.token_ids]
    oracle.check_greedy(
        prompt, token_ids, [each for choice in choices for each in choice.logprobs.token_logprobs]
    )


def load(server, name, path, **more):
    return server.call("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(path), **more}, **ADMIN)


def unload(server, name):
    return server.call("/v1/unload_lora_adapter", {"lora_name": name}, **ADMIN)


def test_a_request_names_its_adapter_and_shares_kv_with_no_other(server, oracles):
    for name, cached_tokens in (("base", 0), ("sql", 0), ("sql", 48), ("base", 48)):
        reply = ask(server, name)
        check(oracles[name], [reply])
        assert (reply.model, reply.usage.prompt_tokens_details.cached_tokens) == (name, cached_tokens)
    assert server.cluster()["kv_transfers"]["completed"] == 4
    parameters = {"adapter_id": "sql", "max_new_tokens": 3}
    answer = server.call("/generate", {"inputs": "Hello", "parameters": parameters})[1]["generated_text"]
    assert (
        answer
        == ask(server, "sql", 3, "Hello").choices[0].text
        != ask(server, "base", 3, "Hello").choices[0].text
    )


def test_adapters_are_listed(server, root):
    cards = server.call("/v1/models")[1]["data"]
    assert [(card["id"], card.get("parent")) for card in cards] == [("base", None), ("sql", "base")]
    assert server.call("/v1/models/sql")[1]["root"] == str(root / "sql")
    labels = 'max_lora="2",running_lora_adapters="sql",waiting_lora_adapters=""'
    assert server.metrics()[f"vllm:lora_requests_info{{{labels}}}"] > 0


def test_a_refused_adapter_harms_no_stream(server, root, oracles):
    damaged = shutil.copytree(root / "chat", root / "damaged", dirs_exist_ok=True)
    (damaged / "adapter_model.safetensors").write_bytes(b"\x08" + bytes(40))
    stream = ask(server, "sql", 40, stream=True)
    events = [next(stream)]
    for name, path, status, cause in (
        ("new", damaged, 400, "cannot read adapter_model.safetensors"),
        ("new", root / "base", 400, "cannot read adapter_config.json"),
        ("sql", root / "chat", 409, "already served"),
        ("base", root / "chat", 400, "also the base model's"),
        ("a,b", root / "chat", 400, "lora_name"),
    ):
        answer = load(server, name, path)
        assert answer[0] == status and cause in answer[1]["error"]["message"]
    assert (
        server.call("/v1/load_lora_adapter", {"lora_name": "new", "lora_path": str(root / "chat")})[0] == 403
    )
    assert unload(server, "new")[0] == 404
    check(oracles["sql"], [*events, *stream])


def test_adapters_come_and_go_under_streams_and_outlive_their_files_and_a_worker(server, root, oracles):
    copy = shutil.copytree(root / "chat", root / "copy")
    assert load(server, "chat", copy)[1]["adapters"] == ["sql", "chat"]
    shutil.rmtree(copy)
    with ThreadPoolExecutor() as threads:
        for name, reply in zip(
            oracles, threads.map(lambda name: ask(server, name, 20), oracles), strict=True
        ):
            check(oracles[name], [reply])

    stream = ask(server, "chat", 100, stream=True)
    events = [next(stream) for _ in range(3)]
    os.kill(server.workers("decode")[0]["pid"], signal.SIGKILL)
    assert unload(server, "chat")[1]["adapters"] == ["sql"]
    assert server.call("/v1/completions", {"model": "chat", "prompt": "x"})[0] == 404
    assert "keeps its slot" in load(server, "other", root / "sql")[1]["error"]["message"]
    check(oracles["chat"], [*events, *stream])
    assert server.cluster()["resumes"] == 1

    server.wait_until_ready(restarts=1)
    check(oracles["sql"], [ask(server, "sql")])
    assert load(server, "sql", root / "chat", load_inplace=True)[0] == 200
    check(oracles["chat"], [ask(server, "sql")])
    server.wait_until_clean()
