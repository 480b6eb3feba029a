"""Images in a whole server: tiny models for the APIs and the limits, and SmolVLM with its real weights."""

import base64
import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

import twinpool
from engine.models.files import fetch_description
from tests.end_to_end.test_examples import EXAMPLES, python
from tests.end_to_end.test_parallel import ALL_SHAPES, SLOWED, pools
from tests.support.images import SMOLVLM, VisionOracle, data_url, file_of, message, picture, save_seeing
from tests.support.server import Server

GREEDY = {"temperature": 0, "ignore_eos": True, "return_token_ids": True, "logprobs": True}
CHAT = "/v1/chat/completions"
TILES = "twinpool_encoded_tiles_total"


def chat(server, messages, max_tokens=4, **fields):
    status, reply = server.call(CHAT, {"messages": messages, "max_tokens": max_tokens} | GREEDY | fields)
    assert status == 200, reply
    return reply


def check_with_a_killed_worker(server, oracle, messages, role):
    token_ids, logprobs = [], []
    with server.open(CHAT, {"messages": messages, "max_tokens": 20, "stream": True} | GREEDY) as events:
        for line in (each for each in events if each.startswith(b"data: {")):
            (choice,) = json.loads(line[6:])["choices"]
            token_ids += choice.get("token_ids") or []
            logprobs += [each["logprob"] for each in (choice["logprobs"] or {}).get("content", ())]
            if len(token_ids) == 3:
                os.kill(server.workers(role)[0]["pid"], signal.SIGKILL)
    oracle.check_greedy(messages, oracle.inputs(messages)["input_ids"][0].tolist(), token_ids, logprobs)
    assert (len(token_ids), server.cluster()["resumes"]) == (20, 1)


@pytest.mark.xdist_group("images")
class TestTheApis:
    @pytest.fixture(scope="class")
    def files(self, tmp_path_factory):
        folder = tmp_path_factory.mktemp("pictures")
        with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as host:
            threading.Thread(target=host.serve_forever, daemon=True).start()
            yield folder, f"127.0.0.1:{host.server_port}"
            host.shutdown()

    @pytest.fixture(scope="class")
    def folder(self, tmp_path_factory):
        return save_seeing(tmp_path_factory.mktemp("seeing"), "Qwen3-VL")

    @pytest.fixture(scope="class")
    def server(self, folder, files):
        flags = ["--allowed-media-domains", files[1], "--limit-mm-per-prompt", '{"image": 12, "video": 0}']
        with Server(folder, "--max-model-len", 1024, "--speculative-tokens", 3, *flags) as server:
            yield server

    def test_requests_at_once_with_several_choices(self, server, folder):
        conversations = [[message(picture(seed), "and", picture(9, (70, 300)))] for seed in range(6)]
        with ThreadPoolExecutor(6) as pool:
            replies = list(pool.map(lambda each: chat(server, each, 16, n=2), conversations))
        oracle = VisionOracle(folder)
        for messages, reply in zip(conversations, replies, strict=True):
            for choice in reply["choices"]:
                oracle.check_reply(messages, reply | {"choices": [choice]})
        assert server.metrics()[TILES] == 7

    def test_messages_responses_and_tokenize_read_an_image_as_chat_does(self, server):
        image, limits = picture(10), {"temperature": 0, "structured_outputs": {"regex": "[a-z]{4}"}}
        reply = chat(server, [message("Look", image)], ignore_eos=False, **limits)
        text, tokens = reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]
        source = {
            "type": "base64",
            "media_type": "image/png",
            "data": base64.b64encode(file_of(image)).decode(),
        }
        turns = [
            {
                "role": "user",
                "content": [{"type": "text", "text": "Look"}, {"type": "image", "source": source}],
            }
        ]
        _, answer = server.call("/v1/messages", {"model": "", "messages": turns, "max_tokens": 4} | limits)
        assert answer["content"][0]["text"] == text
        assert server.call("/v1/messages/count_tokens", {"model": "", "messages": turns})[1] == {
            "input_tokens": tokens
        }
        parts = [
            {"type": "input_text", "text": "Look"},
            {"type": "input_image", "image_url": data_url(image)},
        ]
        body = {"input": [{"role": "user", "content": parts}], "max_output_tokens": 4} | limits
        assert server.call("/v1/responses", body)[1]["output"][0]["content"][0]["text"] == text
        assert server.call("/tokenize", {"messages": [message("Look", image)]})[1]["count"] == tokens

    @pytest.mark.parametrize("role", ["system", "assistant", "tool"])
    def test_an_image_in_any_turn_is_seen(self, server, role):
        call = {"id": "1", "function": {"name": "screenshot", "arguments": "{}"}}
        before = {
            "system": [],
            "assistant": [message("Draw")],
            "tool": [message("Look"), {"role": "assistant", "tool_calls": [call]}],
        }[role]
        first, second = (
            chat(server, [*before, message("Here", picture(seed), role=role), message("Well?")])
            for seed in (11, 12)
        )
        assert first["usage"]["prompt_tokens"] == second["usage"]["prompt_tokens"] > 40
        assert first["choices"][0]["logprobs"] != second["choices"][0]["logprobs"]

    def test_a_url_is_downloaded_each_time(self, server, folder, files):
        oracle = VisionOracle(folder)
        for seed in (13, 14):
            picture(seed).save(files[0] / "latest.png")
            reply = chat(server, [message([f"http://{files[1]}/latest.png"], "Now?")])
            oracle.check_reply([message(picture(seed), "Now?")], reply)

    @pytest.mark.parametrize(
        ("parts", "fields", "cause"),
        [
            ([picture(1), file_of(picture(2))[:400]], {}, "messages.1.content: image 2 is damaged"),
            ([b"GIF"], {}, "image 1 is not a JPEG, PNG, WebP or GIF"),
            ([picture(1, (1000, 2))], {}, "image 1 cannot be scaled for this model"),
            ([picture(1)] * 13, {}, "image 13 is past the limit of 12 images"),
            ([picture(1, (400, 400))] * 12, {}, "With image 11, the images alone have 1100 tokens"),
            ([["http://127.0.0.1:9/a.png"]], {}, "--allowed-media-domains does not list"),
            ([picture(1), "<|image_pad|>"], {}, "no text may hold the model's token <|image_pad|>"),
            ([picture(1)], {"truncate_prompt_tokens": 30}, "would cut an image"),
        ],
        ids=range(8),
    )
    def test_a_refusal_names_the_image(self, server, parts, fields, cause):
        status, reply = server.call(
            CHAT, {"messages": [message("Hi", role="system"), message(*parts)]} | fields
        )
        assert status == 400 and cause in reply["error"]["message"]

    @pytest.mark.parametrize("kind", ["input_audio", "audio_url", "video_url"])
    def test_audio_and_video_are_refused_by_name(self, server, kind):
        status, reply = server.call(
            CHAT, {"messages": [{"role": "user", "content": [{"type": kind, kind: {}}]}]}
        )
        assert status == 400 and f"{kind} parts are not supported" in reply["error"]["message"]

    def test_a_batch_file_and_the_python_api(self, server, folder, tmp_path):
        messages = [message(picture(15), "What?")]
        expected = chat(server, messages)["choices"][0]["token_ids"]
        body = {"messages": messages, "max_tokens": 4} | GREEDY
        (tmp_path / "in").write_text(
            json.dumps({"custom_id": "a", "method": "POST", "url": CHAT, "body": body})
        )
        python(
            "-m",
            "twinpool",
            "batch",
            tmp_path / "in",
            tmp_path / "out",
            "--model",
            folder,
            "--max-model-len",
            "512",
        )
        assert (
            json.loads((tmp_path / "out").read_text())["response"]["body"]["choices"][0]["token_ids"]
            == expected
        )
        messages[0]["content"][0] = {"type": "image", "image": picture(15)}
        with twinpool.start(folder, max_model_len=512) as llm:
            assert llm.generate(messages, max_tokens=4, temperature=0, ignore_eos=True).token_ids == expected


