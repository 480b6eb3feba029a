"""A profile from a GPU's data sheet, for planning with no GPU. Nothing here has been measured."""

from dataclasses import dataclass

from cluster.messages import StepTimed
from engine.errors import SetupError
from engine.models.spec import ModelSpec
from engine.scheduling.cost import CostModel, Shape
from twinpool.planning.profile import Profile, StepPrices

_GIB = 1 << 30
_VALUE_BYTES = 2

# The shares of each ceiling that are assumed to be reached.
MEMORY_EFFICIENCY, MATRIX_EFFICIENCY, ATTENTION_EFFICIENCY, LINK_EFFICIENCY = 0.75, 0.6, 0.4, 0.7
_STEP_OVERHEAD_S, _SEQUENCE_OVERHEAD_S, _REQUEST_S = 0.0005, 5e-6, 0.003
_USABLE_MEMORY, _WORKING_BYTES = 0.9, 4 * _GIB  # The latter for activations, graphs, links and CUDA.


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_gib: float
    bytes_per_s: float
    flops: float  # Dense, in 16 bits.
    link: str  # Within a node.


GPUS = {
    "a100": Gpu("A100 80GB SXM", 80, 2039e9, 312e12, "nvlink3"),
    "h100": Gpu("H100 SXM", 79.6, 3350e9, 989e12, "nvlink4"),
    "h200": Gpu("H200 SXM", 140.4, 4800e9, 989e12, "nvlink4"),
    "l40s": Gpu("L40S", 45, 864e9, 362e12, "pcie"),
}
# Bytes a second, each way, for one GPU: InfiniBand at 400 Gb/s, Ethernet at 100, PCIe 4.0 x16.
LINKS = {"nvlink3": 300e9, "nvlink4": 450e9, "pcie": 32e9, "infiniband": 50e9, "ethernet": 12.5e9}
GPUS_PER_NODE = 8

_SHAPES: list[Shape] = [
    *([(context, 1)] * streams for context in (32, 1024) for streams in (1, 8, 32, 64, 128)),
    *([(position, tokens)] for position in (0, 2048, 16384) for tokens in (64, 256, 512, 1024, 2048, 8192)),
]


def link_bytes_per_s(link: str, gpu: str | None) -> float:
    """`nvlink` is the GPU's own generation."""
    name = GPUS[gpu or "h100"].link if link == "nvlink" else link
    if link == "nvlink" and name == "pcie":
        raise SetupError(f"the {GPUS[gpu or ''].name} has no NVLink; use --link pcie")
    return LINK_EFFICIENCY * LINKS[name]


def from_data_sheet(spec: ModelSpec, hardware: str, link: str | None, gpus: int) -> Profile:
    gpu = GPUS[hardware]
    link = link or ("infiniband" if gpus > GPUS_PER_NODE else gpu.link)
    width, table = spec.heads * spec.head_dim, spec.vocab_size * spec.hidden_size
    per_layer = spec.hidden_size * (
        2 * width + 2 * spec.kv_heads * spec.head_dim + 3 * spec.intermediate_size
    )
    body, kv_bytes = spec.layers * per_layer, _VALUE_BYTES * spec.kv_values_per_token
    weight_bytes = _VALUE_BYTES * (body + table * (1 if spec.tied_embeddings else 2))
    kv_tokens = int(_USABLE_MEMORY * gpu.memory_gib * _GIB - weight_bytes - _WORKING_BYTES) // kv_bytes
    if kv_tokens < 1024:
        raise SetupError(
            f"the model's {weight_bytes / _GIB:.0f} GiB of weights leave no room on one {gpu.name}, and a "
            "worker cannot span several GPUs"
        )
    bandwidth, rate = MEMORY_EFFICIENCY * gpu.bytes_per_s, MATRIX_EFFICIENCY * gpu.flops
    reading_s, token_s = _VALUE_BYTES * (body + table) / bandwidth, 2 * body / rate
    ridge = max(2, round(reading_s / token_s))
    prices = StepPrices(
        (1, ridge, 2 * ridge),
        tuple(_STEP_OVERHEAD_S + each * reading_s for each in (1, 1, 2)),
        sequence_s=_SEQUENCE_OVERHEAD_S + 2 * table / rate,
        context_s=kv_bytes / bandwidth,
        pair_s=4 * spec.layers * width / (ATTENTION_EFFICIENCY * gpu.flops),
    )
    basis = (
        f"the {gpu.name}'s data sheet, not measured: {MEMORY_EFFICIENCY:.0%} of its memory bandwidth, "
        f"{MATRIX_EFFICIENCY:.0%} of its matrix rate ({ATTENTION_EFFICIENCY:.0%} in attention), and "
        f"{LINK_EFFICIENCY:.0%} of {link}"
    )
    belief = CostModel.fit((shape, prices.of(StepTimed.of(shape, 0.0))) for shape in _SHAPES)
    speed = link_bytes_per_s(link, hardware)
    return Profile(
        basis,
        False,
        spec,
        int(gpu.memory_gib * _GIB),
        kv_tokens,
        kv_bytes,
        prices,
        (1.0,),
        belief,
        _REQUEST_S,
        speed,
    )
