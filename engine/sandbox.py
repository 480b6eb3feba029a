"""Child processes for work whose cost a client decides, which may crash or never end.

A thread can be neither stopped nor saved from a stack overflow in native code, so such work runs in a
sandbox: a process with limits on its CPU time and memory, which can be killed at any moment. It guards
against accidents of this kind, and is no barrier to code that runs in it.

Sandboxes are forked from a fork server, a process with one thread that holds what they all need, such as
a tokenizer. So one starts in milliseconds and shares that memory. When the owner ends, even by SIGKILL, the
server's socket closes, and it kills its sandboxes and exits. The sockets are unnamed pairs, which nobody
else can connect to.
"""

import faulthandler
import gc
import io
import itertools
import os
import pickle
import resource
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn, TypeVar

import psutil

_DEADLOCK_S = 120  # A call that spends this long waiting, which no limit on CPU time would end, is ended too.
_ID_BYTES = 8
_CONTROL_FD = 0  # The server's standard input is its socket to the owner.

_Result = TypeVar("_Result")


class SandboxEndedError(Exception):
    """The sandbox ran out of CPU time, memory or stack, or was killed."""


class Sandbox:
    def __init__(self, connection: socket.socket, kill: Callable[[], object]) -> None:
        self.kill = kill
        self._file = connection.makefile("rwb")
        self._readable = select.poll()
        self._readable.register(connection, select.POLLIN)

    @property
    def has_ended(self) -> bool:
        """Whether the process has gone. Valid only between calls, when nothing else can be read from it."""
        return bool(self._readable.poll(0))

    def call(self, cpu_s: float, function: Callable[..., _Result], *arguments: Any) -> _Result:
        """Runs `function(context, *arguments)` in the sandbox, and returns or raises what it does.

        Calls must not overlap.
        """
        try:
            _write(self._file, (cpu_s, function, arguments))
            outcome: _Result | Exception = pickle.load(self._file)  # It frees the GIL between frames.
        except (EOFError, OSError, pickle.UnpicklingError):
            raise SandboxEndedError from None
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


class ForkServer:
    """The owner's handle on a fork server, for any thread. One that is not running is spawned on demand."""

    def __init__(self, context: object, memory_bytes: int) -> None:
        """Each sandbox has a copy of `context`, and may grow by `memory_bytes`."""
        self._context = context
        self._memory_bytes = memory_bytes
        self._ids = itertools.count()
        self._lock = threading.RLock()
        self._control: socket.socket | None = None
        self._stop: Callable[[], object] = lambda: None

    def spawn(self) -> None:
        """Starts the server as a new Python, which imports and unpickles the context in the background."""
        from engine.platforms.host import child_environment  # The server itself has no use for its libraries.

        ours, theirs = _socket_pair()
        with theirs, tempfile.TemporaryFile() as file:
            pickle.dump((self._context, self._memory_bytes), file)
            file.seek(0)
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as this; this._serve_from({file.fileno()})"],
                stdin=theirs.fileno(),
                pass_fds=[file.fileno()],
                env=child_environment(),
                start_new_session=True,
            )
        self._adopt(ours, process.wait)

    def fork(self) -> None:
        """Starts the server as a copy of this process, which costs next to no time or memory.

        Only for a process that has not yet used gRPC or Ray, whose state does not survive a fork.
        """
        ours, theirs = _socket_pair()
        with theirs:
            pid = os.fork()
            if pid == 0:
                try:
                    os.setsid()  # Ctrl-C is for the owner.
                    os.dup2(theirs.fileno(), _CONTROL_FD)
                    _serve(self._context, self._memory_bytes)
                finally:
                    os._exit(1)
        self._adopt(ours, partial(os.waitpid, pid, 0))

    def new_sandbox(self) -> Sandbox:
        ours, theirs = _socket_pair()
        sandbox_id = next(self._ids).to_bytes(_ID_BYTES)
        with self._lock, ours, theirs:
            if not self._send(sandbox_id, theirs.fileno()):
                self.close()
                self.spawn()
                self._send(sandbox_id, theirs.fileno())
            return Sandbox(ours, partial(self._send, sandbox_id))  # Its file keeps the socket open.

    def close(self) -> None:
        """Returns when the server and every sandbox have gone."""
        with self._lock:
            self._stop()

    def _adopt(self, control: socket.socket, wait: Callable[[], object]) -> None:
        self._control = control
        self._stop = weakref.finalize(self, _stop_server, control, wait)

    def _send(self, sandbox_id: bytes, *descriptors: int) -> bool:
        """An id with a socket starts a sandbox, and an id alone kills it. False if no server is running."""
        with self._lock, suppress(OSError):
            return bool(self._control and socket.send_fds(self._control, [sandbox_id], descriptors))
        return False


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)  # Whatever default timeout the program has set.
    return pair


