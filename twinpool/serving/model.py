"""What the front end knows of the model: its shape, its text and where its files are."""

import json
import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError
from transformers.utils.chat_template_utils import render_jinja_template

from cluster.topology import TopologyConfig
from engine.errors import SetupError, first_line
from engine.models.adapters.files import largest_rank
from engine.models.config import built_in_spec, read_config, read_spec
from engine.models.dummy import is_built_in
from engine.models.files import ADAPTER_CONFIG, fetch_description, fetch_tokenizer, is_folder
from engine.models.spec import LoraLimits, ModelSpec
from engine.sampling.grammars import Grammars
from twinpool.errors import RequestError
from twinpool.images.prompt import ImageSupport
from twinpool.serving.draft_model import Draft, describe_draft
from twinpool.serving.options import Options
from twinpool.settings.declaration import Settings, flag
from twinpool.text.chat import Chat
from twinpool.text.dummy import DummyTokenizer
from twinpool.text.tokenizer import Tokenizer

log = logging.getLogger("twinpool")

_SPARE_ADAPTER_SLOTS, _LEAST_LORA_RANK = 4, 16
_SAMPLING_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# Keys of generation_config.json that change what transformers generates, and that nothing here reads.
_UNREAD_GENERATION_KEYS = (
    "bad_words_ids",
    "begin_suppress_tokens",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "min_new_tokens",
    "no_repeat_ngram_size",
    "sequence_bias",
    "stop_strings",
    "suppress_tokens",
)


@dataclass(frozen=True)
class Model:
    source: str  # As the operator gave it.
    names: tuple[str, ...]  # What requests may call it. Replies use the first.
    folder: Path | None  # None for a built-in shape.
    commit: str | None  # None unless it is from the hub.
    spec: ModelSpec
    tokenizer: Tokenizer | DummyTokenizer
    grammars: Grammars
    chat: Chat
    sampling_defaults: dict[str, float]
    tokenizer_source: str | None = None  # A folder or a hub name, if the tokenizer is not the model's own.
    tokenizer_commit: str | None = None
    download_dir: str | None = None
    images: ImageSupport = field(default_factory=ImageSupport)
    draft: Draft | None = None


def describe_model(settings: Settings) -> Model:
    """Downloads no weights, so a model that cannot be served is refused quickly."""
    if is_built_in(settings.model) and settings.load_format != "dummy":
        raise SetupError(f"{settings.model} is a built-in shape with no weights; add --load-format dummy")
    if is_built_in(settings.model) and settings.revision:
        raise SetupError(f"{settings.model} is a built-in shape, and --revision applies only to the hub")
    folder, spec = fetch_spec(settings)
    for name, room in (("max_model_len", 0), ("max_input_tokens", 1)):
        if (asked := getattr(settings, name)) and asked + room > spec.context_length:
            raise SetupError(
                f"{flag(name)} {asked} is too large for the model's context of {spec.context_length} tokens"
            )
    spec = fit_to_workers(spec, settings)
    if spec.transformers and spec.transformers.unbatched:
        log.warning(
            "%s runs one sequence at a time, so many streams or a long context will be slow",
            " and ".join(spec.transformers.unbatched),
        )
    if spec.quantized and settings.quantization in ("int8", "int4"):
        log.warning("--quantization is not applied, since the checkpoint is already quantised")
    generation_config = _read_generation_config(folder) if folder else {}
    if folder and (folder / ADAPTER_CONFIG).exists():
        log.warning(
            "%s has a LoRA adapter beside its weights, which only --lora-modules applies", settings.model
        )
    tokenizer_folder, tokenizer_source, tokenizer_commit = folder, None, None
    if settings.tokenizer and settings.tokenizer != settings.model:
        tokenizer_folder = fetch_tokenizer(settings.tokenizer, download_dir=settings.download_dir)
        if is_folder(settings.tokenizer):
            tokenizer_source = str(tokenizer_folder)
        else:
            tokenizer_source, tokenizer_commit = settings.tokenizer, tokenizer_folder.name
    template = _read_chat_template(settings.chat_template) if settings.chat_template else None
    if template and not tokenizer_folder:
        raise SetupError(f"{settings.model} is a built-in shape, so --chat-template needs --tokenizer")
    tokenizer = Tokenizer(tokenizer_folder, folder, template) if tokenizer_folder else DummyTokenizer()
    grammars = Grammars(tokenizer_folder, spec.vocab_size, tokenizer.eos_token_ids)
    images = (
        _image_support(settings, folder, tokenizer_folder) if folder and tokenizer_folder else ImageSupport()
    )
    image_token = images.processor.image_token if images.processor else ""
    return Model(
        source=settings.model,
        names=settings.model_names,
        folder=folder,
        commit=folder.name if folder and not is_folder(settings.model) else None,
        spec=replace(spec, vision=images.processor.vision) if images.processor else spec,
        tokenizer=tokenizer,
        grammars=grammars,
        chat=Chat(tokenizer, grammars, settings.tool_call_parser, settings.reasoning_parser, image_token),
        sampling_defaults=_sampling_defaults(generation_config) if settings.model_sampling_defaults else {},
        tokenizer_source=tokenizer_source,
        tokenizer_commit=tokenizer_commit,
        download_dir=settings.download_dir,
        images=images,
        draft=describe_draft(settings, tokenizer),
    )


