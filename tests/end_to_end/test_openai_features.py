"""Choices, logprobs, penalties, grammars and tools, the same from one worker as from two pools."""

import json
from collections import defaultdict

import jsonschema
import pytest

from tests.support.models import SMOL
from tests.support.server import wait_until
from tests.support.smol import QUESTION, STORY

CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}, "days": {"enum": [1, 2]}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "time"}},
]


def chat(server, messages=QUESTION, **fields):
    return server.client.chat.completions.create(model=SMOL, messages=messages, **{"temperature": 0} | fields)


def test_three_choices_of_two_prompts(server, alone):
    fields = {"n": 3, "seed": 5, "temperature": 1}
    before = server.cluster()["kv_transfers"]["completed"]
    whole = server.complete([STORY, "Two"], 4, **fields)
    assert server.cluster()["kv_transfers"]["completed"] - before == 6 * server.pools
    expected = [
        each for prompt in (STORY, "Two") for each in alone(prompt, max_tokens=4, ignore_eos=True, **fields)
    ]
    assert [(each.index, each.token_ids) for each in whole.choices] == list(enumerate(expected))
    assert len(set(map(tuple, expected))) == 6 and expected[0] == server.tokens(
        STORY, 4, seed=5, temperature=1
    )
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (14 + 1, 24)
    texts, finished = defaultdict(str), []
    for chunk in server.complete([STORY, "Two"], 4, stream=True, **fields):
        (choice,) = chunk.choices
        texts[choice.index] += choice.text
        finished += [choice.index] * bool(choice.finish_reason)
    assert texts == {each.index: each.text for each in whole.choices} and sorted(finished) == [*range(6)]


def test_leaving_midway_cancels_every_choice(server):
    before = server.metrics()['twinpool_requests_total{route="/v1/completions",status="499"}']
    with server.complete([STORY, "Two"], 900, stream=True, n=3) as stream:
        next(stream)
    wait_until(
        lambda: server.metrics()['twinpool_requests_total{route="/v1/completions",status="499"}'] > before
    )


def test_a_schema_a_penalty_and_a_seed_see_the_hand_off_token_once(server, alone):
    fields = {"structured_outputs": {"json": CITY}, "frequency_penalty": 2, "temperature": 1, "seed": 11}
    (choice,) = server.complete(STORY, 60, ignore_eos=False, **fields).choices
    assert [choice.token_ids] == alone(STORY, max_tokens=60, **fields)
    jsonschema.validate(json.loads(choice.text), CITY)
    fields = {"presence_penalty": 2, "frequency_penalty": 2, "repetition_penalty": 1.3, "temperature": 0}
    penalised = server.tokens("a a a a a a a a", 10, **fields)
    assert [penalised] == alone("a a a a a a a a", max_tokens=10, ignore_eos=True, **fields)
    assert penalised != server.tokens("a a a a a a a a", 10)


def test_echo_gives_the_prompts_logprobs_cold_and_warm(server, smol_oracle, smol_tokenizer):
    prompt = smol_tokenizer.encode(f"{STORY} a tinker who mended nets. " * 6, True)  # Three chunks.
    cold, warm = (server.complete(prompt, 2, echo=True, logprobs=1).choices[0] for _ in range(2))
    assert cold == warm and cold.text.startswith(STORY)
    scores, tops, texts = cold.logprobs.token_logprobs, cold.logprobs.top_logprobs, cold.logprobs.tokens
    assert (len(scores), scores[0], tops[0]) == (len(prompt) + 2, None, None)
    assert scores[1:] == pytest.approx(smol_oracle.logprobs([*prompt, *cold.token_ids]), abs=1e-3)
    assert all(top[text] == score for top, text, score in list(zip(tops, texts, scores, strict=True))[1:])
    assert [
        cold.text[at : at + len(text)] for at, text in zip(cold.logprobs.text_offset, texts, strict=True)
    ] == texts
    only = server.complete(prompt[:5], 0, echo=True, prompt_logprobs=1)
    assert only.choices[0].logprobs.token_logprobs == scores[:5] and only.usage.completion_tokens == 0
    by_id = only.choices[0].prompt_logprobs
    assert [by_id[0], *(by_id[at][str(prompt[at])]["logprob"] for at in range(1, 5))] == scores[:5]


