import resource

import numba
import numpy as np
import pytest
from llvmlite.binding import Linkage

from engine.kernels.cpu import code_cache
from engine.kernels.cpu.jit import kernel, routine


def first_doubled(values):
    return 2 * values[0]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(code_cache, "_FOLDER", tmp_path / "kernels")
    return tmp_path / "kernels"


def cache_hits(*dtypes):
    """Of a new start."""
    compiled = kernel(first_doubled)
    for dtype in dtypes or [np.int64]:
        assert compiled(np.array([21], dtype)) == 42
    return sum(compiled.stats.cache_hits.values())


@pytest.mark.parametrize(
    "damage",
    [
        lambda code: b"",
        lambda code: code[: len(code) // 2],
        lambda code: code[:200] + bytes(512) + code[712:],
    ],
    ids=["empty", "cut", "a sector of zeros"],
)
def test_a_damaged_file_is_compiled_again_and_replaced(folder, damage):
    assert [cache_hits(), cache_hits()] == [0, 1]
    (file,) = folder.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert [cache_hits(), cache_hits()] == [0, 1]


def test_on_a_full_disk_kernels_run_uncached(folder):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, before[1]))
    try:
        hits = [cache_hits(), cache_hits()]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert [*hits, cache_hits(), cache_hits()] == [0, 0, 0, 1]


def test_code_is_kept_for_each_signature_and_version_of_numba(folder, monkeypatch):
    assert [cache_hits(np.int64), cache_hits(np.float32, np.int64), cache_hits(np.float32, np.int64)] == [
        0,
        1,
        2,
    ]
    monkeypatch.setattr(numba, "__version__", "another")
    assert cache_hits() == 0


def test_a_new_kernel_has_no_symbol_that_could_resolve_to_an_unoptimised_part(folder):
    part = routine(first_doubled)
    compiled = kernel(lambda values: part(values) + 1)
    assert compiled(np.array([21])) == 43
    (result,) = compiled.overloads.values()
    exported = [
        each.name for each in result.library.get_defined_functions() if each.linkage != Linkage.private
    ]
    assert exported and not any("first_doubled" in name for name in exported)
