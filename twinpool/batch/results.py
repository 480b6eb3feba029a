"""The output file, which is also the record of what has been done."""

import fcntl
import json
import os
import sqlite3
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from pydantic_core import to_json

from engine.errors import SetupError
from twinpool.batch.lines import Line
from twinpool.errors import RequestError
from twinpool.openai_api.replies import error_object

_ID_PREFIX = "batch_req_"  # And then the input's line number.
_LINE_START = b'{"id":"' + _ID_PREFIX.encode()


class Results:
    """Each result is one appended line, so a kill leaves at most half of the last."""

    def __init__(self, path: Path) -> None:
        self._path, self._stack = path, ExitStack()
        self.earlier = self.written = self.errors = 0

    def __enter__(self) -> Self:
        with self._stack as stack:
            try:
                self._file = stack.enter_context(self._path.open("a+b"))
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # The ids are kept in a temporary file, so that memory does not grow with the batch.
                self._ids = sqlite3.connect("")
                stack.callback(self._ids.close)
                self._ids.execute("create table done (key text primary key) without rowid")
                self._ids.execute("create table seen (custom_id text primary key, line int) without rowid")
                self._read_earlier()
            except BlockingIOError:
                raise SetupError(f"another batch is writing to {self._path}") from None
            except OSError as error:
                raise SetupError(f"cannot write to {self._path}: {error.strerror or error}") from None
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def to_do(self, line: Line) -> Line | None:
        """None if it has its result. An id belongs to the first line that has it."""
        if line.custom_id is not None:
            self._ids.execute("insert or ignore into seen values (?, ?)", (line.custom_id, line.number))
            (first,) = self._ids.execute(
                "select line from seen where custom_id = ?", (line.custom_id,)
            ).fetchone()
            if first != line.number:
                line = replace(line, custom_id=None, problem=f"it repeats the custom_id of line {first}")
        done = self._ids.execute("select 1 from done where key = ?", (_key(line.custom_id, line.number),))
        return None if done.fetchone() else line

    def add(self, line: Line, request_id: str, outcome: dict[str, Any] | RequestError) -> None:
        response: dict[str, Any] = {"status_code": 200, "request_id": request_id, "body": outcome}
        error = None
        if isinstance(outcome, RequestError):
            response |= {"status_code": outcome.status, "body": error_object(outcome)}
            error = {"code": outcome.code or "invalid_request", "message": str(outcome)}
        result = {
            "id": f"{_ID_PREFIX}{line.number}",
            "custom_id": line.custom_id,
            "response": response,
            "error": error,
        }
        try:
            self._file.write(to_json(result) + b"\n")
            self._file.flush()
        except OSError as failure:
            raise SetupError(f"cannot write to {self._path}: {failure.strerror}") from None
        self.written += 1
        self.errors += error is not None

    def _read_earlier(self) -> None:
        self._file.seek(0)
        raw = b"\n"
        for number, raw in enumerate(self._file, 1):
            try:
                if raw.strip():
                    result = json.loads(raw)
                    key = _key(result["custom_id"], int(result["id"].removeprefix(_ID_PREFIX)))
                    self.errors += result["error"] is not None
                    self.earlier += self._ids.execute(
                        "insert or ignore into done values (?)", (key,)
                    ).rowcount
            except (ValueError, KeyError, TypeError, AttributeError):
                if raw.endswith(b"\n") or not _LINE_START.startswith(raw[: len(_LINE_START)].rstrip(b"\0")):
                    raise SetupError(
                        f"line {number} of {self._path} is not a result of `twinpool batch`, so nothing is "
                        "added to it; name a new file for the output"
                    ) from None
                self._file.truncate(self._file.seek(-len(raw), os.SEEK_END))
                return
        if not raw.endswith(b"\n"):
            self._file.write(b"\n")


def _key(custom_id: str | None, line_number: int) -> str:
    return f"line {line_number}" if custom_id is None else f"id {custom_id}"
