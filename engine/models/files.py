"""Finds a model's files, in a folder or on the Hugging Face hub."""

import json
from contextlib import suppress
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from engine.errors import SetupError, first_line

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_DESCRIPTIONS = ["*.json", "*.jinja", "tokenizer.model", "merges.txt"]


def fetch_description(model: str) -> Path:
    """The folder with the config and tokenizer. No weights are downloaded yet."""
    if model.lower().endswith((".gguf", "-gguf")):
        raise SetupError(
            f"{model} is in the GGUF format, which is not supported; use the safetensors original"
        )
    folder = _fetch(model, _DESCRIPTIONS)
    if (folder / "config.json").is_file():
        return folder
    if (folder / "adapter_config.json").exists():
        raise SetupError(f"{model} is a LoRA adapter, which is not supported; merge it into its base model")
    if any(folder.glob("*.gguf")):
        raise SetupError(f"{model} holds GGUF files, which are not supported; use the safetensors original")
    raise SetupError(f"{model} has no config.json, so it is not a Hugging Face model")


def fetch_weights(model: str) -> list[Path]:
    index = _fetch(model, [_INDEX, "config.json"]) / _INDEX  # The hub warns if nothing matches.
    try:
        names = (
            sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            if index.exists()
            else [_SINGLE]
        )
    except (ValueError, KeyError) as error:
        raise SetupError(f"cannot read {_INDEX} of {model}: {first_line(error)}") from error
    folder = _fetch(model, names)
    for name in names:
        if not (folder / name).is_file():
            raise SetupError(f"{model} has no {name}; only weights in the safetensors format are read")
    return [folder / name for name in names]


def _commit(model: str) -> str | None:
    """The one whose files are served. A mirror may describe a later one, which it does not have yet."""
    with suppress(errors.EntryNotFoundError):
        return Path(huggingface_hub.hf_hub_download(model, "config.json")).parent.name
    return None


def _fetch(model: str, patterns: list[str]) -> Path:
    path = Path(model).expanduser()
    if path.is_dir():
        return path.resolve()
    if path.exists():
        raise SetupError(f"{model} is a file; give the model's folder")
    try:
        return Path(
            huggingface_hub.snapshot_download(model, revision=_commit(model), allow_patterns=patterns)
        )
    except errors.GatedRepoError as error:
        raise SetupError(f"{model} is gated: accept its licence on the hub and set HF_TOKEN") from error
    except (errors.HFValidationError, errors.RepositoryNotFoundError) as error:
        raise SetupError(f"{model} is neither a folder nor a model on the hub that you can read") from error
    except Exception as error:  # The hub's client lets its HTTP library's errors through.
        raise SetupError(f"{model} is not a folder, and cannot be downloaded: {first_line(error)}") from error
