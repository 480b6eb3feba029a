"""Command lines and files that were written for vLLM, SGLang or TGI."""

import re
import shlex
from pathlib import Path

import click
import pytest

from engine.errors import SetupError
from twinpool import cli
from twinpool.settings.declaration import Settings
from twinpool.settings.other_servers import OTHER_FLAGS
from twinpool.settings.sources import NAME_OF

PUBLISHED = [
    line for line in Path(__file__).with_name("command_lines.txt").read_text().splitlines() if line[0] != "#"
]


def follow_advice(line, error):
    """The command line as a reader of the error would change it."""
    words = shlex.split(line)
    for flag, advice in re.findall(r"(-\S+) is not supported: (.*)", str(error)):
        start = words.index(flag)
        end = next((at for at in range(start + 1, len(words)) if words[at].startswith("--")), len(words))
        replacement = re.match(r"use `([^`]+)`", advice)
        assert replacement or "leave it out" in advice
        words[start:end] = shlex.split(replacement[1]) if replacement else []
    return shlex.join(words)


@pytest.mark.parametrize("line", PUBLISHED)
def test_a_published_command_line_is_taken_or_fails_once_with_advice_that_works(parse, line):
    try:
        settings = parse(line)
    except SetupError as error:
        settings = parse(follow_advice(line, error))
    assert settings.model == "MODEL"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--enable-chunked-prefill --enable-auto-tool-choice --load-format auto --sharded false", {}),
        ("--trust-remote-code --ep-size 1 --swap-space 0 --kv-cache-dtype auto --max-model-len -1", {}),
        ("--no-enable-chunked-prefill", {"max_batch_prefill_tokens": -1}),
        ("--enable-chunked-prefill=False", {"max_batch_prefill_tokens": -1}),
        (
            "--enforce-eager true --enable_prefix_caching False",
            {"enforce_eager": True, "enable_prefix_caching": False},
        ),
        ("--enforce-eager m --no-enforce-eager", {"model": "m", "enforce_eager": False}),
        ("-tp 2 -pp=3 -dp 4", {"tensor_parallel_size": 2, "pipeline_parallel_size": 3, "workers": 4}),
        (
            "--max-model-len 32k --max-num-batched-tokens 1.5K",
            {"max_model_len": 32000, "max_num_batched_tokens": 1536},
        ),
        ("m --served-model-name a b --port 1", {"model": "m", "served_model_name": ("a", "b"), "port": 1}),
        ("--served-model-name a b --model m", {"model": "m", "served_model_name": ("a", "b")}),
        ("--served-model-name a m", {"model": "m", "served_model_name": ("a",)}),
        ("--port 1 --port 2 -- --m", {"model": "--m", "port": 2}),
        (
            "--hostname h --disable-log-requests --json-output",
            {"host": "h", "log_requests": False, "log_format": "json"},
        ),
        (
            "m --cuda-graph-bs 1 2 48 --disable-radix-cache",
            {"model": "m", "cuda_graph_max_bs": 48, "enable_prefix_caching": False},
        ),
        (
            "--generation-config vllm --log-level WARN",
            {"model_sampling_defaults": False, "log_level": "warning"},
        ),
        (
            """--speculative-config '{"method": "ngram", "num_speculative_tokens": 5}'""",
            {"speculative_tokens": 5},
        ),
        (
            """--speculative-config '{"model": "org/small", "num_speculative_tokens": 5}'""",
            {"speculative_model": "org/small", "speculative_tokens": 5},
        ),
        (
            "--speculative-algorithm STANDALONE --speculative-draft-model-path org/small",
            {"speculative_model": "org/small"},
        ),
        ("""--rope-scaling '{"factor": 4}'""", {"hf_overrides": {"rope_scaling": {"factor": 4}}}),
        (
            """--allowed-origins '["HTTPS://a.test:443/", "*"]'""",
            {"allowed_origins": ("https://a.test", "*")},
        ),
        ("--root-path llm/v2/", {"root_path": "/llm/v2"}),
    ],
)
def test_what_a_flag_means(parse, line, expected):
    assert parse(line).model_dump() == Settings().model_dump() | expected


