import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("capability", ["80", "90"])
def test_every_kernel_compiles(capability):
    rows = [line.split() for line in run("-m", "tests.support.compile_kernels", capability).splitlines()]
    sources = "".join(file.read_text() for file in (ROOT / "engine/kernels/cuda").glob("*.py"))
    assert {name for name, *_ in rows} == set(re.findall(r"(_\w+)\[[(g]", sources))
    assert all(int(size) > 0 for _, size, _, _ in rows)
    assert max(int(shared) for _, _, shared, _ in rows) <= {"80": 99, "90": 227}[capability] * 1024
    assert sum(name == "_attend" and tensor_cores == "True" for name, _, _, tensor_cores in rows) == 6


def test_gpu_check_runs_on_tiny_shapes():
    table = run("benchmarks/gpu_check.py", "--tiny", "--select", "gather or eagerly").splitlines()[-9:]
    assert re.search(r"tests, kernels +6 passed", table[0]) and re.search(r"tests, model +1 passed", table[1])
    assert [line.split(",")[0].split()[0] for line in table[4:]] == [
        "ceilings",
        "decode",
        "decode",
        "prefill",
        "total",
    ]