def test_bias_min_tokens_and_stop_token_ids(server):
    eos, dot = {"logit_bias": {"2": 100}, "ignore_eos": False}, 30
    assert server.tokens(STORY, 9, **eos) == [2]
    held = server.tokens(STORY, 9, min_tokens=3, **eos)
    assert len(held) == 4 and held.index(2) == 3
    (choice,) = server.complete(STORY, 9, logit_bias={dot: 100}, stop_token_ids=[dot]).choices
    assert (choice.token_ids, choice.text, choice.finish_reason) == ([dot], "", "stop")
    assert choice.logprobs.token_logprobs[0] < -1  # The model's own, with no bias in it.
    assert server.complete(STORY, 9, logit_bias={dot: 100}, stop=".", min_tokens=2).choices[0].text == ".."
    assert server.tokens(STORY, 5, temperature=2, min_p=1) == server.tokens(STORY, 5)


def test_each_way_to_ask_for_a_shape(server):
    def content(**fields):
        (choice,) = chat(server, max_tokens=60, extra_body=fields).choices
        assert choice.finish_reason == "stop"
        return choice.message.content

    assert isinstance(json.loads(content(response_format={"type": "json_object"})), dict)
    as_format = content(response_format={"type": "json_schema", "json_schema": {"name": "x", "schema": CITY}})
    assert as_format == content(guided_json=json.dumps(CITY)) and json.loads(as_format)["days"] in (1, 2)
    assert content(structured_outputs={"choice": ['Rome "1"', "Paris\n/é"]}) in ('Rome "1"', "Paris\n/é")
    assert content(guided_regex=r"\d{3}/x").removesuffix("/x").isdigit()


def streamed_message(server, **fields):
    content, calls = "", {}
    for chunk in chat(server, stream=True, **fields):
        content += chunk.choices[0].delta.content or ""
        for piece in chunk.choices[0].delta.tool_calls or ():
            assert bool(piece.id) == bool(piece.function.name) == (piece.index not in calls)
            calls.setdefault(piece.index, [piece.function.name, ""])[1] += piece.function.arguments
    return content, list(map(tuple, calls.values())), chunk.choices[0].finish_reason


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"tool_choice": {"type": "function", "function": {"name": "weather"}}}, "tool_calls"),
        ({"tool_choice": "required", "parallel_tool_calls": False}, "tool_calls"),
        ({"tool_choice": {"type": "function", "function": {"name": "weather"}}, "max_tokens": 18}, "length"),
    ],
    ids=["named", "required", "cut short"],
)
def test_a_tool_call_is_the_same_streamed_and_whole(server, fields, reason):
    (choice,) = chat(server, tools=TOOLS, **fields).choices
    (call,) = choice.message.tool_calls
    assert (choice.message.content, choice.finish_reason) == (None, reason)
    assert streamed_message(server, tools=TOOLS, **fields) == (
        "",
        [(call.function.name, call.function.arguments)],
        reason,
    )
    if reason == "tool_calls":
        schema = CITY if call.function.name == "weather" else {"const": {}}
        jsonschema.validate(json.loads(call.function.arguments), schema)
        result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}
        assert (
            chat(
                server, [*QUESTION, choice.message, result], tools=TOOLS, max_tokens=1
            ).usage.completion_tokens
            == 1
        )


def test_tokenize_and_detokenize(server):
    _, plain = server.call("/tokenize", {"prompt": "Hello 🎉<|im_end|>"})
    assert (plain["count"], plain["max_model_len"], plain["tokens"][-1]) == (len(plain["tokens"]), 1024, 2)
    assert server.call("/detokenize", {"tokens": plain["tokens"]}) == (200, {"prompt": "Hello 🎉<|im_end|>"})
    assert server.call("/tokenize", {"messages": QUESTION})[1]["count"] == 37
    assert server.call("/tokenizer_info")[1]["eos_token"] == "<|im_end|>"
    for token_id in (-1, 49152, 2**63):
        assert server.call("/detokenize", {"tokens": [token_id]})[1]["error"]["param"] == "tokens"
