"""Starts a server from its command, on a free port of loopback, and ends it."""

import shlex
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil

_START_S = 1200


@dataclass(frozen=True)
class Server:
    url: str
    process: psutil.Process

    @property
    def processes(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]


def twinpool_command(model: str, flags: str) -> str:
    return f"{shlex.join([sys.executable, '-m', 'twinpool', 'serve', model])} --port {{port}} {flags}"


@contextmanager
def running(command: str) -> Iterator[Server]:
    """`{port}` in the command is filled in. No shell reads it, so set variables with `env`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = shlex.split(command.replace("{port}", str(port)))
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = psutil.Popen(words, stdout=log, stderr=subprocess.STDOUT)
        server, deadline = Server(f"http://127.0.0.1:{port}", process), time.monotonic() + _START_S
        try:
            while not _is_healthy(server.url):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"{log.read()[-3000:]}\nThis did not start: {command}")
                time.sleep(0.2)
            yield server
        finally:
            with suppress(psutil.NoSuchProcess):
                family = server.processes
                process.terminate()
                for each in psutil.wait_procs(family, timeout=15)[1]:
                    each.kill()


def _is_healthy(url: str) -> bool:
    with suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
        return True
    return False
