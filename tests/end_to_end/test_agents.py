"""The Responses and Messages APIs through their makers' clients, on a model scripted to call a tool."""

import asyncio
import json
import os
import signal
from typing import Literal

import agents
import anthropic
import openai
import pytest

from tests.support.scripted_model import FINAL_ANSWER, THOUGHT, WORDS, save_scripted_model
from tests.support.server import Server

KEY, MODEL, ARGUMENTS = "a-key", "scripted", {"city": "Oslo"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"type": "function", "name": "weather", "parameters": SCHEMA}
TOOL = {"name": "weather", "input_schema": SCHEMA}
SYSTEM = "You are a careful assistant. " * 300
QUESTION = {"role": "user", "content": "Is it raining?"}
COLOUR = {
    "type": "object",
    "properties": {"colour": {"enum": ["red"]}},
    "required": ["colour"],
    "additionalProperties": False,
}
LAYOUTS = {"colocated": ["--workers", 1], "1+1": ["--mode", "disaggregated", "--launcher", "local"]}


@pytest.fixture(scope="module", params=LAYOUTS)
def server(request, smol_folder, tmp_path_factory):
    folder = save_scripted_model(tmp_path_factory.mktemp("scripted"), smol_folder, "weather", ARGUMENTS)
    flags = ["--served-model-name", MODEL, "--api-key", KEY, "--max-model-len", 8192, *LAYOUTS[request.param]]
    with Server(folder, *flags, key=KEY) as server:
        server.anthropic = anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0, timeout=120)
        yield server
        assert "Traceback" not in server.log


def respond(server, streamed, **fields):
    if not streamed:
        return server.client.responses.create(model=MODEL, **fields)
    with server.client.responses.stream(model=MODEL, **fields) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    assert text == response.output_text
    return response


def message(server, streamed, max_tokens=100, **fields):
    if not streamed:
        return server.anthropic.messages.create(model=MODEL, max_tokens=max_tokens, **fields)
    with server.anthropic.messages.stream(model=MODEL, max_tokens=max_tokens, **fields) as stream:
        return stream.get_final_message()


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def streamed(request):
    return request.param


def test_responses_call_a_tool_and_find_the_first_turn_cached(server, streamed):
    fields = {"instructions": f"{streamed} {SYSTEM}", "tools": [FUNCTION, {"type": "web_search"}]}
    first = respond(server, streamed, input=[QUESTION], **fields)
    thought, call = first.output
    assert (first.status, thought.content[0].text) == ("completed", THOUGHT)
    assert (call.name, call.arguments) == ("weather", '{"city": "Oslo"}')
    counted = server.client.responses.input_tokens.count(model=MODEL, input=[QUESTION], **fields)
    assert counted.input_tokens == first.usage.input_tokens

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain."}
    second = respond(server, streamed, input=[QUESTION, thought, call, result], **fields)
    assert second.output_text == FINAL_ANSWER
    assert second.usage.input_tokens_details.cached_tokens >= 0.9 * second.usage.input_tokens


def test_messages_call_a_tool_and_find_the_first_turn_cached_whatever_the_billing_line(server, streamed):
    def fields(turn):
        billing = f"x-anthropic-billing-header: cc_version=2.1; cch={turn};"
        system = [{"type": "text", "text": text} for text in (billing, f"{SYSTEM} {streamed}")]
        return {"system": system, "tools": [TOOL], "thinking": {"type": "adaptive"}}

    first = message(server, streamed, messages=[QUESTION], **fields(1))
    thought, call = first.content
    assert (first.stop_reason, thought.thinking) == ("tool_use", THOUGHT)
    assert (call.name, call.input) == ("weather", ARGUMENTS)
    counted = server.anthropic.messages.count_tokens(model=MODEL, messages=[QUESTION], **fields(1))
    assert counted.input_tokens == first.usage.input_tokens + first.usage.cache_read_input_tokens

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Rain."}
    turns = [QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = message(server, streamed, messages=turns, **fields(2))
    assert (second.stop_reason, second.content[0].text) == ("end_turn", FINAL_ANSWER)
    assert second.usage.cache_read_input_tokens >= 9 * second.usage.input_tokens


def test_the_agents_sdk_runs_a_tool_with_its_defaults(server, streamed):
    cities = []

    @agents.function_tool
    def weather(city: Literal["Oslo"]) -> str:  # Its tools are strict, so a grammar writes the arguments.
        cities.append(city)
        return "Rain."

    async def run(client):
        agent = agents.Agent(name="forecaster", model=MODEL, tools=[weather])
        config = agents.RunConfig(
            model_provider=agents.OpenAIProvider(openai_client=client), tracing_disabled=True
        )
        if not streamed:
            return await agents.Runner.run(agent, "Is it raining?", run_config=config)
        result = agents.Runner.run_streamed(agent, "Is it raining?", run_config=config)
        assert [event async for event in result.stream_events()]
        return result

    async def connect_and_run():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key=KEY) as client:
            return await run(client)

    assert asyncio.run(connect_and_run()).final_output == FINAL_ANSWER and cities == ["Oslo"]


