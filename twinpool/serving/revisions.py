"""Whether another checkpoint can take the running model's place in a rolling update."""

import json
from dataclasses import asdict
from typing import Any

from engine.errors import SetupError
from twinpool.serving.model import Model

_SET_BY_SAVING = ("_name_or_path", "transformers_version", "use_cache")


def require_only_weights_differ(running: Model, new: Model) -> None:
    """The front end keeps its tokenizer, template and limits through an update."""
    for what, of in (
        ("config", _config),
        ("vocabulary", _vocabulary),
        ("chat template or special tokens", lambda model: model.tokenizer.describe()),
        ("sampling defaults", lambda model: model.sampling_defaults),
    ):
        if of(running) != of(new):
            raise SetupError(f"{new.source} differs in its {what}, and only weights change without a restart")


def _config(model: Model) -> object:
    def comparable(fields: list[tuple[str, Any]]) -> dict[str, Any]:
        return {
            name: json.loads(value) | dict.fromkeys(_SET_BY_SAVING) if name == "config_json" else value
            for name, value in fields
        }

    return asdict(model.spec, dict_factory=comparable)


def _vocabulary(model: Model) -> object:
    tokenizer = model.tokenizer
    return tokenizer.eos_token_ids, list(map(tokenizer.token_bytes, range(model.spec.vocab_size)))
