"""Starting and stopping: as a command, and as a Ray job."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

import openai
import psutil
import pytest

from tests.support.server import MARK, Api, Server, free_port, marked_processes, wait_until

ROOT = Path(__file__).parents[2]
PACKAGES = ("twinpool", "cluster", "prefill_worker", "decode_worker", "kvtransfer", "engine")


@pytest.mark.parametrize("launcher", ["local", pytest.param("ray", marks=pytest.mark.ray)])
@pytest.mark.parametrize("ending", ["ctrl-c", "kill"])
def test_ending_while_workers_load_leaves_nothing(tiny_folder, launcher, ending):
    with Server(tiny_folder, "--launcher", launcher, wait=False) as server:
        wait_until(lambda: server.health() == 503 and any(each["pid"] for each in server.workers()), 120)
        assert server.workers()[0]["state"] == "starting"
        assert server.call("/v1/completions", {"prompt": "x"})[0] == 503
        server.press_ctrl_c() if ending == "ctrl-c" else server.process.kill()
        # After SIGKILL, two of Ray's own agents try to reach their dead head for a minute.
        server.wait_until_gone(
            but=("ray::DashboardAgent", "ray::RuntimeEnvAgent") if ending == "kill" else ()
        )
        assert "Traceback" not in server.log


def test_a_worker_that_cannot_start_ends_the_server_with_its_reason(tiny_folder):
    with Server(tiny_folder, "--max-batch-total-tokens", 64, "--max-model-len", 100, wait=False) as server:
        assert server.wait_until_gone() == 1
        assert server.log.splitlines()[-1].startswith(
            "twinpool: --max-model-len 100 does not fit in a KV pool of 64"
        )
        assert "Traceback" not in server.log


def test_a_built_in_shape_needs_no_download_and_no_tokenizer(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    limits = ["--max-batch-total-tokens", 256, "--chunked-prefill-size", 16, "--max-num-seqs", 2]
    with Server("qwen3-0.6b", "--load-format", "dummy", *limits) as server:
        (choice,) = server.complete("abc", 3).choices
        assert choice.text == "".join(f" {token_id}" for token_id in server.tokens([97, 98, 99], 3))
        assert all(-12 < logprob < 0 for logprob in choice.logprobs.token_logprobs)


class RayCluster:
    """A head node with its own token and folders, started as docs/deploy.md says."""

    def __init__(self, folder):
        self.mark, self.port, self.dashboard = (
            uuid.uuid4().hex,
            free_port(),
            f"http://127.0.0.1:{free_port()}",
        )
        self._folder, self._nodes, binaries = folder, [], Path(sys.executable).parent
        self._ray = str(binaries / "ray")
        self._environment = os.environ | {
            MARK: self.mark,
            "SPT_NOENV": "1",
            "PATH": f"{binaries}{os.pathsep}{os.environ['PATH']}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_USAGE_STATS_ENABLED": "0",
        }
        self.add_node(
            "--head",
            f"--port={self.port}",
            f"--dashboard-port={self.dashboard.split(':')[-1]}",
            f"--temp-dir={folder}",
        )
        wait_until(lambda: self.run("job", "list", f"--address={self.dashboard}", check=False), 120)

    def add_node(self, *arguments, address="127.0.0.1"):
        ports = [f"--dashboard-agent-listen-port={free_port()}", f"--node-ip-address={address}"]
        command = [
            self._ray,
            "start",
            "--block",
            "--num-cpus=1",
            "--object-store-memory=80000000",
            *ports,
            *arguments,
        ]
        self._nodes.append(subprocess.Popen(command, env=self._environment, stdout=subprocess.DEVNULL))

    def run(self, *arguments, cwd=None, check=True):
        done = subprocess.run(
            [self._ray, *arguments],
            env=self._environment,
            cwd=cwd,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert not (check and done.returncode), done.stdout + done.stderr
        return done.stdout if done.returncode == 0 else None

    def job(self, verb, *arguments, cwd=None):
        return self.run("job", verb, f"--address={self.dashboard}", *map(str, arguments), cwd=cwd)

    def actors_alive(self):
        listed = self.run(
            "list",
            "actors",
            f"--address={self.dashboard}",
            "--format=json",
            "--filter=class_name=TwinpoolWorker",
        )
        return [actor["state"] for actor in json.loads(listed)].count("ALIVE")

    def close(self):
        for process in marked_processes(self.mark):
            with suppress(psutil.Error):
                process.kill()
        for node in self._nodes:
            node.wait()


@pytest.fixture(scope="module")
def working_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    for package in PACKAGES:
        shutil.copytree(ROOT / package, folder / package, ignore=shutil.ignore_patterns("__pycache__"))
    return folder


@pytest.fixture(scope="module")
def ray_cluster():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # Short, for the sake of Ray's socket paths.
        cluster = RayCluster(folder)
        yield cluster
        cluster.close()


@pytest.mark.ray
@pytest.mark.xdist_group("ray jobs")
def test_a_batch_job_that_is_killed_half_way_finishes_on_the_second_run(
    ray_cluster, tiny_folder, tiny_oracle, working_dir, tmp_path
):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    body = {"max_tokens": 60, "temperature": 0, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
    lines = [
        {"custom_id": str(n), "url": "/v1/completions", "body": body | {"prompt": [n, 7]}} for n in range(200)
    ]
    source.write_text("\n".join([*map(json.dumps, lines[:50]), "{oops", *map(json.dumps, lines[50:])]))
    batch = ["python", "-m", "twinpool", "batch", source, target, "--model", tiny_folder, "--max-num-seqs", 2]
    ray_cluster.job("submit", "--no-wait", "--working-dir", ".", "--", *batch, cwd=working_dir)
    wait_until(lambda: target.exists() and target.read_bytes().count(b"\n") >= 100, 150)
    for process in marked_processes(ray_cluster.mark):
        if process.cmdline()[1:4] == ["-m", "twinpool", "batch"]:
            process.kill()
    wait_until(lambda: ray_cluster.actors_alive() == 0)
    assert 100 <= (first_run := target.read_bytes().count(b"\n")) < 201
    log = ray_cluster.job("submit", "--working-dir", ".", "--", *batch, cwd=working_dir)
    assert f"has 201 results, {201 - first_run} of them from this run; 1 are errors" in log
    results = [json.loads(line) for line in target.read_text().splitlines()]
    answers = {each["custom_id"]: each["response"]["body"] for each in results}
    assert len(results) == len(answers) == 201 and "Line 51" in answers[None]["error"]["message"]
    for n in range(200):
        (choice,) = answers[str(n)]["choices"]
        tiny_oracle.check_greedy([n, 7], choice["token_ids"], choice["logprobs"]["token_logprobs"])


@pytest.mark.ray
@pytest.mark.xdist_group("ray jobs")
def test_as_a_ray_job_auto_follows_the_nodes_and_stopping_leaves_nothing(
    ray_cluster, tiny_folder, tiny_oracle, working_dir
):
    api = Api(free_port())
    for mode, roles in [("colocated", ["colocated"]), ("disaggregated", ["prefill", "decode"])]:
        serve = ["python", "-m", "twinpool", "serve", tiny_folder, "--port", api.port]
        ray_cluster.job(
            "submit",
            "--no-wait",
            f"--submission-id={mode}",
            "--working-dir",
            ".",
            "--",
            *serve,
            cwd=working_dir,
        )
        try:
            wait_until(lambda: api.health() == 200, 150)
        finally:
            print(ray_cluster.job("logs", mode))
        assert (api.cluster()["mode"], [each["role"] for each in api.workers()]) == (mode, roles)
        assert len({each["node"] for each in api.workers()}) == ray_cluster.actors_alive() == len(roles)
        (choice,) = api.complete(list(range(50)), 20).choices
        tiny_oracle.check_greedy(range(50), choice.token_ids, choice.logprobs.token_logprobs)
        assert api.cluster()["kv_transfers"]["completed"] == len(roles) - 1

        workers = [psutil.Process(each["pid"]) for each in api.workers()]
        front_end = [
            each
            for each in marked_processes(ray_cluster.mark)
            if "twinpool serve" in " ".join(each.cmdline())
        ]
        assert front_end
        workers[-1].suspend()  # So that a stream is under way when the job stops.
        stream = api.complete(list(range(50)), 20, stream=True)
        ray_cluster.job("stop", mode)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        ours = {*workers, *front_end}
        wait_until(lambda ours=ours: not ours & set(marked_processes(ray_cluster.mark)))
        wait_until(lambda: ray_cluster.actors_alive() == 0)
        assert api.health() is None
        if mode == "colocated":
            ray_cluster.add_node(f"--address=127.0.0.1:{ray_cluster.port}", address="127.0.0.2")
            wait_until(
                lambda: "127.0.0.2" in ray_cluster.run("list", "nodes", f"--address={ray_cluster.dashboard}")
            )
