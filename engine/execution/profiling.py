"""Measures a model on its device: how long steps take, and how much memory the largest needs."""

import dataclasses
import hashlib
import json
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

from engine.cache_home import cache_home
from engine.execution.data_parallel import on_every_rank
from engine.execution.kv_cache import KVCache, block_bytes
from engine.execution.runner import Runner
from engine.models.interface import Model
from engine.platforms.registry import platform_of
from engine.scheduling.blocks import blocks_for
from engine.scheduling.cost import CostModel, Shape
from engine.scheduling.plan import Chunk, Plan
from engine.scheduling.request import SamplingParams

PROFILE_FORMAT = 1
# Timings of another release's kernels would be wrong for these.
_KERNELS_DIGEST = hashlib.sha256(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].glob("kernels/*/*.py")))
).hexdigest()
_LONG_STEP_S = 0.7  # A series of growing steps ends at the first that takes this long.
_GREEDY = SamplingParams()
_COSTLIEST_SAMPLING = SamplingParams(temperature=1.0, top_p=0.9, logprobs=20)


def warm_up(model: Model, dtype: torch.dtype) -> None:
    """Compiles the kernels, or loads them from the cache."""
    runner = _short_runner(model, dtype)
    runner.run(synthetic_plan([(0, 1)], runner.cache, _COSTLIEST_SAMPLING))


def step_costs(runner: Runner, largest_chunk: int, machine: str) -> tuple[CostModel, bool]:
    """The cost model, and whether an earlier start with the same model and machine measured it."""
    implementation = (
        runner.cache.dtype,
        runner.model.quantization,
        _KERNELS_DIGEST,
        runner.model.kernels.name,
        runner.model.kernels.attention.name,
        runner.graphs.limits if runner.graphs else None,
        torch.__version__,
    )
    identity = (runner.model.spec, runner.model.shard.parallel, implementation, largest_chunk, machine)
    name = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    path = cache_home() / "profiles" / f"{name}.json"
    is_leader = runner.model.shard.is_leader
    cached = _read_profile(path) if is_leader else None
    # The other ranks give zeros, so this broadcasts the leader's profile, or that it has none.
    own_costs = dataclasses.astuple(cached or CostModel(0, 0, 0, 0, 0))
    *costs, free_tokens = runner.model.groups.all_reduce_max(*own_costs)
    if any(costs):
        return CostModel.of(costs, int(free_tokens)), True
    cost = CostModel.fit(_time_steps(runner, largest_chunk))
    if not is_leader:
        return cost, False
    with suppress(OSError):  # A read-only home costs a profile at each start.
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"format": PROFILE_FORMAT, "cost": dataclasses.asdict(cost)}))
    return cost, False


def _read_profile(path: Path) -> CostModel | None:
    """The cached cost model, or None if the file is missing, damaged or of another format."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        saved = json.loads(path.read_bytes())
        if saved["format"] == PROFILE_FORMAT:
            cost = CostModel(**saved["cost"])
            return cost if cost.is_plausible() else None
    return None


def _time_steps(runner: Runner, largest_chunk: int) -> list[tuple[Shape, float]]:
    """Each shape with its best time of up to three runs, as the slowest rank saw it."""
    longest = largest_chunk * 5 // 4
    series: list[list[Shape]] = [
        [[(32, 1)] * streams for streams in (1, 8, 32)],
        [[(1024, 1)] * streams for streams in (2, 8)],
        [[(0, tokens)] for tokens in sorted({max(16, longest >> shift) for shift in range(7)})],
        [
            [(2048, tokens)]
            for tokens in sorted({16, max(16, largest_chunk // 32), max(16, largest_chunk // 8)})
        ],
    ]
    if platform_of(runner.model.kernels.device).is_accelerator:
        series.append([[(32, 1)] * 128, [(1024, 1)] * 64, [(16384, 512)]])
    timings = []
    for shapes in series:
        for shape in shapes:
            plan = on_every_rank(synthetic_plan(shape, runner.cache), runner.model.shard)
            times: list[float] = []
            while len(times) < 3 and sum(times) < _LONG_STEP_S / 2:
                start = time.perf_counter()
                runner.run(plan)
                times += runner.model.groups.all_reduce_max(time.perf_counter() - start)
            timings.append((shape, min(times)))
            if min(times) > _LONG_STEP_S:
                break
    return timings


def activation_peak_bytes(
    model: Model, dtype: torch.dtype, prefill_tokens: int, sequences: int, context_length: int
) -> int:
    """The memory that the largest step needs beside weights and KV. Every layer reuses the same."""
    tail_tokens = min(256, prefill_tokens, context_length)  # A chunk that ends the longest context.
    shape = [(0, prefill_tokens - tail_tokens), (context_length - tail_tokens, tail_tokens)]
    shape += [(0, 1)] * (sequences - 1)
    runner = _short_runner(model, dtype)
    plan = synthetic_plan([chunk for chunk in shape if chunk[1]], runner.cache, _COSTLIEST_SAMPLING)
    plan, all_sequences = on_every_rank(plan, model.shard), sequences * model.shard.parallel.data_ranks
    return peak_bytes(lambda: runner.run(plan), model.kernels.device) + runner.sampler.state_bytes(
        all_sequences
    )


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    return platform_of(device).peak_bytes(work)


def _short_runner(model: Model, dtype: torch.dtype) -> Runner:
    short = model.shortened()
    return Runner(short, scratch_cache(short, dtype))


def scratch_cache(model: Model, dtype: torch.dtype) -> KVCache:
    """A KV cache for profiling, large enough to outgrow the processor's caches as the real pool does."""
    device, blocks = model.kernels.device, 160
    platform = platform_of(device)
    if platform.is_accelerator:
        blocks = max(2, min(1024, platform.free_bytes() // 4 // block_bytes(model.spec, dtype)))
    cache = KVCache(model.spec, blocks, dtype, device)
    cache.storage.zero_()
    return cache


def synthetic_plan(shape: Shape, cache: KVCache, sampling: SamplingParams = _GREEDY) -> Plan:
    """A plan of the given shape. Its tables wrap around the cache, so it runs before the pool is sized."""
    layout = cache.spec.kv_layout
    # A state's bytes may read as NaN in a key's type, so the two keep to their own halves of the cache.
    token_blocks = cache.spare_block // 2 if layout.state_groups else cache.spare_block
    plan: Plan = []
    used = 0
    for position, tokens in shape:
        tables = []
        for group in range(layout.groups):
            keeps_tokens = group < len(layout.group_windows)
            length = blocks_for(position + tokens) if keeps_tokens else cache.state_blocks
            first = 0 if keeps_tokens else token_blocks
            tables.append([first + (used + index) % token_blocks for index in range(length)])
            used += length
        token_ids = [(used + index) % cache.spec.vocab_size for index in range(tokens)]
        plan.append(Chunk(len(plan), token_ids, position, tables, sampling))
    return plan
