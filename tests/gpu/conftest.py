"""The GPU's code path: on a GPU if there is one, real or emulated, and otherwise in Triton's interpreter."""

import importlib.util
import os

import pytest
import torch

from engine.models.config import read_spec
from tests.support.emulated_gpu import trace as gpu_trace
from tests.support.models import load_runner, triton_kernels
from tests.support.needs import needs

ON_GPU = torch.cuda.is_available()


if gpu_trace.IS_EMULATED:
    gpu_trace.use_own_file()


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(os.path.dirname(__file__)):
            item.add_marker(pytest.mark.triton)
            item.add_marker(
                needs(importlib.util.find_spec("triton"), "Triton, which is built only for Linux")
            )
            if item.get_closest_marker("emulated") and not gpu_trace.IS_EMULATED:
                item.add_marker(pytest.mark.skip(reason="`make test-cuda` runs it, on the emulated GPU"))


@pytest.fixture(autouse=True)
def no_faults(request):
    """On the emulated GPU, no test's processes may race, stray out of bounds or misuse NCCL."""
    seen = gpu_trace.Trace()
    yield
    if not request.node.get_closest_marker("plants_a_fault"):
        assert not gpu_trace.details(seen.take(), "fault")


@pytest.fixture
def trace():
    return gpu_trace.Trace()


@pytest.fixture(scope="module", autouse=True)
def interpreter():
    """Triton reads the variable when a kernel is defined, and nothing else imports the kernels."""
    with pytest.MonkeyPatch.context() as patch:
        if not ON_GPU:
            patch.setenv("TRITON_INTERPRET", "1")
        yield


@pytest.fixture
def load(device):
    def load(folder, dtype=torch.float32, quantization="none", blocks=32, **changes):
        kernels = triton_kernels(read_spec(folder), device, dtype)
        return load_runner(folder, blocks, dtype, kernels, quantization, **changes)

    return load


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda", 0) if ON_GPU else torch.device("cpu")


# The interpreter's matrix product is wrong in bfloat16.
@pytest.fixture(params=["bfloat16", "float16"] if ON_GPU else ["float32", "float16"])
def dtype(request):
    return getattr(torch, request.param)
