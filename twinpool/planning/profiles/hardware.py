"""A profile from a GPU's data sheet, for planning with no GPU. Nothing here has been measured."""

import math
from dataclasses import dataclass

from cluster.protocol.messages import StepTimed
from engine.distributed.parallel import WHOLE, Parallel, Shard
from engine.errors import SetupError, ShortOfMemoryError
from engine.models.spec import ModelSpec
from engine.scheduling.blocks import BLOCK_SIZE
from engine.scheduling.cost import CostModel, Shape
from twinpool.planning.profiles.profile import Profile, StepPrices

_GIB = 1 << 30
_VALUE_BYTES = 2

# The fractions of each peak figure that are assumed to be reached.
MEMORY_EFFICIENCY, MATRIX_EFFICIENCY, ATTENTION_EFFICIENCY, LINK_EFFICIENCY = 0.75, 0.6, 0.4, 0.7
_STEP_OVERHEAD_S, _SEQUENCE_OVERHEAD_S, _REQUEST_S = 0.0005, 5e-6, 0.003
_COLLECTIVE_LATENCY_S = 1e-5  # Of an all-reduce or a hop between pipeline stages, besides its bytes.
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
    *([(context, 1)] * decodes for context in (32, 1024) for decodes in (1, 8, 32, 64, 128)),
    *([(position, tokens)] for position in (0, 2048, 16384) for tokens in (64, 256, 512, 1024, 2048, 8192)),
]


def link_bytes_per_s(link: str, gpu: str | None) -> float:
    """The speed that a link is assumed to reach. `nvlink` is the GPU's own generation."""
    name = GPUS[gpu or "h100"].link if link == "nvlink" else link
    if link == "nvlink" and name == "pcie":
        raise SetupError(f"the {GPUS[gpu or ''].name} has no NVLink; use --link pcie")
    return LINK_EFFICIENCY * LINKS[name]


def from_data_sheet(
    spec: ModelSpec,
    hardware: str,
    link: str | None,
    gpus: int,
    parallel: Parallel = WHOLE,
    quantization: str = "none",
) -> Profile:
    """Estimates a profile. A step's price is its time through all pipeline stages."""
    gpu, tp_size = GPUS[hardware], parallel.tensor
    link = link or ("infiniband" if gpus > GPUS_PER_NODE else gpu.link)
    embedding = spec.vocab_size * spec.hidden_size
    link_speed = link_bytes_per_s(link, hardware)
    weight_bytes = spec.layer_bytes(_VALUE_BYTES, quantization) + _VALUE_BYTES * spec.embedding_weights
    rank_kv_bytes = _kv_bytes_per_token(Shard(spec, parallel).spec)
    room = _USABLE_MEMORY * gpu.memory_gib * _GIB - weight_bytes / parallel.ranks - _WORKING_BYTES
    if (kv_tokens := int(room) // rank_kv_bytes) < 1024:
        raise ShortOfMemoryError(
            f"the model's {weight_bytes / _GIB:.0f} GiB of weights leave no room on {parallel.ranks} "
            f"{gpu.name}; a worker needs more GPUs"
        )
    bandwidth, rate = MEMORY_EFFICIENCY * gpu.bytes_per_s, MATRIX_EFFICIENCY * gpu.flops
    # A layer has two ring all-reduces, and each pipeline stage but the last sends its output on.
    row_bytes = _VALUE_BYTES * spec.hidden_size
    all_reduces = 2 * spec.layers if tp_size > 1 else 0
    hops = parallel.pipeline - 1
    communication_s = row_bytes * (
        all_reduces * 2 * (1 - 1 / tp_size) / link_bytes_per_s(gpu.link, hardware) + hops / link_speed
    )
    token_s = 2 * spec.layer_weights(1) / rate / tp_size

    def weight_read_s(tokens: float) -> float:
        read = spec.layer_bytes(_VALUE_BYTES, quantization, tokens) + _VALUE_BYTES * embedding
        return read / bandwidth / tp_size

    # The roofline: up to `ridge` tokens, a step waits for the weights and not for arithmetic.
    ridge = max(2, round(weight_read_s(math.inf) / token_s))
    knots = (
        *(each for each in (1, 4, 16, 64) if each == 1 or (spec.has_experts and each < ridge)),
        ridge,
        2 * ridge,
    )
    fixed_s = _STEP_OVERHEAD_S * parallel.pipeline + _COLLECTIVE_LATENCY_S * (all_reduces + hops)
    prices = StepPrices(
        knots,
        tuple(
            fixed_s + weight_read_s(each) * max(1, each / ridge) + communication_s * each for each in knots
        ),
        sequence_s=_SEQUENCE_OVERHEAD_S + 2 * embedding / rate / tp_size,
        context_s=rank_kv_bytes * parallel.pipeline / bandwidth,
        pair_s=4 * spec.layers * spec.heads * spec.head_dim / (ATTENTION_EFFICIENCY * gpu.flops) / tp_size,
    )
    basis = (
        f"the {gpu.name}'s data sheet, not measured: {MEMORY_EFFICIENCY:.0%} of its memory bandwidth, "
        f"{MATRIX_EFFICIENCY:.0%} of its matrix rate ({ATTENTION_EFFICIENCY:.0%} in attention), and "
        f"{LINK_EFFICIENCY:.0%} of {link}"
    )
    cost_model = CostModel.fit((shape, prices.of(StepTimed.of(shape, 0.0))) for shape in _SHAPES)
    return Profile(
        basis=basis,
        measured=False,
        spec=spec,
        gpu_bytes=int(gpu.memory_gib * _GIB),
        kv_tokens=kv_tokens,
        kv_bytes_per_token=_kv_bytes_per_token(spec),
        prices=prices,
        noise=(1.0,),
        cost_model=cost_model,
        request_s=_REQUEST_S,
        link_bytes_per_s=link_speed,
        parallel=parallel,
    )


def _kv_bytes_per_token(spec: ModelSpec) -> int:
    """With a block in every KV group that keeps tokens, as `--max-batch-total-tokens` counts."""
    return spec.kv_value_bytes(_VALUE_BYTES) * spec.kv_layout.token_groups * spec.block_values // BLOCK_SIZE