def test_a_call_that_is_cut_never_looks_whole(server, streamed):
    response = respond(server, streamed, input=[QUESTION], tools=[FUNCTION], max_output_tokens=5)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert not [
        item for item in response.output if item.type == "function_call" and item.status == "completed"
    ]
    reply = message(server, streamed, messages=[QUESTION], tools=[TOOL], max_tokens=5)
    assert reply.stop_reason == "max_tokens" and "tool_use" not in [block.type for block in reply.content]


def test_structured_output(server):
    text_format = {"format": {"type": "json_schema", "name": "c", "schema": COLOUR}}
    response = respond(server, False, input="A colour?", text=text_format, reasoning={"effort": "none"})
    output = {"format": {"type": "json_schema", "schema": COLOUR}}
    reply = message(server, False, messages=[QUESTION], output_config=output, thinking={"type": "disabled"})
    assert [json.loads(each) for each in (response.output_text, reply.content[0].text)] == [
        {"colour": "red"}
    ] * 2


def test_a_stop_sequence_is_named(server, streamed):
    reply = message(server, streamed, messages=[QUESTION], stop_sequences=[WORDS[0]], max_tokens=1000)
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", WORDS[0])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "nothing is stored"),
        ({"tools": [{"type": "file_search", "vector_store_ids": []}]}, "file_search is not supported"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "x"}]}]}, "only text"),
        ({"input": "word " * 9000}, "maximum context length is 8192"),
    ],
)
def test_responses_refuse_by_name(server, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        respond(server, False, **{"input": "Hi"} | fields)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305 is not"),
        (
            {
                "messages": [
                    {
                        "role": "user",
                        "content": [
                            {
                                "type": "image",
                                "source": {"type": "base64", "media_type": "image/png", "data": "AA=="},
                            }
                        ],
                    }
                ]
            },
            "only text",
        ),
        ({"messages": [{"role": "user", "content": "word " * 9000}]}, "prompt is too long"),
    ],
)
def test_messages_refuse_in_anthropics_format(server, fields, cause):
    with pytest.raises(anthropic.BadRequestError, match=cause) as refused:
        message(server, False, **{"messages": [QUESTION]} | fields)
    assert refused.value.body["error"]["type"] == "invalid_request_error"


def test_a_wrong_key_is_anthropics_authentication_error(server):
    with pytest.raises(anthropic.AuthenticationError) as refused:
        server.anthropic.with_options(api_key="wrong").messages.count_tokens(model=MODEL, messages=[QUESTION])
    assert refused.value.body["error"]["type"] == "authentication_error"


def test_the_choices_of_a_prompt_share_one_prefill_and_one_hand_off(server):
    prompt = server.call("/tokenize", {"prompt": "Shared. " * 200 + "<|ramble|>"})[1]["tokens"]
    before, fields = server.cluster()["kv_transfers"], {"temperature": 1, "n": 4, "seed": 3}
    with server.open("/v1/completions", fields | {"prompt": prompt, "max_tokens": 20}) as response:
        texts = [choice["text"] for choice in json.load(response)["choices"]]
        choices = server.call(f"/v1/requests/{response.headers['X-Request-Id']}")[1]["choices"]
    assert len(set(texts)) == 4
    assert server.cluster()["kv_transfers"]["completed"] - before["completed"] == len(server.workers()) - 1
    assert all(each["placement"]["predicted"]["cached_tokens"] > 0.8 * len(prompt) for each in choices[1:])
    for max_tokens in (1, 2):  # The first choice ends before or as its KV arrives.
        assert len(server.complete([max_tokens, *prompt], max_tokens, n=3).choices) == 3


def test_a_stream_through_each_api_is_unchanged_by_a_killed_worker(server):
    """Both are read only after the kill, and are longer than a worker gets in the meantime."""

    def read_both(on_first_events):
        seeded = {"model": MODEL, "stream": True, "extra_body": {"seed": 5}}
        responses = server.client.responses.create(input="Go on.", max_output_tokens=4000, **seeded)
        messages = server.anthropic.messages.create(messages=[QUESTION], max_tokens=4000, **seeded)
        streams = (
            (event.delta for event in responses if event.type == "response.output_text.delta"),
            (event.delta.text for event in messages if event.type == "content_block_delta"),
        )
        starts = [[next(stream), next(stream)] for stream in streams]  # A second token follows the hand-off.
        on_first_events()
        return [[*start, *stream] for start, stream in zip(starts, streams, strict=True)]

    undisturbed = read_both(lambda: None)
    assert list(map(len, undisturbed)) == [4000, 4000]
    assert read_both(lambda: os.kill(server.workers()[-1]["pid"], signal.SIGKILL)) == undisturbed
    assert server.metrics()['twinpool_resumes_total{cause="death"}'] == 2
