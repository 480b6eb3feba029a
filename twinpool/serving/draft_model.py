"""Finds the model of `--speculative-model`, and checks that it can draft for the main one."""

from dataclasses import dataclass, replace
from pathlib import Path

from engine.errors import SetupError
from engine.models.config import built_in_spec, read_spec
from engine.models.dummy import is_built_in
from engine.models.files import fetch_description, is_folder
from engine.models.spec import ModelSpec
from twinpool.settings.declaration import Settings
from twinpool.text.dummy import DummyTokenizer
from twinpool.text.tokenizer import Tokenizer

_MOST_OTHER_TOKENS = 0.01  # The models of a family often differ in a few special tokens.


@dataclass(frozen=True)
class Draft:
    source: str  # As the operator gave it.
    folder: Path | None  # None for a built-in shape.
    commit: str | None  # None unless it is from the hub.
    spec: ModelSpec


def describe_draft(settings: Settings, tokenizer: Tokenizer | DummyTokenizer) -> Draft | None:
    """Downloads no weights. `tokenizer` is the main model's."""
    if not (source := settings.speculative_model):
        return None
    try:
        folder, spec = _fetch_spec(source, settings)
        if folder and isinstance(tokenizer, Tokenizer):
            _require_same_tokens(Tokenizer(folder), tokenizer, spec.vocab_size)
    except SetupError as error:
        raise SetupError(f"--speculative-model {source}: {error}") from error
    commit = folder.name if folder and not is_folder(source) else None
    return Draft(source, folder, commit, replace(spec, fp8_kv=settings.kv_cache_dtype == "fp8"))


def _fetch_spec(source: str, settings: Settings) -> tuple[Path | None, ModelSpec]:
    if is_built_in(source):
        if settings.load_format != "dummy":
            raise SetupError("it is a built-in shape with no weights")
        return None, built_in_spec(source.lower())
    folder = fetch_description(source, download_dir=settings.download_dir)
    spec = read_spec(folder)
    if spec.states:
        raise SetupError(
            "some of its layers keep a state, which cannot go back when a draft token is rejected"
        )
    if spec.transformers:
        from engine.models.transformers_backend.verification import verify  # It takes seconds to import.

        if spec.transformers.unbatched:
            raise SetupError(
                f"{spec.transformers.unbatched[0]} runs one sequence at a time, which is too slow"
            )
        verify(spec)
    return folder, spec


def _require_same_tokens(own: Tokenizer, main: Tokenizer, vocab_size: int) -> None:
    others = sum(own.token_bytes(each) != main.token_bytes(each) for each in range(vocab_size))
    if others > _MOST_OTHER_TOKENS * vocab_size:
        raise SetupError(
            f"{others:,} of its {vocab_size:,} tokens are not the main model's; both need one tokenizer"
        )
