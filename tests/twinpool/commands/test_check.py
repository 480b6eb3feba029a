import json

import pytest
from click.testing import CliRunner

from tests.support.architectures import real_config
from twinpool.commands.check import check


def run(*arguments):
    result = CliRunner().invoke(check, [*map(str, arguments), "--json"])
    findings = json.loads(result.stdout)
    assert result.exit_code == (0 if findings["served"] else 1)
    return findings


def test_a_native_model():
    findings = run("llama-3.1-8b")
    assert (findings["backend"], findings["quantization"], findings["served"]) == ("native", None, True)
    assert findings["kv_bytes_per_token"] == 131_072
    assert findings["weight_bytes"] == pytest.approx(2 * 8.03e9, rel=1e-3)
    assert "128.0 KiB" in CliRunner().invoke(check, ["llama-3.1-8b"]).stdout


def test_a_quantised_checkpoint_is_sized_as_it_is_stored(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(real_config("DeepSeek V3")))
    findings = run(tmp_path)
    assert (findings["backend"], findings["quantization"], findings["served"]) == (
        "transformers",
        "fp8",
        True,
    )
    assert findings["kv_bytes_per_token"] == 61 * 576 * 2
    assert findings["weight_bytes"] == pytest.approx(671e9, rel=1e-2)


def test_a_model_with_states_from_its_config_alone(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(real_config("Nemotron-H")))
    findings = run(tmp_path)
    assert findings["served"] and findings["kv_bytes_per_token"] == 6 * 2 * 2 * 128 * 2
    assert 1 <= findings["state_bytes_per_sequence"] / (23 * 64 * 64 * 128 * 4) < 1.15


def test_a_size_that_does_not_fit_and_a_folder_with_no_model(tmp_path):
    assert "these do: 1, 2, 4" in run("llama-3.1-8b", "--tp", 3)["reason"]
    assert "no config.json" in run(tmp_path)["reason"]
