"""schemathesis over the server's own OpenAPI document."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import transformers

from tests.support.server import Server

EXAMPLES = os.environ.get("TWINPOOL_TEST_EXAMPLES", "25")


def test_no_request_gets_a_5xx(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    template = "{% for m in messages %}{{ m.role }}{{ m.content }}{% endfor %}"
    transformers.AutoTokenizer.from_pretrained(folder, chat_template=template).save_pretrained(folder)
    with Server(folder, "--max-model-len", 64, "--no-log-requests") as server:
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
        options = [
            "--checks=not_a_server_error",
            "--seed=1",
            f"--max-examples={EXAMPLES}",
            "--phases=fuzzing",
        ]
        lenient = ["--suppress-health-check=all", "--request-timeout=120", "--generation-database=none"]
        done = subprocess.run([*command, *options, *lenient], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        assert server.metrics()["twinpool_slo_requests_total"] and not server.workers()[0]["restarts"]
        assert "Traceback" not in server.log
