import os
import re
import socket
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import click
import pytest

from cluster.protocol.worker_config import EngineConfig
from cluster.topology import TopologyConfig
from engine.errors import SetupError
from twinpool import cli, runtime, server
from twinpool.serving.service import ServiceConfig
from twinpool.settings.declaration import Settings
from twinpool.settings.reference import markdown


def test_flags_win_over_the_file_under_any_spelling(parse):
    settings = parse(
        "m --context-length 100 --no-enable-prefix-caching", "model: x\nmax-model-len: 50\nport: 9"
    )
    assert settings == Settings(model="m", max_model_len=100, port=9, enable_prefix_caching=False)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--chunked-prefill-size -1", {"max_batch_prefill_tokens": -1}),
        ("--max-total-tokens 64 --max-model-len 64", {"max_model_len": 64}),
        ("--max-running-requests 3 --dtype half", {"max_num_seqs": 3, "dtype": "float16"}),
        ("--model-id m --max-input-length 9", {"model": "m", "max_input_tokens": 9}),
    ],
)
def test_other_servers_spellings(parse, line, expected):
    assert parse(line) == Settings(**expected)


CLEAN = "mode: disaggregated\nmax-num-seqs: 1000\nitl-slo-ms: 12.5\nenable-prefix-caching: false\n"


