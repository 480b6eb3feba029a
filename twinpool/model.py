"""What the front end knows of the model: its shape, its text and where its files are."""

import json
from dataclasses import dataclass
from pathlib import Path

from cluster.wishes import Wishes
from engine.errors import SetupError
from engine.grammars import Grammars
from engine.models.config import built_in_spec, read_spec
from engine.models.dummy import is_built_in
from engine.models.files import fetch_description
from engine.models.spec import ModelSpec
from twinpool.errors import RequestError
from twinpool.options import Options
from twinpool.settings import Settings, flag
from twinpool.text.chat import Chat
from twinpool.text.dummy import DummyTokenizer
from twinpool.text.tokenizer import Tokenizer

_SAMPLING_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class Model:
    source: str  # As the operator gave it.
    names: tuple[str, ...]  # What requests may call it. Replies use the first.
    folder: Path | None  # None for a built-in shape.
    spec: ModelSpec
    tokenizer: Tokenizer | DummyTokenizer
    grammars: Grammars
    chat: Chat
    sampling_defaults: dict[str, float]


def describe_model(settings: Settings) -> Model:
    """Downloads no weights, so a model that cannot be served is refused quickly."""
    if is_built_in(settings.model) and settings.load_format != "dummy":
        raise SetupError(f"{settings.model} is a built-in shape with no weights; add --load-format dummy")
    folder = None if is_built_in(settings.model) else fetch_description(settings.model)
    spec = read_spec(folder) if folder else built_in_spec(settings.model.lower())
    for name, room in (("max_model_len", 0), ("max_input_tokens", 1)):
        if (asked := getattr(settings, name)) and asked + room > spec.context_length:
            raise SetupError(
                f"{flag(name)} {asked} is too large for the model's context of {spec.context_length} tokens"
            )
    for role in ("prefill", "decode"):
        settings.part(Wishes).parallel(role).check(spec)
    tokenizer = Tokenizer(folder) if folder else DummyTokenizer()
    grammars = Grammars(folder, spec.vocab_size, tokenizer.eos_token_ids)
    return Model(
        settings.model,
        settings.served_model_name or (settings.model,),
        folder,
        spec,
        tokenizer,
        grammars,
        Chat(tokenizer, grammars, settings.tool_call_parser, settings.reasoning_parser),
        _read_sampling_defaults(folder) if folder and settings.model_sampling_defaults else {},
    )


def _read_sampling_defaults(folder: Path) -> dict[str, float]:
    file = folder / "generation_config.json"
    config = json.loads(file.read_bytes()) if file.exists() else {}
    defaults = {name: config[name] for name in _SAMPLING_DEFAULTS if config.get(name) is not None}
    try:
        Options.parse(defaults)
    except RequestError as error:
        raise SetupError(f"in generation_config.json, {error} Pass --no-model-sampling-defaults") from None
    return defaults
