"""Reads a folder of agent sessions, a JSON file for each, in the form of kv-cache-tester's traces."""

from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from engine.errors import SetupError
from twinpool.bench.sessions import LONGEST_PAUSE_S, Session, Sessions
from twinpool.bench.workload import MAX_TOKENS, Item

_MAX_FILE_BYTES = 256 << 20


class _Entry(BaseModel, allow_inf_nan=False):
    """A request, or a subagent with requests of its own, whose times count from its start."""

    t: float
    input_tokens: int = Field(0, alias="in", ge=0, le=MAX_TOKENS)
    output_tokens: int = Field(0, alias="out", ge=0, le=MAX_TOKENS)
    hash_ids: tuple[int, ...] = ()
    think_time: float | None = None
    api_time: float | None = None
    requests: list["_Entry"] = []


class _File(BaseModel):
    block_size: int = Field(64, ge=1)
    tool_tokens: int = Field(0, ge=0, le=MAX_TOKENS)
    requests: list[_Entry]


def read_sessions(folder: Path) -> Sessions:
    files = sorted(
        each for each in folder.rglob("*") if each.suffix.lower() == ".json" and each.name[0] != "."
    )
    sessions = [session for session in map(_read, files) if session.turns]
    if not sessions:
        raise SetupError(f"{folder} has no session: a .json file with a list of `requests`")
    return Sessions(sessions, (f"pauses are cut to {LONGEST_PAUSE_S:g} s, and subagents run one at a time",))


def _read(path: Path) -> Session:
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise SetupError(f"{path} is over the limit of {_MAX_FILE_BYTES >> 20} MiB for a session")
        file = _File.model_validate_json(path.read_text("utf-8-sig"))
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot read {path}: {getattr(error, 'strerror', 'it is not UTF-8')}") from None
    except ValidationError as invalid:
        first = invalid.errors()[0]
        raise SetupError(
            f"{path} is no session: {'.'.join(map(str, first['loc']))}: {first['msg']}"
        ) from None
    timed = [(each.t, each) for each in file.requests]
    timed += [(outer.t + each.t, each) for outer in file.requests for each in outer.requests]
    turns, answered_s = [], None
    for sent_s, entry in sorted(timed, key=lambda each: each[0]):
        if entry.input_tokens:
            since_answer_s = 0.0 if answered_s is None else sent_s - answered_s
            pause_s = since_answer_s if entry.think_time is None else entry.think_time
            lengths = (entry.input_tokens, max(1, entry.output_tokens))
            turns.append(
                Item(min(max(0.0, pause_s), LONGEST_PAUSE_S), *lengths, entry.hash_ids, file.block_size)
            )
            answered_s = sent_s + (entry.api_time or 0.0)
    tools = turns[0].block_ids[: file.tool_tokens // file.block_size] if turns else ()
    return Session(turns, tools)
