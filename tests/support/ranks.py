"""A worker's TP ranks as threads, with the reference kernels."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch

from engine.distributed.parallel import Parallel, Shard
from engine.execution.kv_cache import KVCache
from engine.execution.profiling import synthetic_plan
from engine.execution.runner import Runner
from engine.kernels.reference import ReferenceKernels
from engine.models.checkpoint import Checkpoint
from engine.models.files import fetch_weights
from engine.models.loading import build_model
from engine.models.transformers_backend.verification import _Meeting
from tests.support.models import CPU


def logits_at_tp2(folder, spec, prompt, adapter_layers=()):
    """Of the token after `prompt`. An adapter must be for slot 1."""
    meeting, spec = _Meeting(threading.Barrier(2, timeout=60)), spec.for_tensor_sizes(2)
    models = [
        build_model(
            Shard(spec, Parallel(2), rank),
            Checkpoint(fetch_weights(str(folder))),
            ReferenceKernels(CPU, torch.float32),
            meeting.groups(rank),
        )
        for rank in range(2)
    ]

    @torch.no_grad()
    def run(model):
        for layer in adapter_layers:
            model.adapters.install(layer)
        cache = KVCache(model.spec, 256, torch.float32, CPU)
        (chunk,) = synthetic_plan([(0, len(prompt))], cache)
        chunk = replace(chunk, token_ids=list(prompt), adapter_slot=int(bool(adapter_layers)))
        return Runner(model, cache)._forward([chunk], None, None)[0][0]

    with ThreadPoolExecutor(2) as threads:
        return next(threads.map(run, models))
