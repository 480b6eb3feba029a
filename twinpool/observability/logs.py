"""The log: lines of text or of JSON, on standard error. No prompt, output or key goes into it."""

import json
import logging
import os
import time
import traceback
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from twinpool.serving.admission import RequestContext

log = logging.getLogger("twinpool")


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        when = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = getattr(record, "fields", None) or {"message": record.getMessage()}
        return json.dumps({"time": when, "level": record.levelname.lower(), **fields})


def configure(style: Literal["text", "json"] = "text", level: int = logging.INFO) -> None:
    handler = logging.StreamHandler()
    text = logging.Formatter("%(asctime)s %(levelname)-7s %(message)s", "%H:%M:%S")
    handler.setFormatter(_JsonLines() if style == "json" else text)
    log.handlers, log.propagate = [handler], False
    log.setLevel(level)
    if style == "json":
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def current_options() -> tuple[Literal["text", "json"], int]:
    """The arguments with which `configure` gives another process the same log."""
    is_json = any(isinstance(handler.formatter, _JsonLines) for handler in log.handlers)
    return "json" if is_json else "text", log.level


def log_call(call: "RequestContext") -> None:
    fields: dict[str, Any] = {"id": call.id, "route": call.route, "status": call.status, "code": call.code}
    fields["tenant"] = call.tenant.name or None
    if call.timelines:
        fields |= {
            "prompt_tokens": call.prompt_tokens,
            "cached_tokens": call.cached_tokens,
            "completion_tokens": call.completion_tokens,
            "ttft_ms": None if (ttft_s := call.ttft_s) is None else round(1000 * ttft_s, 1),
            "longest_gap_ms": round(1000 * call.longest_itl_s, 1),
            "resumes": sum(each.resumes for each in call.timelines),
            "workers": ",".join(dict.fromkeys(name for each in call.timelines for name in each.workers)),
        }
    fields["total_ms"] = round(1000 * (time.monotonic() - call.arrived_s), 1)
    text = " ".join(f"{name}={value}" for name, value in fields.items() if value not in (None, ""))
    if call.reason:  # It can hold a client's own words, so it is quoted.
        fields["reason"] = call.reason
        text += f" reason={json.dumps(call.reason)}"
    log.info("request %s", text, extra={"fields": {"message": "request", **fields}})


def log_defect(call: "RequestContext", error: Exception) -> None:
    """Logs a traceback, but not the error's message, which could quote the prompt.

    An error that was raised in a sandbox has that process's frames in its notes.
    """
    frames = "".join([*traceback.format_tb(error.__traceback__), *getattr(error, "__notes__", ())])
    log.error("request %s failed. Traceback:\n%s%s", call.id, frames, type(error).__name__)