def test_a_vllm_config_file_means_what_its_flags_do(parse):
    file = """
        model: m
        uvicorn-log-level: info
        trust_remote_code: true
        no-enable-prefix-caching: true
        max-model-len: 8K
        served-model-name: [a, b]
        cudagraph-capture-sizes: [1, 8]
        swap-space:
        hf-overrides:
          rope_scaling: {rope_type: yarn, factor: 4.0}
        speculative-config:
          method: ngram
          num_speculative_tokens: 3
    """
    flags = (
        "m --no-enable-prefix-caching --max-model-len 8192 --served-model-name a,b --cuda-graph-max-bs 8 "
        """--speculative-tokens 3 --hf-overrides '{"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}'"""
    )
    assert parse(file=file) == parse(flags)


def test_all_that_cannot_be_used_is_named_in_one_error(parse):
    line = (
        "m --swap-space 16 --enable-lora --lora-modules a=b c=d --frobnicate 3 --trust-remote -O3 "
        "--quantization gguf --hf-token hunter2 --speculative-config.method mtp --rope-scaling { "
        "--max-total-tokens 65536 --context-length 8192"
    )
    with pytest.raises(SetupError) as refused:
        parse(line, "seed: 1")
    heading, *problems = str(refused.value).splitlines()
    causes = [
        r"'seed' \(.*line 1\) is not supported: leave it out",
        "--swap-space is not supported: leave it out",
        "--frobnicate is not a setting; leave it out",
        "--trust-remote is not a setting; did you mean trust-remote-code",
        "-O3 is not supported",
        "--hf-token is not supported: .*HF_TOKEN",
        "give --speculative-config one JSON object",
        "--rope-scaling cannot be '{'",
        "SGLang's --max-total-tokens is --max-batch-total-tokens here",
        "--quantization cannot be 'gguf': it should be 'none', 'int8'",
    ]
    assert heading == f"{len(causes)} settings cannot be used:" and "hunter2" not in str(refused.value)
    assert all(re.search(cause, problem) for cause, problem in zip(causes, problems, strict=True))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--allowed-origins chat.test", "a scheme and a host"),
        ("--allowed-origins https://*.a.test", "a scheme and a host"),
        ("--root-path '/a b'", "a path of letters"),
        ("--hf-overrides '[1]'", "valid dictionary"),
        ("--hf-overrides '{a: 1}'", "should be JSON"),
        ("--ssl-keyfile k.pem", "needs --ssl-certfile"),
        ("--max-model-len 32x", "valid integer"),
        ("--no-enforce-eager=maybe", "true or false"),
    ],
)
def test_a_malformed_value_is_named(parse, line, cause):
    with pytest.raises(SetupError, match=cause):
        parse(line)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("batch in out --hostname h", "No such option.*--hostname"),
        ("plan m --hardwar h100", "Did you mean.*--hardware"),
        ("serve --port", "requires an argument"),
        ("serve a b", "extra argument"),
    ],
)
def test_a_commands_own_usage_is_still_checked(arguments, cause):
    with pytest.raises(click.UsageError) as refused:
        cli.twinpool.main(arguments.split(), standalone_mode=False)
    assert re.search(cause, refused.value.format_message())


def test_no_key_has_two_meanings_and_advice_names_only_flags_that_exist():
    assert not NAME_OF.keys() & OTHER_FLAGS.keys()
    for other_flag in OTHER_FLAGS.values():
        meaning = other_flag.meaning("true" if other_flag.is_switch else "7")
        named = re.findall(r"--([a-z-]+)", meaning) if isinstance(meaning, str) else meaning
        assert {name.replace("-", "_") for name in named} <= Settings.model_fields.keys()
