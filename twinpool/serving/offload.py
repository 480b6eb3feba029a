"""Runs the front end's costly work in sandboxes, where it can neither stall nor crash the event loop."""

import asyncio
import hashlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from engine.sandbox import ForkServer, Sandbox, SandboxEndedError
from twinpool.errors import RequestError

if TYPE_CHECKING:
    from twinpool.serving.model import Model

MAX_GRAMMAR_CHARS = 256 << 10
GRAMMAR_CPU_S, BODY_CPU_S, IMAGE_CPU_S = 2.0, 20.0, 20.0
IMAGE_SANDBOXES = 4

_INLINE_BODY_BYTES = 4 << 10  # Such a body takes about a millisecond, and none takes long.
_LARGE_BODY_BYTES, _LARGE_GRAMMAR_CHARS = 256 << 10, 16 << 10
_MIN_MEMORY_BYTES = 192 << 20
_MEMORY_BYTES_PER_TOKEN = 1536  # Tokenizing a prompt that fills the context must fit.
_GRAMMARS_REMEMBERED = 4096

_Result = TypeVar("_Result")


class _Pool:
    """Runs up to `size` jobs at once, each in a sandbox, and queues the rest."""

    def __init__(self, server: ForkServer, size: int, reuses: bool) -> None:
        self._server, self._reuses = server, reuses
        self._slots, self._threads = asyncio.Semaphore(size), ThreadPoolExecutor(size, "sandbox")
        self._idle: list[Sandbox] = []

    async def run(self, cpu_s: float, function: Callable[..., _Result], *arguments: Any) -> _Result:
        """Runs one job. Cancelling kills its sandbox, so work that is given up stops."""
        async with self._slots:
            sandbox = self._take()
            job = self._threads.submit(sandbox.call, cpu_s, function, *arguments)
            try:
                return await asyncio.wrap_future(job)
            finally:
                if self._reuses and job.done():
                    self._idle.append(sandbox)
                else:
                    sandbox.kill()

    def _take(self) -> Sandbox:
        while self._idle:
            if not (sandbox := self._idle.pop()).has_ended:
                return sandbox
            sandbox.kill()  # So that the server reaps it.
        return self._server.new_sandbox()


@dataclass(frozen=True)
class _Pools:
    """Large inputs have a pool of their own, so that they delay only each other."""

    small: _Pool
    large: _Pool  # It uses a sandbox once, which returns the memory.

    @classmethod
    def of(cls, server: ForkServer) -> "_Pools":
        return cls(_Pool(server, size=4, reuses=True), _Pool(server, size=1, reuses=False))


class Offloader:
    def __init__(self, model: "Model", may_fork: bool = False) -> None:
        """Unless it may fork this process, the fork server is a new Python, which takes seconds to start."""
        self._model = model
        model.grammars.load()
        memory_bytes = max(_MIN_MEMORY_BYTES, _MEMORY_BYTES_PER_TOKEN * model.spec.context_length)
        self._memory = f"{memory_bytes >> 20} MiB of memory"
        self.server = ForkServer(model, memory_bytes)
        if may_fork:
            self.server.fork()
        self._for_bodies, self._for_grammars = _Pools.of(self.server), _Pools.of(self.server)
        self._for_images = _Pool(self.server, IMAGE_SANDBOXES, reuses=False)
        self._valid_grammars: dict[bytes, None] = {}  # Their hashes, oldest first.

    async def read(self, function: Callable[["Model", bytes], _Result], body: bytes) -> _Result:
        """Gives `function(model, body)`. The function and its result must pickle."""
        if len(body) <= _INLINE_BODY_BYTES:
            return function(self._model, body)
        pool = self._for_bodies.large if len(body) > _LARGE_BODY_BYTES else self._for_bodies.small
        with suppress(SandboxEndedError):
            return await pool.run(BODY_CPU_S, function, body)
        raise RequestError(
            f"The body takes over {self._memory} or {BODY_CPU_S:g} s to parse and tokenize; send less.",
            status=413,
        )

    async def process_image(self, function: Callable[..., _Result], image: str | bytes) -> _Result:
        """Gives `function(model, image)`, or raises `SandboxEndedError`."""
        return await self._for_images.run(IMAGE_CPU_S, function, image)

    async def check_grammar(self, grammar: str, param: str) -> None:
        if len(grammar) > MAX_GRAMMAR_CHARS:
            message = (
                f"{param} makes a grammar of {len(grammar)} characters, and the limit is {MAX_GRAMMAR_CHARS}."
            )
            raise RequestError(message, param)
        digest = hashlib.sha256(grammar.encode(errors="surrogatepass")).digest()
        if digest in self._valid_grammars:
            return
        pool = self._for_grammars.large if len(grammar) > _LARGE_GRAMMAR_CHARS else self._for_grammars.small
        try:
            await pool.run(GRAMMAR_CPU_S, _compile, grammar)
        except ValueError as error:
            raise RequestError(f"{param} cannot be enforced", param, detail=str(error)) from None
        except SandboxEndedError:
            message = (
                f"{param} is nested too deeply, or takes over {GRAMMAR_CPU_S:g} s or {self._memory} "
                "to compile; simplify it."
            )
            raise RequestError(message, param) from None
        self._valid_grammars[digest] = None
        if len(self._valid_grammars) > _GRAMMARS_REMEMBERED:
            del self._valid_grammars[next(iter(self._valid_grammars))]

    def close(self) -> None:
        self.server.close()


def _compile(model: "Model", grammar: str) -> None:
    model.grammars.compiled(grammar)
