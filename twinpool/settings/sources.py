"""Reads settings from flags, the environment and a YAML file, which win in that order."""

import difflib
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import yaml
from pydantic import TypeAdapter, ValidationError

from engine.errors import SetupError, first_line
from twinpool.settings.declaration import ABOUT, LISTS, SWITCHES, Settings
from twinpool.settings.other_servers import AMBIGUOUS, OTHER_FLAGS

NAME_OF = {spelling: name for name, about in ABOUT.items() for spelling in (name, *about.also)}

_VARIABLES = {name: f"TWINPOOL_{name.upper()}" for name in ("api_key", "admin_key", "cluster_key")}
_NULL = "tag:yaml.org,2002:null"


@dataclass(frozen=True)
class Given:
    """One value as the user wrote it."""

    key: str
    # Text is split at commas if the setting takes several values. A list's items are not. None is a key
    # without a value, which leaves its setting unset.
    value: str | tuple[str, ...] | None
    where: str  # How an error refers to it.

    @classmethod
    def of_python(cls, key: str, value: object) -> "Given":
        if isinstance(value, list | tuple):
            return cls(key, tuple(map(str, value)), key)
        return cls(key, json.dumps(value) if isinstance(value, dict) else str(value), key)


def load_settings(flags: Iterable[Given], config: Path | None = None) -> Settings:
    """Raises one `SetupError` that names everything which is wrong."""
    environment = [
        Given(key, os.environ[name], name) for key, name in _VARIABLES.items() if name in os.environ
    ]
    problems: list[str] = []
    given: dict[str, Given] = {}
    for source in (_read_file(config) if config else (), environment, flags):
        given |= _by_name(source, problems)
    problems += _ambiguous_data_parallel(given)
    try:
        settings = Settings.model_validate({name: each.value for name, each in given.items()})
    except ValidationError as invalid:
        problems += _describe(invalid, given)
    if len(problems) > 1:
        raise SetupError("\n  ".join([f"{len(problems)} settings cannot be used:", *problems]))
    if problems:
        raise SetupError(problems[0])
    return settings


def spelling_of(key: str) -> str:
    return key.strip().lower().lstrip("-").replace("-", "_")


def is_switch(spelling: str) -> bool:
    """Whether it is a flag that needs no value: `enforce_eager`, or `no_enforce_eager`."""
    plain = spelling.removeprefix("no_")
    return NAME_OF.get(plain) in SWITCHES or (plain in OTHER_FLAGS and OTHER_FLAGS[plain].is_switch)


def _by_name(values: Iterable[Given], problems: list[str]) -> dict[str, Given]:
    """One source's values, under the names of their settings."""
    found: dict[str, Given] = {}
    for written in values:
        try:
            meant = _translate(written)
        except SetupError as error:
            problems.append(str(error))
            continue
        for name, value in meant.items():
            earlier = found.setdefault(name, value)
            if earlier.value != value.value:
                problems.append(_disagreement(name, earlier, value))
    return found


def _ambiguous_data_parallel(given: dict[str, Given]) -> list[str]:
    """Beside either switch, other servers count one worker's ranks with the flag that counts workers here."""
    workers = given.get("workers")
    is_wide = any(name in given for name in ("enable_expert_parallel", "enable_dp_attention"))
    if not (is_wide and workers and spelling_of(workers.key) != "workers" and workers.value != "1"):
        return []
    return [
        f"{workers.where} is ambiguous beside expert parallelism: for one worker of N ranks pass `--tp N "
        "--enable-dp-attention --enable-expert-parallel`, and for N workers pass `--workers N`"
    ]


def _translate(given: Given) -> dict[str, Given]:
    """The settings that a key stands for, whichever server's it is."""
    spelling = spelling_of(given.key)
    if spelling.startswith("no_") and is_switch(spelling):
        spelling, given = spelling.removeprefix("no_"), _negated(given)
    if spelling in NAME_OF:
        return {} if given.value is None else {NAME_OF[spelling]: given}
    if spelling not in OTHER_FLAGS:
        raise SetupError(f"{given.where} is not a setting; {_hint(spelling)}")
    if given.value is None:
        return {}
    text = given.value if isinstance(given.value, str) else ",".join(given.value)
    try:
        meaning = OTHER_FLAGS[spelling].meaning(text)
    except ValueError:
        raise SetupError(f"{given.where} cannot be {text!r}") from None
    if isinstance(meaning, str):
        raise SetupError(f"{given.where} is not supported: {meaning}")
    return {name: replace(given, value=value) for name, value in meaning.items()}


