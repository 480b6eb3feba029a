from dataclasses import replace

import pytest
import torch

from cluster.protocol.messages import Notice
from cluster.protocol.worker_config import EngineConfig, ModelSource, WorkerConfig
from cluster.worker.startup.device import claim_device
from cluster.worker.startup.model import load_model
from engine.distributed.process_groups import ProcessGroups
from engine.kernels.cpu import tiles
from engine.models.config import read_spec
from tests.support.models import save_tiny


def load(folder, memory_bytes=1 << 30, **asked):
    """The loaded model, and the notices."""
    source = ModelSource(str(folder), read_spec(folder))
    config = WorkerConfig(
        "w", "colocated", source, EngineConfig(**asked), "cpu", 2, 1, 1, 0, 30, "", "", "", ""
    )
    claimed, events = replace(claim_device(config), memory_bytes=memory_bytes), []
    loaded = load_model(config, claimed, ProcessGroups(), events.extend)
    return loaded.model, " ".join(each.text for each in events if isinstance(each, Notice))


@pytest.mark.parametrize(
    ("is_faster", "asked", "is_said"),
    [(True, "auto", True), (True, "float32", False), (False, "auto", False)],
)
def test_the_log_says_where_bfloat16_would_be_faster(tiny_folder, monkeypatch, is_faster, asked, is_said):
    monkeypatch.setattr(tiles, "HAS_FAST_BFLOAT16", is_faster)
    assert ("--dtype bfloat16" in load(tiny_folder, dtype=asked)[1]) == is_said


@pytest.mark.skipif(not tiles.HAS_AVX2, reason="only processors with AVX2 get a compact copy")
def test_a_compact_copy_never_takes_memory_that_the_pool_was_asked_to_have(tmp_path):
    folder = save_tiny(tmp_path, dtype=torch.bfloat16)
    assert "compact" in load(folder)[0].kernels.name
    assert "compact" not in load(folder, max_batch_total_tokens=1_500_000)[0].kernels.name
    assert "compact" not in load(folder, memory_bytes=1 << 19)[0].kernels.name
