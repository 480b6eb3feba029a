"""`twinpool check`: whether and how a model would be served, from its config alone."""

import json
import sys
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any

import click

from engine.errors import SetupError
from twinpool.commands.command_line import SettingsCommand, settings_from
from twinpool.settings.declaration import Settings

if TYPE_CHECKING:
    from engine.models.spec import ModelSpec

_FORMAT = 1
_SHOWN = (
    "revision",
    "hf_overrides",
    "model_impl",
    "dtype",
    "quantization",
    "kv_cache_dtype",
    "max_model_len",
)
_PARALLEL = ("tensor_parallel_size", "pipeline_parallel_size")


@dataclass
class Findings:
    """Sizes are for the whole model, and None if the config could not be read."""

    model: str
    served: bool = False
    reason: str | None = None  # Why it is not.
    model_type: str | None = None
    backend: str | None = None
    quantization: str | None = None
    context_length: int | None = None
    kv_bytes_per_token: int | None = None  # While a sequence is shorter than every window.
    state_bytes_per_sequence: int | None = None
    kv_bytes_at_context_length: int | None = None  # Of one sequence, with its state.
    weight_bytes: int | None = None
    unbatched_modules: list[str] = field(default_factory=list)
    image_inputs: bool = False  # Its vision tower would be served, and is not counted in `weight_bytes`.


@click.command(cls=SettingsCommand, shown=_SHOWN + _PARALLEL)
@click.argument("model_argument", metavar="[MODEL]", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def check(model_argument: str | None, as_json: bool, **options: Any) -> None:
    """Say whether and how MODEL would be served, and the memory that it needs. It reads no weights.

    The exit status is 0 if it would be served.
    """
    settings = settings_from(options, model_argument)
    findings = Findings(settings.model)
    try:
        _examine(settings, findings)
        findings.served = True
    except SetupError as error:
        findings.reason = str(error)
    click.echo(json.dumps({"format": _FORMAT} | asdict(findings)) if as_json else _as_text(findings))
    sys.exit(0 if findings.served else 1)


def _examine(settings: Settings, findings: Findings) -> None:
    """Sizes come before refusals, since they also help with a model that is not served."""
    from engine.models import config, dummy, files
    from engine.models.spec import ROUNDED_BITS
    from engine.models.vision.families import FAMILIES as VISION_FAMILIES
    from twinpool.serving.model import fit_to_workers

    described = None
    if dummy.is_built_in(settings.model):
        spec = config.built_in_spec(settings.model.lower(), settings.hf_overrides)
    else:
        folder = files.fetch_description(settings.model, settings.revision, settings.download_dir)
        raw = config.read_config(folder, settings.hf_overrides)
        if described := config.quantization_of(raw, folder):
            findings.quantization = described["quant_method"]
        spec = config.spec_of(raw, settings.model_impl)
        findings.image_inputs = bool(raw.get("vision_config")) and raw["model_type"] in VISION_FAMILIES
    if settings.quantization in ROUNDED_BITS and not described:
        findings.quantization = settings.quantization
    spec = replace(spec, fp8_kv=settings.kv_cache_dtype == "fp8")
    try:
        spec = replace(spec, quantized=config.stored_as(described))
    finally:
        _measure(spec, settings, findings)
    fit_to_workers(spec, settings)


def _measure(spec: "ModelSpec", settings: Settings, findings: Findings) -> None:
    """In 16 bits, as on a GPU, unless the settings ask for float32 or for a CPU."""
    from engine.scheduling.blocks import blocks_for

    is_wide = settings.dtype == "float32" or (settings.dtype == "auto" and settings.device == "cpu")
    value_bytes, layout = 4 if is_wide else 2, spec.kv_layout
    block_bytes = spec.block_values * spec.kv_value_bytes(value_bytes)
    length = min(settings.max_model_len or spec.context_length, spec.context_length)
    blocks = sum(blocks_for(min(length, window or length)) for window in layout.group_windows)
    state_bytes = layout.state_groups * spec.state_blocks(value_bytes) * block_bytes

    findings.model_type = spec.family
    findings.backend = "transformers" if spec.transformers else "native"
    findings.context_length = length
    findings.kv_bytes_per_token = spec.kv_values_per_token * spec.kv_value_bytes(value_bytes)
    findings.state_bytes_per_sequence = state_bytes
    findings.kv_bytes_at_context_length = blocks * block_bytes + state_bytes
    layer_bytes = round(spec.layer_bytes(value_bytes, settings.quantization))
    findings.weight_bytes = layer_bytes + spec.embedding_weights * value_bytes
    findings.unbatched_modules = list(spec.transformers.unbatched) if spec.transformers else []


def _as_text(findings: Findings) -> str:
    verdict = "would be served" if findings.served else f"would not be served: {findings.reason}"
    rows = {
        "model type": findings.model_type,
        "back end": findings.backend,
        "one sequence at a time": ", ".join(findings.unbatched_modules),
        "images": findings.image_inputs and "served, by an encoder whose weights are not counted here",
        "quantization": findings.quantization,
        "weights, at least" if findings.quantization and findings.served else "weights": _size(
            findings.weight_bytes
        ),
        "KV for each token": _size(findings.kv_bytes_per_token),
        "state for each sequence": _size(findings.state_bytes_per_sequence),
        f"a sequence of {findings.context_length or 0:,} tokens": _size(findings.kv_bytes_at_context_length),
    }
    return "\n".join(
        [f"{findings.model} {verdict}", *(f"  {name:<32}{text}" for name, text in rows.items() if text)]
    )


def _size(size_bytes: int | None) -> str | None:
    if not size_bytes:
        return None
    power = min(3, max(1, (size_bytes.bit_length() - 1) // 10))
    return f"{size_bytes / 1024**power:,.1f} {'KMG'[power - 1]}iB"
