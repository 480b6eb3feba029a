"""What the front end knows of the model: its shape, its tokenizer and where its files are."""

from dataclasses import dataclass
from pathlib import Path

from engine.errors import SetupError
from engine.models.config import built_in_spec, read_spec
from engine.models.dummy import SHAPES
from engine.models.files import fetch_description
from engine.models.spec import ModelSpec
from twinpool.settings import Settings, flag
from twinpool.text.dummy import DummyTokenizer
from twinpool.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Model:
    spec: ModelSpec
    tokenizer: Tokenizer | DummyTokenizer
    folder: Path | None  # None for a built-in shape.


def describe_model(settings: Settings) -> Model:
    """Downloads no weights, so a model that cannot be served is refused quickly."""
    if settings.model.lower() in SHAPES and not Path(settings.model).exists():
        if settings.load_format != "dummy":
            raise SetupError(f"{settings.model} is a built-in shape with no weights; add --load-format dummy")
        model = Model(built_in_spec(settings.model.lower()), DummyTokenizer(), None)
    else:
        folder = fetch_description(settings.model)
        model = Model(read_spec(folder), Tokenizer(folder), folder)
    context = model.spec.context_length
    for name, room in (("max_model_len", 0), ("max_input_tokens", 1)):
        if (asked := getattr(settings, name)) and asked + room > context:
            raise SetupError(f"{flag(name)} {asked} is too large for the model's context of {context} tokens")
    return model
