import mmap
import os
import time
from functools import partial
from queue import SimpleQueue

import pytest
from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name

from cluster.protocol.worker_config import ModelSource
from cluster.worker.startup.progress import StartProgress, reporting_progress


@pytest.mark.parametrize("name", ["org/main", "org/draft"])
@pytest.mark.parametrize("has_download_dir", [False, True])
def test_a_download_advances_a_start_and_spinning_does_not(tmp_path, monkeypatch, name, has_download_dir):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    cache = tmp_path / "own" if has_download_dir else tmp_path
    blobs = cache / repo_folder_name(repo_id=name, repo_type="model") / "blobs"
    source = partial(ModelSource, spec=None, download_dir=str(cache) if has_download_dir else None)
    progress = StartProgress(source("org/main", draft=source("org/draft")))
    until_s = time.process_time() + 0.02
    while time.process_time() < until_s:
        assert not progress.has_advanced()
    blobs.mkdir(parents=True)
    for written_s in (1, 2):
        (blobs / "shard.incomplete").write_bytes(b"x" * written_s)
        os.utime(blobs / "shard.incomplete", (written_s, written_s))
        assert progress.has_advanced() and not progress.has_advanced()


def test_filling_memory_is_reported_as_progress(tmp_path):
    reports = SimpleQueue()
    new_pages = mmap.mmap(-1, 64 << 20)  # `malloc` might reuse pages that are resident already.
    with new_pages, reporting_progress(ModelSource(str(tmp_path), None), lambda: reports.put("advanced")):
        new_pages[:: mmap.PAGESIZE] = b"x" * (len(new_pages) // mmap.PAGESIZE)
        assert reports.get(timeout=30) == "advanced"
