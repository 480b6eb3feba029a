"""Reads traces, which have times and lengths, and files of real prompts."""

import csv
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from engine.errors import SetupError
from twinpool.load.cells import CellError, read_counts, read_times_s
from twinpool.load.workload import MAX_REQUESTS, MAX_TOKENS, Item, Workload
from twinpool.text_files import open_text

_TITLE_LINES = 30  # The header is looked for among this many.
_LENGTH = "(tokens?|length|len|size|tokencount)"
_ROLES = {
    "time": "(request|arrival|start|created)?(timestamp|time|ts|date|datetime|at)"
    "(s|secs?|seconds|ms|us|ns|utc)?|arrival(ms|s)?|arrivedat|t",
    "prompt length": f"(num|n)?(context|input|prompt|prefill|request|in){_LENGTH}?|isl|tokensin",
    "answer length": f"(num|n)?(generated|output|completion|decode|response|out){_LENGTH}?|osl|tokensout",
}
_CHARS_PER_TOKEN = 4

_Row = tuple[int, dict[str, Any]]  # With its line.


@dataclass(frozen=True)
class TraceFormat:
    columns: tuple[str, ...] | None = None  # The time's, the prompt length's and the answer length's.
    time_unit: str | None = None


def read_trace(path: Path, told: TraceFormat, limit: int | None = None) -> Workload:
    """Reads only the first `limit` requests."""
    with open_text(path) as file:
        rows = _at_most(path, _rows(path, file, told), limit)
    names = _find_columns(rows[0][1], told)
    if not names:
        raise _no_columns(path, told)
    time, *lengths = names
    keys = {_plain(name): name for name in rows[0][1]}
    is_mooncakes = [*map(_plain, names)] == ["timestamp", "inputlength", "outputlength"]
    named_unit = re.search(r"(?:[\W_]|(?<=time)|(?<=stamp))(ms|us|ns)\W*$", time.lower())
    unit = told.time_unit or (named_unit[1] if named_unit else "ms" if is_mooncakes else None)

    def column(name: str) -> list[tuple[int, str]]:
        cells = [(line, "" if (value := row.get(name)) is None else str(value).strip()) for line, row in rows]
        for line, _ in filter(lambda cell: not cell[1], cells):
            raise SetupError(f"{path}, line {line}: {name} is missing")
        return cells

    try:
        times_s = read_times_s(column(time), unit)
        inputs, outputs = (read_counts(column(name), MAX_TOKENS) for name in lengths)
    except CellError as error:
        raise SetupError(f"{path}, {error}") from None
    numbers: dict[str, int] = {}
    blocks = [_block_ids(row.get(keys.get("hashids", "")), numbers) for _, row in rows]
    items = [
        Item(*fields)
        for fields in zip(times_s, inputs, outputs, blocks, strict=True)
        if fields[1] and fields[2]
    ]
    if not items:
        raise SetupError(f"every request in {path} has a length of 0")
    notes = [f"{len(rows) - len(items):,} requests with a length of 0 are left out"] * (
        len(items) < len(rows)
    )
    notes += [f"only the first {len(rows):,} requests of {path.name} were read"] * (len(rows) == limit)
    items.sort(key=lambda item: item.arrival_s)
    start_s = items[0].arrival_s
    return Workload(
        [
            Item(each.arrival_s - start_s, each.input_tokens, each.output_tokens, each.block_ids)
            for each in items
        ],
        tuple(notes),
    )