def _write(file: io.BufferedRWPair, message: object) -> None:
    pickle.dump(message, file)
    file.flush()


def _stop_server(control: socket.socket, wait: Callable[[], object]) -> None:
    with suppress(OSError), control:
        control.shutdown(socket.SHUT_RDWR)
        wait()


def _serve_from(descriptor: int) -> NoReturn:
    with open(descriptor, "rb") as file:
        context, memory_bytes = pickle.load(file)
    _serve(context, memory_bytes)


def _serve(context: object, memory_bytes: int) -> NoReturn:
    """The fork server's main loop: starts and kills sandboxes until the owner's socket closes."""
    # A collection would copy every shared page, and might close a descriptor that has since been reused.
    gc.freeze()
    _detach_from_owner()
    control = socket.socket(fileno=_CONTROL_FD)
    pids: dict[bytes, int] = {}  # By sandbox id.
    try:
        while True:
            sandbox_id, descriptors, _, _ = socket.recv_fds(control, _ID_BYTES, 1)
            if not sandbox_id:
                break
            if descriptors:
                with socket.socket(fileno=descriptors[0]) as connection, suppress(OSError):
                    pid = os.fork()
                    if pid == 0:
                        _serve_calls(connection, context, memory_bytes)
                    pids[sandbox_id] = pid
            elif sandbox_id in pids:
                _kill(pids.pop(sandbox_id))
    finally:
        for pid in pids.values():
            _kill(pid)
        os._exit(0)


def limit_cpu_time(seconds: float) -> None:
    """Gives this sandbox `seconds` of CPU time from now. A signal then ends it, even in native code."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    signal.setitimer(signal.ITIMER_REAL, seconds + _DEADLOCK_S)


def limit_memory(size_bytes: int) -> None:
    """Lets this sandbox grow by `size_bytes` from now."""
    if psutil.LINUX:
        limit = psutil.Process().memory_info().data + size_bytes
        with suppress(ValueError):  # There is a lower limit already.
            resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.getrlimit(resource.RLIMIT_DATA)[1]))


def _detach_from_owner() -> None:
    """Drops the owner's signal handlers and open files, among them its listening sockets."""
    faulthandler.disable()
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD, signal.SIGPROF, signal.SIGALRM):
        signal.signal(number, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for output in (1, 2):  # A library's last words may quote the client's text, which no log may hold.
        os.dup2(nowhere, output)
    os.closerange(3, max(map(int, os.listdir("/dev/fd"))) + 1)


def _kill(pid: int) -> None:
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)


def _serve_calls(connection: socket.socket, context: object, memory_bytes: int) -> NoReturn:
    try:
        os.close(_CONTROL_FD)
        gc.enable()
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # A thread pool does not survive a fork.
        os.environ["RUST_BACKTRACE"] = "0"  # Printing one deadlocks when memory has run out.
        limit_memory(memory_bytes)
        file = connection.makefile("rwb")
        while True:
            _write(file, _run(context, *pickle.load(file)))
    finally:
        os._exit(0)


def _run(context: object, cpu_s: float, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    limit_cpu_time(cpu_s)
    try:
        return function(context, *arguments)
    except MemoryError:
        raise
    except Exception as error:
        error.add_note("".join(traceback.format_tb(error.__traceback__)))  # A traceback does not pickle.
        return error
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
