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
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"

    @cached_property
    def client(self):
        import openai  # The GPU tests run where it is not installed.

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=120)

    def call(self, path, body=None):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        try:
            with urllib.request.urlopen(self.url + path, data, timeout=120) as response:
                return response.status, json.load(response)
        except urllib.error.HTTPError as error:
            return error.code, json.load(error)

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

    def send_raw(self, body):
        """Sends a completion request, and returns the socket without reading from it."""
        data, connection = json.dumps(body).encode(), socket.create_connection(("127.0.0.1", self.port))
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s" % (len(data), data)
        )
        return connection

    def cluster(self):
        return self.call("/v1/cluster")[1]

    def workers(self, role=None):
        return [each for each in self.cluster()["workers"] if role in (None, each["role"])]

    def wait_until_clean(self):
        counts = ("running", "waiting", "kv_blocks_in_use")
        wait_until(lambda: not any(worker[name] for worker in self.workers() for name in counts), 20)


class Server(Api):
    def __init__(self, *arguments, cwd=None, wait=True):
        super().__init__(free_port())
        self.mark, self._folder = uuid.uuid4().hex, tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log"
        # Ray renames its workers by overwriting their environment, unless told not to.
        environment = os.environ | {MARK: self.mark, "SPT_NOENV": "1"}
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
