"""Runs `twinpool serve` as a user would."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
import uuid
from collections import Counter
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import psutil

MARK = "TWINPOOL_TEST_MARK"


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def marked_processes(mark, but=()):
    """Every living descendant of the process that was given `mark`, orphans included."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            alive = process.environ().get(MARK) == mark and process.status() != psutil.STATUS_ZOMBIE
            if alive and not " ".join(process.cmdline()).startswith(but):
                found.append(process)
    return found


class Api:
    def __init__(self, port, key="none", host="127.0.0.1"):
        self.port, self.url, self.key = port, f"http://{host}:{port}", key

    @cached_property
    def client(self):
        import openai  # The GPU tests run where it is not installed.

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key, max_retries=0, timeout=120)

    def open(self, path, body=None, **headers):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + path, data, {"Authorization": f"Bearer {self.key}"} | headers
        )
        try:
            return urllib.request.urlopen(request, timeout=120)
        except urllib.error.HTTPError as error:
            return error

    def call(self, path, body=None, **headers):
        with self.open(path, body, **headers) as response:
            return response.status, json.load(response)

    def metrics(self):
        """By series, as the page spells it."""
        with self.open("/metrics") as response:
            rows = [line.rsplit(" ", 1) for line in response.read().decode().splitlines() if line[0] != "#"]
        return Counter({series: float(value) for series, value in rows})

    def health(self):
        with suppress(OSError):
            return self.call("/health")[0]

    def complete(self, prompt, max_tokens, stream=False, **more):
        """Greedy and to the full length, unless told otherwise."""
        more = {"temperature": 0, "ignore_eos": True, "return_token_ids": True, "logprobs": 0} | more
        return self.client.completions.create(
            model="", prompt=prompt, max_tokens=max_tokens, stream=stream, extra_body=more
        )

    def tokens(self, prompt, max_tokens, **more):
        return self.complete(prompt, max_tokens, **more).choices[0].token_ids

    def head(self, length):
        lines = ["POST /v1/completions HTTP/1.1", "Host: x", f"Authorization: Bearer {self.key}"]
        return "\r\n".join([*lines, f"Content-Length: {length}", "", ""]).encode()

    def send_raw(self, body):
        """Sends a completion request, and returns the socket without reading from it."""
        data, connection = json.dumps(body).encode(), socket.create_connection(("127.0.0.1", self.port))
        connection.sendall(self.head(len(data)) + data)
        return connection

    def cluster(self):
        return self.call("/v1/cluster")[1]

    def workers(self, role=None):
        return [each for each in self.cluster()["workers"] if role in (None, each["role"])]

    def wait_until_ready(self, restarts=0):
        def ready():
            workers = self.workers()
            pools = len({each["role"] for each in workers}) == 2
            linked = all(each["state"] == "ready" and each["links"] >= pools for each in workers)
            return linked and sum(each["restarts"] for each in workers) >= restarts

        wait_until(ready, 180)

    def wait_until_clean(self):
        counts = ("running", "waiting", "kv_blocks_in_use")
        wait_until(lambda: not any(worker[name] for worker in self.workers() for name in counts), 20)


class Server(Api):
    def __init__(self, *arguments, cwd=None, wait=True, key="none", environment=()):
        super().__init__(free_port(), key)
        self.mark, self._folder = uuid.uuid4().hex, tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log"
        # Ray renames its workers by overwriting their environment, unless told not to.
        environment = os.environ | {MARK: self.mark, "SPT_NOENV": "1"} | dict(environment)
        environment.pop("RAY_ADDRESS", None)
        command = [
            sys.executable,
            "-P",
            "-m",
            "twinpool",
            "serve",
            *map(str, arguments),
            "--port",
            str(self.port),
        ]
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                command, stdout=log, stderr=log, env=environment, cwd=cwd, start_new_session=True
            )
        if wait:
            try:
                wait_until(lambda: self.process.poll() is not None or self.health() == 200, 300)
                assert self.process.poll() is None, self.log
            except BaseException:
                self.close()
                raise

    @property
    def log(self):
        return re.sub(r"\x1b\[\d+m", "", self._log.read_text())

    def press_ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)

    def wait_until_gone(self, but=()):
        code = self.process.wait(60)
        wait_until(lambda: not marked_processes(self.mark, but), 30)
        return code

    def close(self):
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(30)
        for process in marked_processes(self.mark):
            with suppress(psutil.Error):
                process.kill()
        print(self.log)
        self._folder.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()