def _image_support(settings: Settings, folder: Path, tokenizer_folder: Path) -> ImageSupport:
    raw = read_config(folder, settings.hf_overrides)
    if not raw.get("vision_config"):
        return ImageSupport()
    if not settings.max_images:
        return ImageSupport(why_not="the server was started with images turned off")
    if any(settings.part(TopologyConfig).parallel(role).data for role in ("prefill", "decode")):
        log.warning("images will be refused: data-parallel attention does not serve them")
        return ImageSupport(why_not="the server was started with --enable-dp-attention")
    from engine.models.transformers_backend.skeleton import portable_config  # These take seconds to import.
    from twinpool.images.processor import ImageProcessor, why_no_images

    if why_not := why_no_images(raw["model_type"], folder):
        log.warning("images will be refused: %s", why_not)
        return ImageSupport(why_not=why_not)
    options = settings.mm_processor_kwargs or {}
    processor = ImageProcessor(folder, tokenizer_folder, portable_config(raw), options)
    return ImageSupport(processor, max_images=settings.max_images)


def fetch_spec(settings: Settings) -> tuple[Path | None, ModelSpec]:
    """The folder with the model's description, which a built-in shape lacks, and the model's shape."""
    if not is_built_in(settings.model):
        folder = fetch_description(settings.model, settings.revision, settings.download_dir)
        return folder, read_spec(folder, settings.hf_overrides, settings.model_impl)
    return None, built_in_spec(settings.model.lower(), settings.hf_overrides)


def fit_to_workers(spec: ModelSpec, settings: Settings) -> ModelSpec:
    """The spec for workers of the settings' shapes. Raises if they could not serve it, or not rightly."""
    parallels = [settings.part(TopologyConfig).parallel(role) for role in ("prefill", "decode")]
    if settings.quantization == "checkpoint" and not spec.quantized:
        raise SetupError("--quantization names a checkpoint's format, but the checkpoint is not quantised")
    spec = replace(spec, fp8_kv=settings.kv_cache_dtype == "fp8", lora=_lora_limits(settings))
    if spec.fp8_kv and spec.transformers and spec.transformers.unbatched:
        raise SetupError(
            f"{spec.transformers.unbatched[0]} cannot keep its KV in FP8; leave out --kv-cache-dtype"
        )
    for parallel in parallels:
        parallel.check(spec)
    if spec.transformers:
        from engine.models.transformers_backend.verification import verify  # It takes seconds to import.

        verify(spec, parallels)
    return spec.for_tensor_sizes(*(parallel.dense_ranks for parallel in parallels))


def _lora_limits(settings: Settings) -> LoraLimits | None:
    if not settings.serves_adapters:
        return None
    ranks = [largest_rank(source, settings.download_dir) for source in settings.adapters.values()]
    slots = max(len(ranks), settings.max_loras or len(ranks) + _SPARE_ADAPTER_SLOTS)
    return LoraLimits(slots, settings.max_lora_rank or max([_LEAST_LORA_RANK, *ranks]))


def _read_chat_template(given: str) -> str:
    """As in vLLM, a value with Jinja's markup in it is the template itself."""
    try:
        is_inline = "{{" in given or "{%" in given
        template = given if is_inline else Path(given).expanduser().read_text("utf-8-sig")
        render_jinja_template([], chat_template=template)  # It compiles, and renders nothing.
    except OSError as error:
        raise SetupError(f"cannot read --chat-template {given}: {error.strerror}") from None
    except UnicodeError:
        raise SetupError(f"--chat-template {given} is not text in UTF-8") from None
    except TemplateSyntaxError as error:
        raise SetupError(
            f"--chat-template is not valid Jinja at line {error.lineno}: {error.message}"
        ) from None
    if "messages" not in template:
        raise SetupError("--chat-template is no chat template: it never reads `messages`")
    return template


def _read_generation_config(folder: Path) -> dict[str, Any]:
    file = folder / "generation_config.json"
    try:
        return dict(json.loads(file.read_bytes())) if file.exists() else {}
    except (OSError, ValueError, TypeError) as error:
        raise SetupError(f"cannot read the model's {file.name}: {first_line(error)}") from None


def _sampling_defaults(config: dict[str, Any]) -> dict[str, float]:
    if unread := [key for key in _UNREAD_GENERATION_KEYS if config.get(key)]:
        log.warning("generation_config.json sets %s, which Twinpool does not apply", ", ".join(unread))
    defaults = {name: config[name] for name in _SAMPLING_DEFAULTS if config.get(name) is not None}
    try:
        Options.parse(defaults)
    except RequestError as error:
        raise SetupError(f"in generation_config.json, {error} Pass --no-model-sampling-defaults") from None
    return defaults
