"""The host tier beside running steps. On the emulated GPU, a race between their streams fails the test."""

import random
from contextlib import closing
from queue import SimpleQueue

import pytest
import torch

from engine.scheduling.request import SamplingParams
from engine.scheduling.tiers.copies import Copy, CopySpeeds, TierLimits
from kvtransfer.tiers import host_memory
from kvtransfer.tiers.copier import Copier
from tests.support.graphs import with_graphs
from tests.support.models import Oracle, save_tiny
from tests.support.policy import Bench


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_blocks_go_to_host_memory_and_back_while_a_stream_runs(load, tmp_path, monkeypatch):
    runner = with_graphs(load(save_tiny(tmp_path), blocks=8), 2)
    storage, model, ended = runner.cache.storage, runner.model, SimpleQueue()
    monkeypatch.setattr(
        host_memory, "PIECE_BYTES", storage[:, :, 0].nbytes
    )  # Both pinned buffers are reused.
    bench = Bench(runner=runner, kv_blocks=8, tiers=TierLimits(32, 0, 4, CopySpeeds()))
    prompts = [random.Random(seed).choices(range(259), k=66) for seed in (1, 2, 1)]
    with closing(Copier(storage, model.shard, model.kernels, 32, None, "127.0.0.1", b"")) as copier:
        bench.submit(9, [5], max_tokens=14, sampling=SamplingParams(logprobs=0))
        started = heard = 0
        for id, prompt in enumerate(prompts):
            bench.submit(id, prompt, 2, sampling=SamplingParams(logprobs=0))
            while len(bench.samples(id)) < 2 or heard < len(bench.sent(Copy)):
                for copy in bench.sent(Copy)[started:]:
                    copier.start(copy, ended.put)
                    started += 1
                bench.step()
                for _ in range(started - heard):
                    bench.handle(ended.get(timeout=60))
                heard = started
    assert bench.policy.scheduler.hit_tokens["host"] >= 32
    oracle = Oracle(tmp_path)
    for id, prompt in [*enumerate(prompts), (9, [5])]:
        oracle.check_samples(prompt, bench.samples(id))
