"""A profile for a GPU that is not at hand, from its fitted operator times."""

from dataclasses import replace

from cluster.protocol.messages import StepTimed
from engine.distributed.parallel import WHOLE, Parallel
from engine.errors import ShortOfMemoryError
from engine.models.spec import ModelSpec
from engine.scheduling.blocks import BLOCK_SIZE
from engine.scheduling.cost import CostModel
from twinpool.planning.prices.calls import StepCalls
from twinpool.planning.prices.gpus import GPUS, LINK_EFFICIENCY, Gpu, link_bytes_per_s
from twinpool.planning.prices.steps import SHAPES, evenly_loaded, rank_prices
from twinpool.planning.profiles.profile import Profile, StepPrices

_GIB = 1 << 30
_VALUE_BYTES = 2
_USABLE_MEMORY, _WORKING_BYTES = 0.9, 4 * _GIB  # The latter for activations, graphs, links and CUDA.
_HOST_S, _HOST_SEQUENCE_S = 0.0024, 9e-6  # What docs/gpu.md gives as the host's share of a step.
_REQUEST_S = 0.003
# The tables leave out norms, RoPE and sampling. These figures for them are assumed.
_SMALL_KERNELS_S, _PASSES, _BANDWIDTH_REACHED = 1e-5, 16, 0.8  # In a layer, and over a token's hidden state.
_HOP_S = 1e-5  # Between pipeline stages, besides its bytes.


def estimate_profile(
    spec: ModelSpec,
    gpu: Gpu,
    link: str | None = None,
    parallel: Parallel = WHOLE,
    quantization: str = "none",
) -> Profile:
    """A step's price is its time through all pipeline stages. With no `link`, workers share the GPU's own."""
    calls = StepCalls(spec, parallel, quantization)
    kv_tokens = _kv_tokens(calls, gpu)
    link_speed = link_bytes_per_s(link, gpu) if link else LINK_EFFICIENCY * gpu.link_bytes_per_s
    own, shared = rank_prices(calls, gpu, link_speed)
    own = _with_what_tables_lack(own, calls, gpu, link_speed)
    sampling_s = 2 * _VALUE_BYTES * spec.vocab_size / (_BANDWIDTH_REACHED * gpu.bytes_per_s)
    shared = replace(
        shared, sequence_s=shared.sequence_s + sampling_s, host_s=_HOST_S, host_sequence_s=_HOST_SEQUENCE_S
    )
    prices = evenly_loaded(own, shared, parallel.data_ranks)
    measured_on = GPUS[gpu.like].name
    scaled = "" if gpu in GPUS.values() else f", scaled by the data sheet of {gpu.name}"
    return Profile(
        basis=f"a fit to NVIDIA's times of other engines' kernels on the {measured_on}{scaled}, and "
        f"{LINK_EFFICIENCY:.0%} of the data sheet of {link or 'its own link'}",
        measured=False,
        spec=spec,
        gpu_bytes=int(gpu.memory_gib * _GIB),
        kv_tokens=kv_tokens,
        kv_bytes_per_token=_kv_bytes_per_token(spec),
        prices=prices,
        noise=(1.0,),
        cost_model=CostModel.fit((shape, prices.of(StepTimed.of(shape, 0.0))) for shape in SHAPES),
        request_s=_REQUEST_S,
        link_bytes_per_s=link_speed,
        parallel=parallel,
        rank_prices=(own, shared) if parallel.data else None,
    )


def _with_what_tables_lack(prices: StepPrices, calls: StepCalls, gpu: Gpu, link_speed: float) -> StepPrices:
    spec, hops = calls.spec, calls.parallel.pipeline - 1
    row_bytes = _VALUE_BYTES * spec.hidden_size
    token_s = row_bytes * (spec.layers * _PASSES / (_BANDWIDTH_REACHED * gpu.bytes_per_s) + hops / link_speed)
    fixed_s = spec.layers * _SMALL_KERNELS_S + hops * _HOP_S
    curve = zip(prices.tokens, prices.seconds, strict=True)
    return replace(prices, seconds=tuple(seconds + fixed_s + token_s * tokens for tokens, seconds in curve))


def _kv_tokens(calls: StepCalls, gpu: Gpu) -> int:
    """That the pool of a worker holds, or of each of its data-parallel ranks."""
    spec, parallel = calls.spec, calls.parallel
    layer_bytes, dense_bytes = (spec.layer_bytes(_VALUE_BYTES, calls.quantization, each) for each in (1e9, 0))
    own_weights = sum(outputs * inputs * count for (outputs, inputs), count in calls.matrices.items())
    embedding_bytes = _VALUE_BYTES * spec.embedding_weights
    stage_bytes = (
        dense_bytes * own_weights / spec.layer_weights(tokens=0)
        + (layer_bytes - dense_bytes) / parallel.tensor
        + embedding_bytes / parallel.dense_ranks
    )
    room = _USABLE_MEMORY * gpu.memory_gib * _GIB - stage_bytes / parallel.pipeline - _WORKING_BYTES
    if (kv_tokens := int(room) // max(1, _kv_bytes_per_token(calls.rank_spec))) < 1024:
        raise ShortOfMemoryError(
            f"the model's {(layer_bytes + embedding_bytes) / _GIB:.0f} GiB of weights leave no room on "
            f"{parallel.ranks} {gpu.name}; a worker needs more GPUs"
        )
    return kv_tokens


def _kv_bytes_per_token(spec: ModelSpec) -> int:
    """With a block in every KV group that keeps tokens, as `--max-batch-total-tokens` counts."""
    return spec.kv_value_bytes(_VALUE_BYTES) * spec.kv_layout.token_groups * spec.block_values // BLOCK_SIZE
