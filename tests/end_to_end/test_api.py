"""SmolLM2 behind the official client, from one worker and from two pools of Ray actors."""

import json
import socket
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from tests.support.models import SMOL
from tests.support.server import Server, marked_processes, wait_until

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
STORY = "Once upon a time, in a village by the sea, there lived"
BLOCK_BYTES = 16 * 2 * 30 * 3 * 64 * 4
LIMITS = ["--dtype", "float32", "--max-model-len", 1024, "--max-num-batched-tokens", 50]
LAYOUTS = {"colocated": [], "1+1": ["--mode", "disaggregated"]}


@pytest.fixture(scope="module", params=["colocated", pytest.param("1+1", marks=pytest.mark.ray)])
def server(request, smol_folder, tmp_path_factory):
    cwd = tmp_path_factory.mktemp("cwd")
    for package in ("engine", "cluster"):
        (cwd / f"{package}.py").write_text("raise ImportError('a file of the user')")
    with Server(SMOL, *LIMITS, *LAYOUTS[request.param], cwd=cwd) as server:
        server.pools = request.param != "colocated"
        yield server
        server.press_ctrl_c()
        assert server.wait_until_gone() == 0
        assert "Traceback" not in server.log


@pytest.fixture(autouse=True)
def ends_clean(request):
    yield
    if "server" in request.fixturenames:
        server = request.getfixturevalue("server")
        server.wait_until_clean()
        assert server.cluster()["kv_transfers"]["failed"] == 0


