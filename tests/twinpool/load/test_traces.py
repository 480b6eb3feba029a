import json
import os
from pathlib import Path

import pytest

from engine.errors import SetupError
from twinpool.load.traces import TraceFormat, read_prompts, read_trace

PUBLIC = Path(os.environ.get("TWINPOOL_TEST_DATA", "")) / "traces"
EXPECTED = [(0.0, 1200, 44), (1.5, 396, 1000), (64.25, 879, 5)]
STAMPS = ["2023-11-16 23:59:00.0000000", "2023-11-16 23:59:01.5000000", "2023-11-17 00:00:04.2500000"]


def table(times=STAMPS, header="TIMESTAMP,ContextTokens,GeneratedTokens", delimiter=",", number=str):
    rows = [
        [time, number(inputs), number(outputs)]
        for time, (_, inputs, outputs) in zip(times, EXPECTED, strict=True)
    ]
    return "\n".join(delimiter.join(row) for row in [header.split(","), *rows]) + "\n"


def lines(*names, scale=1):
    return "\n".join(json.dumps(dict(zip(names, (scale * at, *rest), strict=True))) for at, *rest in EXPECTED)


def read(tmp_path, content, **told):
    (tmp_path / "t").write_bytes(content.encode() if isinstance(content, str) else content)
    return read_trace(tmp_path / "t", TraceFormat(**told))


def rows_of(workload):
    return [(round(each.arrival_s, 3), each.input_tokens, each.output_tokens) for each in workload.items]


@pytest.mark.parametrize(
    "content",
    [
        table(),
        table().replace("\n", "\r\n").rstrip().encode("utf-8-sig"),
        table(delimiter="\t").encode("utf-16"),
        "sep=;\n" + table(delimiter=";").replace(".", ","),
        "Trafic de février, export\n\n,,\n".encode("cp1252") + table().replace("\n", "\n,,\n\n").encode(),
        table(header=" Time Stamp , context_tokens ,GENERATED-TOKENS", delimiter=" , "),
        table(number=lambda count: f'"{count:,}"'),
        table(
            delimiter=";", number=lambda count: f"{count:,}".replace(",", "."), times=["0", "1,5", "64,25"]
        ).replace("1.000", "1000"),
        table(number=lambda count: f"{count}.0"),
        table(["11/16/2023 11:59:00 PM", "11/16/2023 11:59:01.5 PM", "11/17/2023 12:00:04.25 AM"]),
        table(["16.11.2023 23:59:00", "16.11.2023 23:59:01.5", "17.11.2023 00:00:04.25"]),
        table(["01/02/23 10:00:00", "01/02/23 10:00:01.5", "01/02/23 10:01:04.25"]),
        table(["2023-11-16T23:59:00Z", "2023-11-17T00:59:01.5+01:00", "2023-11-17T00:00:04.25Z"]),
        table(["16 Nov 2023 23:59:00", "16 Nov 2023 23:59:01.5", "17 Nov 2023 00:00:04.25"]),
        table(["1700000000000", "1700000001500", "1700000064250"]),
        table(["10", "1510", "64260"], "time (ms),prompt_tokens,completion_tokens"),
        table(["5", "6.5", "69.25"], "Timestamp,Request tokens,Response tokens"),
        "\n".join([table().splitlines()[index] for index in (0, 3, 1, 0, 2)]),
        lines("timestamp", "input_length", "output_length", scale=1000),
        "\ufeff" + lines("arrival_s", "ISL", "OSL").replace("\n", "\r\n\r\n"),
    ],
)
def test_a_trace_as_people_save_it_reads_the_same(tmp_path, content):
    assert rows_of(read(tmp_path, content)) == EXPECTED


def test_other_names_and_units_can_be_given(tmp_path):
    content = table(["45000", str(45000 + 1.5 / 86400), str(45000 + 64.25 / 86400)], "when,a,b")
    assert rows_of(read(tmp_path, content, columns=("When", "A", "B"), time_unit="days")) == EXPECTED


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no header"),
        (b"PK\x03\x04\xff\x00" * 50, "no header"),
        (table(header="when,a,b"), "--columns"),
        (table().splitlines()[0], "no requests"),
        ("time,date,input,output\n1,2,3,4", "'time' or 'date'"),
        (
            table(["01/02/2023 10:00", "01/02/2023 11:00", "02/02/2023 10:00"]),
            "line 2.*day or the month first",
        ),
        (table(["59:00.0", "59:01.5", "00:04.3"]), "lost its date"),
        (table(["45246.76", "45246.77", "45246.78"]), "--time-unit"),
        (table(["0", "1,500", "64,250"], delimiter=";"), "line 3.*decimal mark or a thousands separator"),
        (table(["0", "1,5", "64.25"], delimiter=";"), "mixes decimal marks"),
        (table(["0", "1,5", "64"]), "line 3: it has 4 values"),
        (table([*STAMPS[:2], "yesterday"]), "line 4: 'yesterday' is not a time"),
        (table().replace("396", "39.6"), "line 3: '39.6' is not a number of tokens"),
        (table().replace("396", "-1"), "line 3"),
        (table().replace("396", "1e999"), "line 3"),
        (table().replace("396", ""), "line 3: ContextTokens is missing"),
        (lines("time", "input", "output") + "\n{", "line 4"),
        (table(number=lambda count: "0"), "length of 0"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(tmp_path, content, cause):
    with pytest.raises(SetupError, match=cause):
        read(tmp_path, content)


def test_failed_requests_are_left_out_with_a_note(tmp_path):
    workload = read(tmp_path, table().replace(",44", ",0"))
    assert rows_of(workload) == [(0, 396, 1000), (62.75, 879, 5)] and "1 requests" in workload.notes[0]


def test_prompts_may_be_text_messages_or_a_batch_files_lines(tmp_path):
    messages = [{"role": "user", "content": "Hi"}]
    rows = [
        {"Prompt": "a"},
        {"messages": messages, "max_tokens": 7},
        {"body": {"prompt": [1], "max_tokens": "9"}},
    ]
    (tmp_path / "p").write_text("\n".join(map(json.dumps, rows)), "utf-16")
    found = [(each.prompt, each.output_tokens) for each in read_prompts(tmp_path / "p", 3).items]
    assert found == [("a", 3), (messages, 7), ([1], 9)]


@pytest.mark.skipif(not PUBLIC.exists(), reason="needs the public traces in $TWINPOOL_TEST_DATA/traces")
@pytest.mark.parametrize(
    ("name", "facts"),
    [
        ("AzureLLMInferenceTrace_conv.csv", (19366, 3502, 1155, 211)),
        ("AzureLLMInferenceTrace_code.csv", (8819, 3436, 2048, 28)),
        ("mooncake_conversation_trace.jsonl", (12031, 3537, 12035, 343)),
    ],
)
def test_the_public_traces(name, facts):
    workload = read_trace(PUBLIC / name, TraceFormat())
    assert (len(workload.items), *map(round, (workload.items[-1].arrival_s, *workload.mean_tokens))) == facts
    assert (
        bool(workload.with_ties_spread(0).notes) == bool(workload.items[0].block_ids) == ("mooncake" in name)
    )
