import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}  # The most that one program may use.
# Every architecture compiles the commonest shape. TWINPOOL_TEST_ALL_SHAPES=1 gives each of them all shapes.
ALL_SHAPES = os.environ.get("TWINPOOL_TEST_ALL_SHAPES") == "1"
FURTHER_CASES = {80: ["fp8-kv"], 86: ["gemma-float32", "gemma", "latent"], 90: ["small", "gemma"]}


def run(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("capability", SHARED_KIB)
def test_every_kernel_compiles_within_shared_memory(capability):
    cases = [] if ALL_SHAPES else ["llama-8b", *FURTHER_CASES.get(capability, [])]
    output = run("-m", "tests.support.compile_kernels", str(capability), *cases)
    variants = [json.loads(line) for line in output.splitlines()]
    sources = "".join(file.read_text() for file in (ROOT / "engine/kernels/cuda").glob("*.py"))
    assert {each["kernel"] for each in variants} == set(re.findall(r"(_\w+)\[[(g]", sources))
    assert max(each["shared_bytes"] for each in variants) <= SHARED_KIB[capability] * 1024
    attention = [each for each in variants if each["kernel"] == "_attend" and each["bits"] == 16]
    assert len(attention) >= 2 and all(each["tensor_cores"] for each in attention)
    if capability == 90:
        assert {(each["prefetched_tensors"], each["spilled_bytes"]) for each in attention} == {(2, 0)}


def test_gpu_check_runs_on_tiny_shapes():
    output = run("benchmarks/gpu_check.py", "--tiny", "--select", "gather or eagerly")
    rows = dict(re.split(r"  +", line, maxsplit=1) for line in output.split("\n\n")[-1].splitlines())
    assert rows["tests, kernels"].startswith("6 passed") and rows["tests, graphs"].startswith("1 passed")
    timed = [label for label, result in rows.items() if re.match(r"[\d.]+ ms, \d+% of", result)]
    assert [label.split()[0].strip(",") for label in timed] == [
        "decode", "decode", "decode", "top-p", "uneven", "mixed", "prefill",
    ]  # fmt: skip
    assert "ceilings" in rows and "total" in rows


def test_gpu_check_goes_on_past_a_failure(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['triton'] = None")
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}:{ROOT}"}
    command = [sys.executable, "benchmarks/gpu_check.py", "--tiny", "--select", "gather or eagerly"]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    table = done.stdout.split("\n\n")[-1]
    assert done.returncode == 1 and re.search(r"kernels at start-up +FAILED: .*importing Triton", table)
    assert re.search(r"prefill.* ms", table) and "tests, serving" in table
