"""Computes a worker's grammar masks, in one sandbox for each grammar.

A step waits only briefly for them. So a grammar that is slow delays its own requests, and one that
crashes llguidance or passes a limit fails its own requests.
"""

import itertools
import threading
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor, wait
from weakref import WeakKeyDictionary, WeakValueDictionary

from engine.sampling.grammars import Grammars
from engine.sampling.matchers import TOKEN_CPU_S, Matchers
from engine.sandbox import ForkServer, Sandbox, SandboxEndedError
from engine.scheduling.sequence import Sequence

_STEP_WAIT_S = 0.04
_COMPILE_CPU_S = 10.0  # The front end has compiled it in less, but perhaps on a faster machine.
_MEMORY_BYTES = 2 << 30  # For all the sequences of one grammar.
_IDLE_GRAMMARS = 32  # How many grammars stay compiled though no request uses them.
_ENDED = f"a token took over {TOKEN_CPU_S:g} s, or too much memory; simplify it"

# A bit for each token that may come next, or why none may, or None if the mask is not ready.
Mask = bytes | str | None
_Masks = dict[int, list[bytes | str]]  # By cursor id: its next mask, and those after its draft tokens.


class Cursor:
    """One sequence's place in its grammar."""

    _ids = itertools.count()

    def __init__(self, compiled: "_Compiled", prompt_length: int) -> None:
        self.id = next(self._ids)
        self.compiled = compiled
        self.length = prompt_length  # How many of the sequence's tokens lie before this place.
        self.new_token_ids: list[int] = []  # Sampled since `job` was started.
        self.drafts: list[int] = []  # Of the step that is being sampled.
        self.job: Future[_Masks] | None = None
        self.drafts_of_job: list[int] = []

    def extend(self, token_ids: list[int], drafts: list[int]) -> None:
        self.length += len(token_ids)
        self.new_token_ids += token_ids
        self.drafts = drafts

    def mask_after(self, drafts: list[int]) -> Mask:
        """There is none after a draft token that the grammar forbids."""
        if not (self.job and self.job.done()) or drafts != self.drafts_of_job[: len(drafts)]:
            return None
        try:
            masks = self.job.result()[self.id]
        except SandboxEndedError:
            return _ENDED
        return masks[len(drafts)] if len(drafts) < len(masks) else None


class _Compiled:
    """A grammar's sandbox, and the thread that waits for it."""

    def __init__(self, sandbox: Sandbox, grammar: str) -> None:
        self.sandbox = sandbox
        self._thread = ThreadPoolExecutor(1, "masks")
        self.cursors: WeakValueDictionary[int, Cursor] = WeakValueDictionary()  # By request id.
        self._last_job: Future[None] | Future[_Masks]
        self._last_job = self._thread.submit(sandbox.call, _COMPILE_CPU_S, Matchers.compile, grammar)

    @property
    def is_busy(self) -> bool:
        return not self._last_job.done()

    @property
    def has_ended(self) -> bool:
        return not self.is_busy and self.sandbox.has_ended

    def advance(self, cursors: list[Cursor]) -> Future[_Masks]:
        token_ids = {each.id: (each.new_token_ids, each.drafts) for each in cursors}
        in_use = {each.id for each in self.cursors.values()}
        job = self._thread.submit(self.sandbox.call, TOKEN_CPU_S, Matchers.advance, token_ids, in_use)
        for cursor in cursors:
            cursor.new_token_ids = []
            cursor.job, cursor.drafts_of_job = job, cursor.drafts
        self._last_job = job
        return job


class MaskPool:
    """A worker's compiled grammars. The step loop and the thread that reads commands both call it."""

    def __init__(self, grammars: Grammars) -> None:
        self._server = ForkServer(Matchers(grammars), _MEMORY_BYTES)
        self._lock = threading.RLock()
        self._cursors: WeakKeyDictionary[Sequence, Cursor] = WeakKeyDictionary()
        self._compiled: dict[str, _Compiled] = {}  # By grammar, least recently used first.
        if grammars.folder:
            self._server.spawn()

    def compile(self, grammar: str) -> _Compiled:
        """Starts to compile a grammar that is not compiled yet, and does not wait for it."""
        with self._lock:
            if grammar in self._compiled and self._compiled[grammar].has_ended:
                self._evict(grammar)
            if grammar not in self._compiled:
                idle = [each for each, compiled in self._compiled.items() if not compiled.cursors]
                for each in idle[:-_IDLE_GRAMMARS]:
                    self._evict(each)
            compiled = self._compiled.pop(grammar, None) or _Compiled(self._server.new_sandbox(), grammar)
            self._compiled[grammar] = compiled
            return compiled

    def cursor_of(self, sequence: Sequence) -> Cursor | None:
        """None for a sequence that follows no grammar. A new cursor stands at the end of the prompt."""
        processing = sequence.request.sampling.logits_processing
        if not (processing and processing.grammar):
            return None
        if sequence not in self._cursors:
            with self._lock:
                compiled = self.compile(processing.grammar)
                cursor = Cursor(compiled, len(sequence.request.prompt))
                self._cursors[sequence] = compiled.cursors[sequence.id] = cursor
        return self._cursors[sequence]

    def cancel(self, request_id: int) -> None:
        """Kills the request's sandbox if it is busy and no other request uses it."""
        with self._lock:
            for grammar, compiled in list(self._compiled.items()):
                cursor = compiled.cursors.pop(request_id, None)
                if cursor and not compiled.cursors and compiled.is_busy:
                    self._evict(grammar)

    def advance(self, cursors: list[Cursor], rows: int) -> None:
        """Asks for the next masks, and waits a little. Each row that follows a grammar gives its cursor.

        `rows` is how many the step samples in all.
        """
        due = defaultdict(list)
        for cursor in dict.fromkeys(cursors):
            if cursor.new_token_ids or not cursor.job:
                due[cursor.compiled].append(cursor)
        with self._lock:
            started = {compiled.advance(own) for compiled, own in due.items()}
        late = [each.job for each in cursors if each.job and each.job not in started and not each.job.done()]
        # A mask that an earlier step missed is waited for again only if that delays no other row.
        wait(set(late) if len(late) == rows else started, _STEP_WAIT_S)

    def _evict(self, grammar: str) -> None:
        self._compiled.pop(grammar).sandbox.kill()