def _negated(given: Given) -> Given:
    if given.value is None:
        return given
    try:
        return replace(given, value=str(not TypeAdapter(bool).validate_python(given.value)).lower())
    except ValidationError:
        raise SetupError(f"{given.where} cannot be {given.value!r}: it should be true or false") from None


def _hint(spelling: str) -> str:
    whole, dot, _ = spelling.partition(".")  # vLLM can set one key of a JSON flag so.
    if dot and (whole in NAME_OF or whole in OTHER_FLAGS):
        return f"give --{whole.replace('_', '-')} one JSON object, or leave it out"
    known = [*NAME_OF, *OTHER_FLAGS]
    abbreviated = [each for each in known if each.startswith(spelling)]
    near = (
        abbreviated if len(abbreviated) == 1 else difflib.get_close_matches(spelling, known, 1, cutoff=0.85)
    )
    if near:
        return f"did you mean {near[0].replace('_', '-')}?"
    return "leave it out, or find its counterpart in `twinpool serve --help`"


def _disagreement(name: str, first: Given, second: Given) -> str:
    values = "they differ" if ABOUT[name].secret else f"one is {first.value!r} and the other {second.value!r}"
    notes = [AMBIGUOUS[key] for each in (first, second) if (key := spelling_of(each.key)) in AMBIGUOUS]
    return "; ".join([f"{first.where} and {second.where} are the same setting, but {values}", *notes])


def _describe(invalid: ValidationError, given: dict[str, Given]) -> list[str]:
    """One line for each setting that is wrong, or for settings that exclude each other."""
    lines: dict[str, str] = {}
    for error in invalid.errors():
        name = str(error["loc"][0]) if error["loc"] else ""
        reason = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        if not name:
            line = reason
        elif error["type"] == "string_too_short" and name in LISTS:
            line = f"{given[name].where} has an empty value"
        elif ABOUT[name].secret:
            line = f"{given[name].where} is malformed: {reason}"
        else:
            line = f"{given[name].where} cannot be {given[name].value!r}: {reason}"
        lines.setdefault(name, line)
    return list(lines.values())


def _read_file(path: Path) -> list[Given]:
    """Values stay text, so a key means exactly what its flag does, and a repeated key is seen."""
    try:
        root = yaml.compose(path.read_bytes(), yaml.CSafeLoader)
        if root is None or root.tag == _NULL:
            return []
        if not isinstance(root, yaml.MappingNode):
            raise SetupError(f"{path} should hold lines of the form `setting: value`")
        return [_read_entry(key, value, path) for key, value in root.value]
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise SetupError(f"{path} is not valid YAML at line {line}: {error.problem}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise SetupError(f"{path} is not YAML in UTF-8 or UTF-16: {first_line(error)}") from None


def _read_entry(key: yaml.Node, value: yaml.Node, path: Path) -> Given:
    name = key.value if isinstance(key, yaml.ScalarNode) else "?"
    spelling, where = spelling_of(name), f"{name!r} ({path}, line {key.start_mark.line + 1})"
    setting, is_foreign = NAME_OF.get(spelling), spelling in OTHER_FLAGS
    if isinstance(value, yaml.ScalarNode):
        return Given(name, None if value.tag == _NULL else value.value.strip(), where)
    if isinstance(value, yaml.SequenceNode) and (setting in LISTS or is_foreign):
        items = [_item_text(item, where) for item in value.value]
        return Given(name, tuple(items) or None, where)
    if setting == "hf_overrides" or is_foreign:
        return Given(name, _as_json(value, where), where)
    raise SetupError(f"{where} should have a single value; the file has no sections")


def _item_text(item: yaml.Node, where: str) -> str:
    if not isinstance(item, yaml.ScalarNode):
        raise SetupError(f"{where} should be a list of single values")
    return "" if item.tag == _NULL else str(item.value).strip()


def _as_json(node: yaml.Node, where: str) -> str:
    try:
        return json.dumps(yaml.safe_load(yaml.serialize(node)))
    except (TypeError, ValueError) as error:
        raise SetupError(f"{where} cannot be written as JSON: {first_line(error)}") from None
