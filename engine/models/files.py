"""Finds a model's files, in a folder or on the Hugging Face hub."""

import json
from contextlib import suppress
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from engine.errors import SetupError, first_line

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_DESCRIPTIONS = ["*.json", "*.jinja", "tokenizer.model", "merges.txt"]
ADAPTER_CONFIG = "adapter_config.json"


def is_folder(model: str) -> bool:
    return Path(model).expanduser().is_dir()


def fetch_description(model: str, revision: str | None = None, download_dir: str | None = None) -> Path:
    """The folder with the config and tokenizer. No weights are downloaded yet.

    The folder of a model from the hub is named after its commit.
    """
    if model.lower().endswith((".gguf", "-gguf")):
        raise SetupError(
            f"{model} is in the GGUF format, which is not supported; use the safetensors original"
        )
    folder = _fetch(model, revision, _DESCRIPTIONS, download_dir)
    if (folder / "config.json").is_file():
        return folder
    _refuse_other_formats(model, folder)
    raise SetupError(f"{model} has no config.json, so it is not a Hugging Face model")


def fetch_tokenizer(name: str, revision: str | None = None, download_dir: str | None = None) -> Path:
    """The folder with a tokenizer's files, which need have no model beside them."""
    return _fetch(name, revision, _DESCRIPTIONS, download_dir)


def fetch_adapter(name: str, files: list[str], download_dir: str | None = None) -> Path:
    """The folder with an adapter's config, and with `files`."""
    return _fetch(name, None, [ADAPTER_CONFIG, *files], download_dir)


def fetch_weights(model: str, revision: str | None = None, download_dir: str | None = None) -> list[Path]:
    """The files that transformers reads: what config.json names, else the single file, else the index's."""
    folder = _fetch(model, revision, ["config.json"], download_dir)
    commit = None if is_folder(model) else folder.name
    try:
        named = json.loads((folder / "config.json").read_bytes()).get("transformers_weights")
        candidates = [named] if named else [_SINGLE, _INDEX]
        _fetch(model, commit, candidates, download_dir)
        first = next((name for name in candidates if (folder / name).is_file()), candidates[0])
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise SetupError(f"cannot read config.json of {model}: {first_line(error)}") from error
    if not (folder / first).is_file():
        _refuse_other_formats(model, folder)
        raise SetupError(f"{model} has no {first}; only weights in the safetensors format are read")
    if not first.endswith(".index.json"):
        return [folder / first]
    try:
        shards = sorted(set(map(str, json.loads((folder / first).read_bytes())["weight_map"].values())))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise SetupError(f"cannot read {first} of {model}: {first_line(error)}") from error
    _fetch(model, commit, shards, download_dir)
    for name in shards:
        if not (folder / name).is_file():
            raise SetupError(f"{model} has no {name}, which {first} lists")
    return [folder / name for name in shards]


def _refuse_other_formats(model: str, folder: Path) -> None:
    if (folder / ADAPTER_CONFIG).exists():
        raise SetupError(f"{model} is a LoRA adapter; serve its base model, with --lora-modules NAME={model}")
    if any(folder.glob("*.gguf")):
        raise SetupError(f"{model} holds GGUF files, which are not supported; use the safetensors original")


def _commit(model: str, revision: str | None, cache_dir: Path | None) -> str | None:
    """The one whose files are served. A mirror may describe a later one, which it does not have yet."""
    with suppress(errors.EntryNotFoundError):
        config = huggingface_hub.hf_hub_download(model, "config.json", revision=revision, cache_dir=cache_dir)
        return Path(config).parent.name
    return revision


def _fetch(model: str, revision: str | None, patterns: list[str], download_dir: str | None) -> Path:
    path = Path(model).expanduser()
    if path.is_dir():
        if revision:
            raise SetupError(f"{model} is a folder, and --revision applies only to a model on the hub")
        return path.resolve()
    if path.exists():
        raise SetupError(f"{model} is a file; give the model's folder")
    patterns = [*patterns, "config.json"]  # The hub's client warns if nothing matches.
    cache_dir = Path(download_dir).expanduser() if download_dir else None
    try:
        commit = _commit(model, revision, cache_dir)
        return Path(
            huggingface_hub.snapshot_download(
                model, revision=commit, allow_patterns=patterns, cache_dir=cache_dir
            )
        )
    except errors.GatedRepoError as error:
        raise SetupError(f"{model} is gated: accept its licence on the hub and set HF_TOKEN") from error
    except errors.RevisionNotFoundError as error:
        raise SetupError(f"{model} has no branch, tag or commit {revision!r} on the hub") from error
    except (errors.HFValidationError, errors.RepositoryNotFoundError) as error:
        raise SetupError(f"{model} is neither a folder nor a model on the hub that you can read") from error
    except Exception as error:  # The hub's client lets its HTTP library's errors through.
        raise SetupError(f"{model} is not a folder, and cannot be downloaded: {first_line(error)}") from error
