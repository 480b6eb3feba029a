"""The types of settings' values, each with the ways that people write it."""

import json
import re
from collections.abc import Callable, Collection
from decimal import Decimal
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints

# As in vLLM, a small letter is a power of 1,000 and a capital one of 1,024.
_MULTIPLES = {"k": 10**3, "m": 10**6, "K": 1 << 10, "M": 1 << 20}


def one_of(other_names: dict[str, str] | None = None) -> BeforeValidator:
    """For a choice of words, which may be in any letter case, or go by one of `other_names`."""
    names = other_names or {}
    return _on_text(lambda text: names.get(text.lower(), text.lower()))


def among(names: Collection[str]) -> AfterValidator:
    """For a choice among more words than a signature should list."""

    def check(text: str) -> str:
        if text.lower() not in names:
            raise ValueError(f"it should be one of {', '.join(names)}")
        return text.lower()

    return AfterValidator(check)


def _on_text(convert: Callable[[str], Any]) -> BeforeValidator:
    return BeforeValidator(lambda value: convert(value) if isinstance(value, str) else value)


def _expand_multiple(text: str) -> str | int:
    if written := re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?)([kKmM])", text.strip()):
        return int(Decimal(written[1]) * _MULTIPLES[written[2]])
    return text


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise ValueError("it should be JSON") from None


def _split_origins(text: str) -> Any:
    """vLLM takes a JSON list."""
    return _parse_json(text) if text.lstrip().startswith("[") else text.split(",")


def _as_browsers_send(origin: str) -> str:
    if origin == "*":
        return origin
    url = urlsplit(origin.lower())
    if not (url.scheme and url.netloc) or url.path.strip("/") or url.query or "*" in origin:
        raise ValueError("an origin is *, or a scheme and a host, such as https://chat.example.com")
    default_port = {"http": ":80", "https": ":443"}.get(url.scheme, "")
    return f"{url.scheme}://{url.netloc.removesuffix(default_port)}"


def _as_path_prefix(text: str) -> str:
    if not re.fullmatch(r"[\w.~/-]*", text, re.ASCII):
        raise ValueError("it should be a path of letters, digits and . _ ~ -, such as /llm")
    return "".join(f"/{segment}" for segment in text.split("/") if segment)


def _as_host(text: str) -> str:
    if not re.fullmatch(r"([\w.-]+|\[[\da-fA-F:.]+\])(:\d+)?", text) or urlsplit(f"//{text}").port == 0:
        raise ValueError(
            "a host is a name or an address, with no scheme or path, such as cdn.example.com:8443"
        )
    return text.lower()


def _as_host_and_port(text: str) -> str:
    if not urlsplit(f"//{_as_host(text)}").port:
        raise ValueError("it should be HOST:PORT")
    return text.lower()


def _as_collector_url(text: str) -> str:
    url = urlsplit(text := text if "://" in text else f"grpc://{text}")
    if url.scheme not in ("grpc", "http", "https") or not url.hostname or url.port == 0:
        raise ValueError("it should be HOST:PORT, or a URL that begins with grpc, http or https")
    return text


def _as_modality_limits(given: Any) -> Any:
    """vLLM takes JSON, in which a limit may be an object with a `count`, and once took image=4,video=0."""
    if isinstance(given, str):
        is_json = given.lstrip().startswith("{")
        given = (
            _parse_json(given)
            if is_json
            else dict(each.strip().partition("=")[::2] for each in given.split(","))
        )
    if not isinstance(given, dict):
        return given
    return {name: each.get("count") if isinstance(each, dict) else each for name, each in given.items()}


def _only_images(limits: dict[str, int]) -> dict[str, int]:
    for name in limits.keys() - {"image"}:
        if limits[name]:
            raise ValueError(f"only images are served, so the limit of {name} should be 0")
    return limits


def _split_adapters(text: str) -> list[str]:
    """At commas, but not inside vLLM's JSON objects."""
    return re.findall(r"\{[^{}]*\}|[^,\s][^,]*", text)


def _as_named_adapter(given: Any) -> Any:
    """NAME=PATH. As in TGI, a path alone is also the name."""
    if isinstance(given, str) and given.lstrip().startswith("{"):
        given = _parse_json(given)
    if isinstance(given, dict):
        given = f"{given.get('name', '')}={given.get('path', '')}"
    if not isinstance(given, str):
        return given
    name, equals, path = map(str.strip, given.partition("="))
    if not re.fullmatch(ADAPTER_NAME, name) or (equals and not path):
        raise ValueError("it should be NAME=PATH, with a name of letters, digits and . _ : / @ + -")
    return f"{name}={path or name}"


ADAPTER_NAME = r"[A-Za-z0-9._:/@+-]{1,200}"
WITH_MULTIPLES = _on_text(_expand_multiple)
UNSET_IF_AUTO = _on_text(lambda text: None if text.lower() in ("auto", "-1") else text)

Text = Annotated[str, Field(min_length=1)]
Key = Annotated[str, Field(min_length=16, max_length=1024)]
Count = Annotated[int, Field(ge=1, lt=2**31)]
Workers = Annotated[int, Field(ge=1, le=4096)]
Ranks = Annotated[int, Field(ge=1, le=256)]
Positive = Annotated[float, Field(gt=0, le=1e8)]
Fraction = Annotated[float, Field(gt=0, le=1)]
Port = Annotated[int, Field(ge=0, le=65535)]
JsonObject = Annotated[dict[str, Any], _on_text(_parse_json)]
CollectorUrl = Annotated[str, AfterValidator(_as_collector_url)]
HostAndPort = Annotated[str, AfterValidator(_as_host_and_port)]
PathPrefix = Annotated[str, AfterValidator(_as_path_prefix)]

_Item = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Names = Annotated[tuple[_Item, ...], _on_text(lambda text: text.split(","))]
Origins = Annotated[tuple[Annotated[_Item, AfterValidator(_as_browsers_send)], ...], _on_text(_split_origins)]
NamedAdapters = Annotated[
    tuple[Annotated[str, BeforeValidator(_as_named_adapter)], ...], _on_text(_split_adapters)
]
Hosts = Annotated[tuple[Annotated[_Item, AfterValidator(_as_host)], ...], _on_text(_split_origins)]
ModalityLimits = Annotated[
    dict[str, Annotated[int, Field(ge=0, le=4096)]],
    BeforeValidator(_as_modality_limits),
    AfterValidator(_only_images),
]
