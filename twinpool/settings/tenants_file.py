"""Reads `--tenants-file`. No error quotes the file, since it holds keys."""

import hashlib
import re
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from engine.errors import SetupError
from twinpool.settings.sources import spelling_of
from twinpool.settings.value_types import WITH_MULTIPLES, Count, Names

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@-]{0,62}")  # Fit for a log's line and a metric's label.
_DIGEST = "sha256:"


def _any_spelling(given: Any) -> Any:
    if not isinstance(given, dict):
        return given
    return {spelling_of(key): value for key, value in given.items() if value not in ("", "null", "~")}


class TenantConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    keys: Annotated[Names, Field(repr=False)] = ()
    max_concurrent_requests: Count | None = None
    tokens_per_minute: Annotated[int, WITH_MULTIPLES, Field(ge=1, le=10**15)] | None = None
    share: Annotated[float, Field(ge=0.001, le=1000)] = 1.0
    highest_priority: Annotated[int, Field(ge=-(2**63), lt=2**63)] = 0

    @property
    def key_hashes(self) -> set[bytes]:
        return {
            bytes.fromhex(key.removeprefix(_DIGEST)) if key.startswith(_DIGEST) else key_hash(key)
            for key in self.keys
        }


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format: Literal["1"] = "1"
    tenants: dict[str, Annotated[TenantConfig, BeforeValidator(_any_spelling)]]


class _Loader(yaml.BaseLoader):
    """Leaves every value as text, and refuses a name that is given twice."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping, seen = super().construct_mapping(node, deep), set()
        for key, _ in node.value:
            if key.value in seen:
                raise ValueError(f"line {key.start_mark.line + 1} repeats a name")
            seen.add(key.value)
        return mapping


def key_hash(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="backslashreplace")).digest()


def parse_tenants(content: bytes) -> dict[str, TenantConfig]:
    try:
        tenants = _File.model_validate(_any_spelling(yaml.load(content, _Loader)) or {}).tenants
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise SetupError(f"line {mark.line + 1} is not YAML" if mark else "it is not text") from None
    except ValidationError as invalid:
        raise SetupError(_describe(invalid)) from None
    except ValueError as error:
        raise SetupError(str(error)) from None
    owners: dict[bytes, str] = {}
    for name, config in tenants.items():
        if not _NAME.fullmatch(name):
            raise SetupError("a tenant's name is up to 63 letters, digits and . _ @ -")
        if any(
            key.startswith(_DIGEST) and not re.fullmatch(r"\w+:[\da-fA-F]{64}", key) for key in config.keys
        ):
            raise SetupError(f"a key of {name} begins with {_DIGEST} and does not go on with 64 hex digits")
        for digest in config.key_hashes:
            if owners.setdefault(digest, name) != name:
                raise SetupError(f"{owners[digest]} and {name} have the same key")
    return tenants


def _describe(invalid: ValidationError) -> str:
    error = invalid.errors()[0]
    path = [str(part) for part in error["loc"][:3]]
    if error["type"] == "extra_forbidden":  # It may be a key in the wrong place, so it is not named.
        fields = TenantConfig.model_fields if len(path) > 1 else _File.model_fields
        return f"{'.'.join(path[:-1]) or 'it'} has a field that is none of {', '.join(fields)}"
    reason = "it should be a mapping" if error["type"] == "model_type" else error["msg"]
    return f"{'.'.join(path) or 'the file'}: {reason.replace('Input should', 'it should')}"
