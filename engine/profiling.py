"""Measures a model on its device: how long steps take, and how much memory the largest needs."""

import copy
import dataclasses
import hashlib
import json
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from engine.cache_home import cache_home
from engine.kv_cache import KVCache
from engine.models.llama import Llama
from engine.runner import Runner
from engine.scheduling.blocks import blocks_for
from engine.scheduling.cost import CostModel, Shape
from engine.scheduling.plan import Chunk, Plan
from engine.scheduling.request import SamplingParams

PROFILE_FORMAT = 1
_SCRATCH_BLOCKS = 160
_LONG_STEP_S = 0.7  # A series of growing steps ends at the first that takes this long.
_COSTLIEST_SAMPLING = SamplingParams(temperature=1.0, top_p=0.9, logprobs=20)


def warm_up(model: Llama, dtype: torch.dtype) -> None:
    """Compiles the kernels, or loads them from the cache."""
    runner = _scratch_runner(_one_layer(model), dtype)
    for _ in range(2):  # The first step of a size is recorded, and the second replayed.
        runner.run(_plan([(0, 1)], SamplingParams()))


def step_costs(model: Llama, dtype: torch.dtype, largest_chunk: int, machine: str) -> tuple[CostModel, bool]:
    """The cost model, and whether an earlier start with the same model and machine measured it."""
    identity = (model.spec, dtype, type(model.kernels).__name__, largest_chunk, machine, torch.__version__)
    name = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    path = cache_home() / "profiles" / f"{name}.json"
    if cost := _read_profile(path):
        return cost, True
    cost = CostModel.fit(_time_steps(_scratch_runner(model, dtype), largest_chunk))
    with suppress(OSError):  # A read-only home costs a profile at each start.
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"format": PROFILE_FORMAT, "cost": dataclasses.asdict(cost)}))
    return cost, False


def _read_profile(path: Path) -> CostModel | None:
    """None for a file that is missing, damaged or of another format: it is only a cache."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        saved = json.loads(path.read_bytes())
        if saved["format"] == PROFILE_FORMAT and (cost := CostModel(**saved["cost"])).is_plausible():
            return cost
    return None


def _time_steps(runner: Runner, largest_chunk: int) -> list[tuple[Shape, float]]:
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
    timings = []
    for shapes in series:
        for shape in shapes:
            plan, times = _plan(shape, SamplingParams()), list[float]()
            while len(times) < 3 and sum(times) < _LONG_STEP_S / 2:
                start = time.perf_counter()
                runner.run(plan)
                times.append(time.perf_counter() - start)
            timings.append((shape, min(times)))
            if min(times) > _LONG_STEP_S:
                break
    return timings


def activation_peak_bytes(
    model: Llama, dtype: torch.dtype, prefill_tokens: int, sequences: int, context_length: int
) -> int:
    """The memory that the largest step needs beside weights and KV. Every layer reuses the same."""
    deep = min(256, prefill_tokens, context_length)
    shape = [(0, prefill_tokens - deep), (context_length - deep, deep), *[(0, 1)] * (sequences - 1)]
    plan = _plan([chunk for chunk in shape if chunk[1]], _COSTLIEST_SAMPLING)
    runner = _scratch_runner(_one_layer(model), dtype)
    return peak_bytes(lambda: runner.run(plan), model.kernels.device)


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """The most tensor memory that is alive at once during `work`, beyond what was before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with _LiveTensors() as live:
        work()
    return int(live.peak)


class _LiveTensors(TorchFunctionMode):
    """torch keeps no statistics for CPU memory, so this counts the storages that operators make."""

    def __init__(self) -> None:
        super().__init__()
        self._made: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.peak = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = [each.untyped_storage() for each in args if isinstance(each, torch.Tensor)]
        for each in result if isinstance(result, tuple) else (result,):
            if isinstance(each, torch.Tensor) and not any(each.untyped_storage() is old for old in given):
                self._made.add(each.untyped_storage())
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self._made))
        return result


def _one_layer(model: Llama) -> Llama:
    short = copy.copy(model)
    short.layers = model.layers[:1]
    short.spec = dataclasses.replace(model.spec, layer_windows=model.spec.layer_windows[:1])
    return short


def _scratch_runner(model: Llama, dtype: torch.dtype) -> Runner:
    cache = KVCache(model.spec, _SCRATCH_BLOCKS, dtype, model.kernels.device)
    cache.storage.zero_()
    return Runner(model, cache)


def _plan(shape: Shape, sampling: SamplingParams) -> Plan:
    """Tables wrap around the scratch cache, so a step of any size runs before the pool is sized."""
    plan, used = [], 0
    for position, tokens in shape:
        blocks = [(used + index) % _SCRATCH_BLOCKS for index in range(blocks_for(position + tokens))]
        used += len(blocks)
        plan.append(Chunk(0, [0] * tokens, position, blocks, sampling))
    return plan