@pytest.mark.parametrize(
    "file",
    [
        CLEAN,
        CLEAN.replace("\n", "  \r\n\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.upper(),
        "---\n# A title\n" + CLEAN.replace("-", "_") + "port:\n",
        CLEAN.replace("1000", "'1_000'").replace("false", "no"),
        CLEAN.replace("max-", "--max-").replace(": ", ":\t"),
        '{"mode": "disaggregated", "max_num_seqs": 1000.0,\n'
        ' "itl_slo_ms": 1.25e1, "enable_prefix_caching": false}',
    ],
)
def test_a_file_as_people_save_it_reads_the_same(parse, file):
    assert parse(file=file) == Settings(
        mode="disaggregated", max_num_seqs=1000, itl_slo_ms=12.5, enable_prefix_caching=False
    )


@pytest.mark.parametrize("file", ["", "# nothing\n", "---\n"])
def test_an_empty_file_sets_nothing(parse, file):
    assert parse(file=file) == Settings()


@pytest.mark.parametrize(
    ("line", "file", "cause"),
    [
        (
            "",
            "port: 1\nmax-num-seq: 3",
            r"'max-num-seq' \(.*line 2\) is not a setting; did you mean max-num-seqs",
        ),
        ("", "zzz:", "'zzz'.* is not a setting"),
        ("", "port: 1\nport: 2", "line 1.* and .*line 2.* are the same setting"),
        ("", "server:\n  port: 1", "single value"),
        ("", "api-key: [a, null]", "has an empty value"),
        ("", "port = 1", "setting: value"),
        ("", "port: [1\nhost: x", "not valid YAML at line 2"),
        ("", "model: é".encode("latin-1"), "not YAML in UTF-8"),
        ("", "itl-slo-ms: 1,5", "line 1.* cannot be '1,5'"),
        ("--config /nowhere", None, "cannot read /nowhere"),
        (
            "--max-total-tokens 5 --context-length 6",
            None,
            "--max-total-tokens and --context-length are the same",
        ),
        ("a --model b", None, "--model and MODEL"),
        ("--port 70000", None, "--port cannot be '70000'"),
        ("--mode split", None, "'auto', 'colocated' or 'disaggregated'"),
        ("--itl-slo-ms nan", None, "finite"),
        ("--chunked-prefill-size 0", None, "--chunked-prefill-size cannot be '0'.*-1"),
        (
            "--max-num-batched-tokens 8 --max-num-seqs 9",
            None,
            "--max-num-seqs 9 is too large for --max-num-batched-tokens 8",
        ),
        ("--max-input-tokens 8 --max-model-len 8", None, "room for one more token"),
        ("--max-long-partial-prefills 3 --max-num-partial-prefills 2", None, "count among all"),
        ("--mode disaggregated --workers 1", None, "a worker in each pool"),
        ("--mode colocated --decode-workers 2", None, "no pools"),
        ("--workers 5 --prefill-workers 2 --decode-workers 2", None, "--workers 5 is not"),
    ],
)
def test_a_mistake_is_named(parse, line, file, cause):
    with pytest.raises(SetupError, match=cause):
        parse(line, file)


def test_the_command_ends_with_one_line(tiny_folder, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, cause in [
            (["--port", taken.getsockname()[1]], "Address already in use"),
            (["--no-such-flag"], "--no-such-flag"),
            (["--workers", "0"], "--workers cannot be '0'"),
            (["--port", 0, "llama-3.1-8b"], "add --load-format dummy"),
            (["--port", 0, tmp_path / "missing"], "neither a folder nor a model"),
            (["--port", 0, tiny_folder, "--max-model-len", 513], "context of 512 tokens"),
        ]:
            command = [sys.executable, "-m", "twinpool", "serve", *map(str, arguments)]
            done = subprocess.run(command, capture_output=True, text=True, timeout=120)
            (line,) = done.stderr.splitlines()
            assert done.returncode in (1, 2) and line.startswith("twinpool: ") and cause in line


def test_every_setting_reaches_a_component():
    in_parts = {each.name for part in (EngineConfig, TopologyConfig, ServiceConfig) for each in fields(part)}
    source = "".join(file.read_text() for file in Path(cli.__file__).parent.rglob("*.py"))
    read = set(re.findall(r"settings\.(\w+)", source))
    by_property = {
        "early_refusal": "refuses_early",
        "served_model_name": "model_names",
        "language_model_only": "max_images",
        "limit_mm_per_prompt": "max_images",
        "lora_modules": "adapters",
        "enable_lora": "serves_adapters",
    }
    assert {by_property.get(name, name) for name in set(Settings.model_fields) - in_parts} <= read


def test_keys_come_from_flags_the_environment_or_a_list_and_no_message_shows_one(parse, monkeypatch):
    assert parse(file="api-key: [a, b]\nserved_model_name: x").api_key == ("a", "b")
    monkeypatch.setenv("TWINPOOL_API_KEY", "c, d\n")
    assert parse(file="api-key: a").api_key == ("c", "d")
    assert parse("--api-key e --api-key f,g").api_key == ("e", "f", "g")
    assert "hunter2" not in repr(parse("--api-key hunter2"))
    for line, file in [
        ("--api-key hunter2,", None),
        ("--api-key=", None),
        ("", "api-key: hunter2\napi_key: x"),
    ]:
        with pytest.raises(SetupError, match=r"api.key") as refused:
            parse(line, file)
        assert "hunter2" not in str(refused.value)


def test_an_item_of_a_list_is_never_split(parse):
    settings = parse(file='api-key: ["a,long-secret"]\nadmin-key:\n- b,c\n- d\nserved-model-name: x,y')
    assert (settings.api_key, settings.admin_key) == (("a,long-secret",), ("b,c", "d"))
    assert settings.served_model_name == ("x", "y")


@pytest.mark.parametrize(("line", "grace_s"), [("--shutdown-grace-s 0", 0), ("", 25)])
def test_a_grace_of_0_reaches_the_front_end_and_the_cluster(parse, tiny_folder, line, grace_s):
    with runtime.open_runtime(parse(f"{tiny_folder} {line}")) as opened:
        timeouts = runtime.controller_config(opened.settings, opened.controller).timeouts
        assert opened.shutdown_grace_s == timeouts.drain_grace_s == grace_s


@pytest.mark.parametrize("arguments", [["status", "--request="], ["bench", "localhost:9", "--input-tokens="]])
def test_an_empty_value_is_not_taken_for_unset(arguments):
    with pytest.raises(click.UsageError, match="has an empty value"):
        cli.twinpool.main(arguments, standalone_mode=False)


@pytest.mark.parametrize("own", ["engine.py", "cluster/__init__.py"])
def test_a_users_module_that_hides_one_of_twinpools_is_named(tmp_path, own):
    (tmp_path / own).parent.mkdir(exist_ok=True)
    (tmp_path / own).touch()
    (tmp_path / "script.py").write_text("from twinpool import start")
    (tmp_path / "client.py").write_text("import twinpool.rpc.twinpool_pb2")

    def run(*arguments):
        environment = os.environ | {"PYTHONPATH": str(Path(cli.__file__).parents[1])}
        return subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    cause = f"{tmp_path / own} hides Twinpool's package"
    assert cause in run("script.py").stderr.splitlines()[-1]
    assert run("-m", "twinpool", "serve").stderr.startswith(f"twinpool: {cause}")
    assert run("client.py").returncode == 0  # A gRPC client needs neither package.


def test_listening_beyond_loopback_without_a_key_is_warned_of(monkeypatch):
    warnings = []
    monkeypatch.setattr(server.log, "warning", lambda *arguments: warnings.append(arguments[1]))
    for host, keys in [("127.0.0.1", ()), ("0.0.0.0", ("k",)), ("0.0.0.0", ())]:
        server.listen(Settings(host=host, port=0, api_key=keys)).close()
    assert warnings == ["0.0.0.0"]


def test_the_reference_page_is_current():
    assert (Path(__file__).parents[3] / "docs/settings.md").read_text() == markdown(), "run `make docs`"


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"min_workers": 2}, "needs --max-workers"),
        ({"max_workers": 2, "workers": 3}, "--workers 3 is too large for --max-workers 2"),
        ({"max_workers": 4, "mode": "disaggregated"}, "pools of a fixed size"),
        ({"max_workers": 4, "decode_workers": 1}, "the router sizes the pools"),
        ({"mode": "colocated", "decode_tensor_parallel_size": 2}, "are TP1 and TP2"),
    ],
)
def test_sizes_and_shapes_that_exclude_each_other_are_named(given, cause):
    with pytest.raises(ValueError, match=cause):
        Settings(**given)


def test_early_refusal_needs_a_stated_target_and_leaves_the_fixed_modes_as_they_were():
    cases = [
        {},
        {"ttft_slo_ms": 9},
        {"ttft_slo_ms": 9, "mode": "colocated"},
        {"mode": "colocated", "early_refusal": True},
    ]
    assert [Settings(**each).refuses_early for each in cases] == [False, True, False, True]