@pytest.mark.parametrize(
    ("family", "prefill", "decode"),
    [
        pytest.param("Qwen3-VL", (1, 2), (2, 1), marks=pytest.mark.xdist_group("seeing ranks")),
        pytest.param("Qwen3.5", (2, 1), (1, 1), marks=ALL_SHAPES),
        pytest.param("Gemma 3", (2, 2), (1, 1), marks=ALL_SHAPES),
        pytest.param("Gemma 4", (1, 2), (1, 1), marks=ALL_SHAPES),
    ],
)
def test_pools_of_several_ranks(tmp_path, family, prefill, decode):
    oracle, messages = (
        VisionOracle(save_seeing(tmp_path, family)),
        [message("A", picture(1), "B", picture(2))],
    )
    flags = ["--max-model-len", 512, "--chunked-prefill-size", 40, "--max-num-seqs", 4]
    with Server(tmp_path, *pools(prefill, decode), *flags, environment=SLOWED) as server:
        oracle.check_reply(messages, chat(server, messages))
        assert [
            each["encoded_tiles"] for each in (*server.workers("prefill"), *server.workers("decode"))
        ] == [2, 0]
        check_with_a_killed_worker(server, oracle, [message(picture(3), "C")], "decode")


@pytest.mark.xdist_group("SmolVLM with real weights")
def test_smolvlm_in_chunks_smaller_than_a_tile_handed_off_and_after_a_killed_worker():
    options = {"size": {"longest_edge": 1024}}  # Three tiles for a wide picture, and not thirteen.
    oracle, messages = (
        VisionOracle(fetch_description(SMOLVLM), **options),
        [message(picture(1, (400, 180)), "Describe it.")],
    )
    flags = ["--chunked-prefill-size", 48, "--mm-processor-kwargs", json.dumps(options)]
    with Server(SMOLVLM, *pools((1, 1), (1, 1)), *flags) as server:
        oracle.check_reply(messages, chat(server, messages, 8))
        assert (server.cluster()["kv_transfers"]["completed"], server.metrics()[TILES]) == (1, 3)
        check_with_a_killed_worker(server, oracle, messages, "decode")
        assert server.metrics()[TILES] == 3
        assert "circle" in python(EXAMPLES / "image.py", server.url).stdout.lower()
