"""The GPU's code path: on a GPU if there is one, and otherwise in Triton's interpreter."""

import importlib.util
import os

import pytest
import torch

ON_GPU = torch.cuda.is_available()


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(os.path.dirname(__file__)):
            item.add_marker(pytest.mark.triton)


@pytest.fixture(scope="module", autouse=True)
def interpreter():
    """Triton reads the variable when a kernel is defined, and nothing else imports the kernels."""
    if not importlib.util.find_spec("triton") and not os.environ.get("CI"):
        pytest.skip("Triton has no build for this platform")
    with pytest.MonkeyPatch.context() as patch:
        if not ON_GPU:
            patch.setenv("TRITON_INTERPRET", "1")
        yield


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda", 0) if ON_GPU else torch.device("cpu")


# The interpreter's matrix product is wrong in bfloat16.
@pytest.fixture(params=["bfloat16", "float16"] if ON_GPU else ["float32", "float16"])
def dtype(request):
    return getattr(torch, request.param)