def read_prompts(path: Path, default_output_tokens: int, limit: int | None = None) -> Workload:
    """JSON lines with a `prompt` or `messages`, bare or as the `body` of a batch file's line."""
    items = []
    with open_text(path) as file:
        for line, row in _at_most(path, _json_rows(path, _numbered(file)), limit):
            body = {
                _plain(key): value
                for key, value in (row["body"] if isinstance(row.get("body"), dict) else row).items()
            }
            prompt = body.get("messages") or body.get("prompt")
            count = next(
                filter(None, map(body.get, ("maxcompletiontokens", "maxtokens", "outputtokens"))),
                default_output_tokens,
            )
            if not (prompt and isinstance(prompt, str | list)):
                raise SetupError(f"{path}, line {line}: there is no prompt and there are no messages")
            try:
                (outputs,) = read_counts([(line, str(count))], MAX_TOKENS)
            except CellError as error:
                raise SetupError(f"{path}, {error}") from None
            items.append(Item(0.0, 1 + len(str(prompt)) // _CHARS_PER_TOKEN, outputs, prompt=prompt))
    return Workload(items)


def _at_most(path: Path, rows: Iterator[_Row], limit: int | None) -> list[_Row]:
    found = list(islice(rows, limit or MAX_REQUESTS + 1))
    if len(found) > MAX_REQUESTS:
        raise SetupError(f"{path} has over {MAX_REQUESTS:,} requests; take fewer with --requests")
    if not found:
        raise SetupError(f"{path} has no requests")
    return found


def _numbered(file: Iterable[str]) -> Iterator[tuple[int, str]]:
    return (
        (number, text) for number, line in enumerate(file, 1) if (text := line.strip(" \r\n\ufeff")).strip()
    )


def _rows(path: Path, file: Iterable[str], told: TraceFormat) -> Iterator[_Row]:
    lines = _numbered(file)
    for number, text in islice(lines, _TITLE_LINES):
        if text.lstrip().startswith(("{", "[")):
            return _json_rows(path, chain([(number, text)], lines))
        for delimiter in ",;\t| ":
            header = _cells(path, number, text, delimiter)
            if _find_columns(header, told):
                return _csv_rows(path, lines, header, delimiter)
    raise _no_columns(path, told)


def _csv_rows(
    path: Path, lines: Iterator[tuple[int, str]], header: list[str], delimiter: str
) -> Iterator[_Row]:
    for number, text in lines:
        cells = _cells(path, number, text, delimiter)
        if any(cells[len(header) :]):
            raise SetupError(
                f"{path}, line {number}: it has {len(cells)} values, and the header {len(header)}"
            )
        if any(cells) and cells != header and not text.startswith("#"):
            yield number, dict(zip(header, cells, strict=False))


def _cells(path: Path, number: int, text: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error as error:
        raise SetupError(f"{path}, line {number}: {error}") from None


def _json_rows(path: Path, lines: Iterator[tuple[int, str]]) -> Iterator[_Row]:
    for number, text in lines:
        try:
            row = json.loads(text)
        except (ValueError, RecursionError):
            row = None
        if not isinstance(row, dict):
            raise SetupError(f"{path}, line {number}: each line should be one JSON object")
        yield number, row


def _find_columns(names: Iterable[str], told: TraceFormat) -> list[str] | None:
    patterns = [re.escape(_plain(name)) for name in told.columns] if told.columns else _ROLES.values()
    found = [[name for name in names if re.fullmatch(pattern, _plain(name))] for pattern in patterns]
    if not all(found):
        return None
    for role, candidates in zip(_ROLES, found, strict=True):
        if len(candidates) > 1:
            raise SetupError(
                f"the {role} may be {' or '.join(map(repr, candidates))}; name three columns with --columns"
            )
    return [candidates[0] for candidates in found]


def _no_columns(path: Path, told: TraceFormat) -> SetupError:
    wanted = ", ".join(told.columns) if told.columns else "a time, a prompt length and an answer length"
    return SetupError(f"{path} has no header with {wanted}; --columns TIME,INPUT,OUTPUT takes other names")


def _block_ids(value: Any, numbers: dict[str, int]) -> tuple[int, ...]:
    """Numbered from 0, whatever they were."""
    names = map(str, value) if isinstance(value, list) else re.findall(r"[\w-]+", str(value or ""))
    return tuple(numbers.setdefault(name, len(numbers)) for name in names)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
