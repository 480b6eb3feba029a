import json
import os
import tarfile
from itertools import islice, pairwise
from pathlib import Path

import pytest
from click.testing import CliRunner

from engine.errors import SetupError
from tests.support.sessions import write_sessions
from twinpool.bench.traces.sessions import read_sessions
from twinpool.commands.plan import plan

RECORDED = Path(os.environ.get("TWINPOOL_TEST_DATA", "/nonexistent")) / "traces/agent_sessions.tar.xz"


def test_a_subagents_requests_take_their_place_in_time_and_pauses_are_cut(tmp_path):
    subagent = {"t": 20, "type": "subagent", "requests": [{"t": 1, "in": 5, "out": 0, "think_time": 0}]}
    requests = [{"t": 0, "in": 3, "out": 1, "api_time": 2}, subagent, {"t": 9, "in": 4, "out": 2}]
    requests.append({"t": 1e5, "in": 6, "out": 1, "think_time": 9e4})
    (tmp_path / "a.JSON").write_text(json.dumps({"requests": requests}), "utf-8-sig")
    (tmp_path / "._a.json").write_bytes(b"\0\5")
    (session,) = read_sessions(tmp_path).sessions
    assert [(each.arrival_s, each.input_tokens, each.output_tokens) for each in session.turns] == [
        (0, 3, 1), (7, 4, 2), (0, 5, 1), (300, 6, 1),
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "has no session"),
        ("{", "a.json is no session"),
        ('{"requests": [{"t": 0, "in": -1}]}', "requests.0.in"),
    ],
)
def test_what_is_no_session_is_named(tmp_path, text, cause):
    if text:
        (tmp_path / "a.json").write_text(text)
    with pytest.raises(SetupError, match=cause):
        read_sessions(tmp_path)


def test_clients_share_only_their_tools_and_a_turn_extends_the_one_before(tmp_path):
    clients = read_sessions(write_sessions(tmp_path / "s", sessions=1)).clients(2)
    one, other = (list(islice(each, 20)) for each in clients)
    shared = set.intersection(*({id for turn in turns for id in turn.block_ids} for turns in (one, other)))
    assert shared == set(one[0].block_ids[:2])
    for before, turn in pairwise(one[1:]):
        assert (turn.block_ids[: len(before.block_ids)] == before.block_ids) == (
            turn.session == before.session
        )


@pytest.mark.skipif(not RECORDED.exists(), reason="needs the recorded sessions in $TWINPOOL_TEST_DATA")
def test_recorded_sessions(tmp_path):
    with tarfile.open(RECORDED) as archive:
        for member in islice((each for each in archive if each.name.endswith(".json")), 5):
            archive.extract(member, tmp_path, filter="data")
    sessions = read_sessions(tmp_path)
    assert len(sessions.sessions) == 5 and all(each.tool_ids for each in sessions.sessions)
    assert all(len(turn.block_ids) == turn.input_tokens // 64 for turn in sessions.workload.items)


def test_plan_finds_more_sessions_with_a_tier_than_without(tmp_path):
    folder = write_sessions(tmp_path / "s", turns=30, first_blocks=500, pause_s=30)
    command = f"llama-3.1-8b --hardware h100 --gpus 1 --trace {folder} --max-batch-total-tokens 140000 --json"
    command += " --max-model-len 65536 --ttft-slo-ms 1500 --itl-slo-ms 100 --kv-offload-gib"
    without, with_tier = (
        json.loads(CliRunner().invoke(plan, f"{command} {gib}").stdout)["layouts"][0] for gib in (0, 64)
    )
    assert with_tier["sessions"] >= 2 * without["sessions"] > 0
    assert with_tier["hit_shares"]["host"] > 0.3 and without["hit_shares"]["pool"] == 1