def check_parity(server, oracle, tokenizer):
    """Returns how many bytes of KV the prompts have."""
    text = tokenizer.encode(f"{STORY} a keeper of lamps who counted ships. " * 8, True)
    prompts = [text[:length] for length in (1, 15, 16, 17, 50, 51, 101, 170)]
    with ThreadPoolExecutor(len(prompts)) as pool:
        replies = pool.map(lambda prompt: server.complete(prompt, 16, cache_salt=str(len(prompt))), prompts)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert len(reply.choices[0].token_ids) == 16
        oracle.check_greedy(prompt, reply.choices[0].token_ids, reply.choices[0].logprobs.token_logprobs)
    return sum(-(-len(prompt) // 16) for prompt in prompts) * BLOCK_BYTES


def test_greedy_tokens_and_logprobs_are_transformers(server, smol_oracle, smol_tokenizer):
    before = server.cluster()["kv_transfers"]
    size = check_parity(server, smol_oracle, smol_tokenizer)
    crossed = [server.cluster()["kv_transfers"][name] - before[name] for name in ("completed", "bytes")]
    assert crossed == ([8, size] if server.pools else [0, 0])


@pytest.mark.ray
def test_two_workers_in_each_pool(smol_folder, smol_oracle, smol_tokenizer):
    """A decode worker never reads a prompt, so its tokens are right only if the KV crossed."""
    with Server(
        SMOL, *LIMITS, "--mode", "disaggregated", "--prefill-workers", 2, "--decode-workers", 2
    ) as server:
        assert [each["role"] for each in server.workers()] == ["prefill", "prefill", "decode", "decode"]
        processes = [psutil.Process(each["pid"]) for each in server.workers()]
        assert all(each.name().startswith("ray::") for each in processes)
        size = check_parity(server, smol_oracle, smol_tokenizer)
        assert server.cluster()["kv_transfers"] == {"completed": 8, "failed": 0, "bytes": size}
        server.wait_until_clean()
        server.process.terminate()
        assert server.wait_until_gone() == 0


def test_chat(server):
    before = server.cluster()["kv_transfers"]["completed"]
    reply = server.client.chat.completions.create(
        model=SMOL, messages=QUESTION, temperature=0, logprobs=True, top_logprobs=2
    )
    (choice,) = reply.choices
    assert (choice.message.role, choice.message.content) == ("assistant", "The capital of France is Paris.")
    assert (reply.object, choice.finish_reason) == ("chat.completion", "stop")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (37, 8, 45)
    first = choice.logprobs.content[0]
    assert (first.token, bytes(first.bytes), len(first.top_logprobs)) == ("The", b"The", 2)
    assert first.logprob == first.top_logprobs[0].logprob
    assert server.cluster()["kv_transfers"]["completed"] - before == server.pools


@pytest.mark.parametrize("include_usage", [False, True])
def test_streamed_chat(server, include_usage):
    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    chunks = list(
        server.client.chat.completions.create(
            model=SMOL, messages=parts, temperature=0, max_completion_tokens=4, stream=True, stop=None,
            stream_options={"include_usage": include_usage},
            extra_body={"repetition_penalty": 1.0, "anything": 1},
        )
    )  # fmt: skip
    assert {(chunk.object, chunk.id) for chunk in chunks} == {("chat.completion.chunk", chunks[0].id)}
    if include_usage:
        assert (last := chunks.pop()).choices == [] and last.usage.completion_tokens == 4
    assert [
        (c.choices[0].delta.role, c.choices[0].delta.content, c.choices[0].finish_reason, c.usage)
        for c in chunks
    ] == [
        ("assistant", "The", None, None),
        (None, " capital", None, None),
        (None, " of", None, None),
        (None, " France", "length", None),
    ]


def test_events_are_whole_and_end_with_done(server):
    body = json.dumps({"prompt": [STORY], "max_tokens": 3, "stream": True, "ignore_eos": True}).encode()
    with urllib.request.urlopen(f"{server.url}/v1/completions", body) as response:
        assert response.headers["Content-Type"] == "text/event-stream"
        *events, done, rest = response.read().split(b"\n\n")
    assert (len(events), done, rest) == (3, b"data: [DONE]", b"")
    assert all(json.loads(event.removeprefix(b"data: "))["object"] == "text_completion" for event in events)


def test_one_two_and_three_tokens_are_prefixes_of_each_other(server):
    one, two, three = (server.tokens(STORY, count) for count in (1, 2, 3))
    assert (one, two, len(three)) == (three[:1], three[:2], 3)


def test_the_first_token_ends_the_answer(server, smol_tokenizer):
    answered = smol_tokenizer.render_chat(QUESTION) + "The capital of France is Paris."
    first = server.complete(STORY, 1).choices[0].text
    for reply in (server.complete(answered, 9, ignore_eos=False), server.complete(STORY, 9, stop=first)):
        (choice,) = reply.choices
        assert (choice.text, choice.finish_reason, reply.usage.completion_tokens) == ("", "stop", 1)
    assert len(server.tokens(answered, 9)) == 9


def test_stop_strings_cut_inside_tokens_and_near_misses_are_released(server):
    text = server.complete(STORY, 12).choices[0].text
    inside = text[4:14]
    for stop, expected, reason in [
        (inside, text[: text.index(inside)], "stop"),
        (text[-5:] + "§", text, "length"),
    ]:
        chunks = [chunk.choices[0] for chunk in server.complete(STORY, 12, stream=True, stop=["§§", stop])]
        assert ("".join(each.text for each in chunks), chunks[-1].finish_reason) == (expected, reason)


def test_a_stream_that_ends_inside_a_character_equals_the_whole_text(server):
    texts = []
    for count in range(1, 5):
        texts.append(server.complete("🎉🎉🎉", count).choices[0].text)
        assert "".join(c.choices[0].text for c in server.complete("🎉🎉🎉", count, stream=True)) == texts[-1]
    assert any(text.endswith("\ufffd") for text in texts) and "🎉" in texts


SEEDED = {}


def test_a_seed_gives_the_same_answer_in_every_mode(server):
    def answer(seed):
        return server.tokens(STORY, 12, temperature=1, top_p=0.95, top_k=100, seed=seed)

    assert answer(-7) == answer(-7) == SEEDED.setdefault(-7, answer(-7))
    assert answer(8) != answer(-7) and answer(None) != answer(None)


def test_a_repeated_prompt_is_cached_and_does_not_cross_again(server):
    prompt = list(range(1000, 1100))
    cold = server.complete(prompt, 4)
    before = server.cluster()["kv_transfers"]["bytes"]
    warm = server.complete(prompt, 4)
    assert server.cluster()["kv_transfers"]["bytes"] - before == BLOCK_BYTES * server.pools
    salted = server.complete(prompt, 4, cache_salt="tenant")
    assert [each.usage.prompt_tokens_details.cached_tokens for each in (cold, warm, salted)] == [0, 96, 0]
    assert cold.choices == warm.choices == salted.choices


def test_models_health_and_cluster(server):
    (model,) = server.client.models.list().data
    assert (model.id, model.root, model.max_model_len) == (SMOL, SMOL, 1024)
    assert server.client.models.retrieve(SMOL).id == SMOL and server.health() == 200
    assert server.cluster()["mode"] == ("disaggregated" if server.pools else "colocated")
    assert server.pools or "the workers are on one node" in server.log
    for worker in server.workers():
        assert (worker["state"], worker["device"]) == ("ready", "cpu") and worker["kv_blocks_total"] >= 64
        assert psutil.Process(worker["pid"]).name().startswith("ray::") == server.pools


def test_every_socket_is_on_loopback(server):
    processes = marked_processes(server.mark)
    assert {each["pid"] for each in server.workers()} < {each.pid for each in processes}
    hosts = {
        each.laddr.ip
        for process in processes
        for each in process.net_connections()
        if each.status == "LISTEN"
    }
    assert hosts <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


FLOATS, INTEGERS = ["temperature", "top_p"], ["max_tokens", "top_k", "seed", "logprobs", "priority"]
BAD_COMPLETIONS = [
    *(
        ({"prompt": prompt}, "prompt")
        for prompt in ["", [], [[]], None, 5, [1, "a"], [True], [1.5], ["a", "b"]]
    ),
    *(({"prompt": [1, token_id]}, "prompt") for token_id in (-1, 49152, 2**63)),
    *(({name: value}, name) for name in FLOATS for value in (float("nan"), float("inf"), -1, "1")),
    *(({name: value}, name) for name in INTEGERS for value in (2**64, 0.01)),
    *(
        ({name: value}, name)
        for name, value in [("max_tokens", 0), ("max_tokens", -1), ("max_tokens", 1024), ("logprobs", -1)]
    ),
    *(
        ({name: value}, name)
        for name, value in [
            ("n", 2),
            ("echo", True),
            ("frequency_penalty", 1),
            ("stop", ["a"] * 65),
            ("stop", 5),
        ]
    ),
    ({"prompt": [1] * 1024}, "prompt"),
    ({"prompt": "word " * 2000}, "prompt"),
    ({"prompt": "x" * 10_000_000}, "prompt"),
]
BAD_CHATS = [
    ({"messages": []}, "messages"),
    ({"messages": "hi"}, "messages"),
    ({"messages": [{"role": "wizard", "content": "x"}]}, "messages.0.role"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages.0.content"),
    ({"top_logprobs": 2}, "top_logprobs"),
    ({"tools": [{"type": "function"}]}, "tools"),
    ({"response_format": {"type": "json_object"}}, "response_format"),
]


@pytest.mark.parametrize("stream", [False, True])
def test_bad_requests_get_400_and_leave_a_healthy_stream_alone(server, stream):
    expected = server.tokens(STORY, 40)
    healthy = server.complete(STORY, 40, stream=True)
    for route, good, cases in [
        ("completions", {"prompt": "x"}, BAD_COMPLETIONS),
        ("chat/completions", {"messages": QUESTION}, BAD_CHATS),
    ]:
        for change, param in cases:
            status, reply = server.call(f"/v1/{route}", good | change | {"stream": stream})
            assert (status, reply["error"]["param"]) == (400, param), reply
            assert reply["error"].keys() == {"message", "type", "param", "code"}
    assert [chunk.choices[0].token_ids[0] for chunk in healthy] == expected


def test_other_refusals_have_the_same_shape(server):
    for body in (b"{", b"[]", b"", b"\xff", b'{"prompt": "\\ud800"}', b'{"prompt": ' + b"[" * 100_000):
        status, reply = server.call("/v1/completions", body)
        assert (status, reply["error"]["type"]) == (400, "invalid_request_error")
    assert [server.call(path)[0] for path in ("/v1/nothing", "/v1/completions")] == [404, 405]
    with pytest.raises(openai.NotFoundError, match="'other' is not served here"):
        server.client.completions.create(model="other", prompt="x", stream=True)
    with pytest.raises(openai.BadRequestError, match="1024 tokens, and the limit is 1023"):
        server.complete([1] * 1024, 1)


def test_a_body_over_the_limit_is_refused_before_it_is_sent(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 16777217\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_tiny_values_act_as_their_limit(server):
    greedy = server.tokens(STORY, 5)
    assert (
        server.tokens(STORY, 5, temperature=1e-40)
        == server.tokens(STORY, 5, temperature=1, top_p=1e-40)
        == greedy
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt_tokens", [5, 900], ids=["decoding", "reading"])
def test_a_client_that_leaves_cancels_its_request(server, stream, prompt_tokens):
    prompt = [2000 + stream] * prompt_tokens
    body = {
        "prompt": prompt,
        "max_tokens": 1024 - prompt_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": stream,
    }
    with server.send_raw(body):
        wait_until(lambda: server.workers()[-1]["kv_blocks_in_use"] >= 2)
    most = 0

    def stopped():
        nonlocal most
        most = max(most, in_use := sum(each["kv_blocks_in_use"] for each in server.workers()))
        return not in_use

    wait_until(stopped)
    if prompt_tokens == 5:
        assert most < 10
    else:
        with server.complete(prompt, 1, stream=True, stream_options={"include_usage": True}) as again:
            assert list(again)[-1].usage.prompt_tokens_details.cached_tokens < 800
