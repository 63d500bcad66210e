import contextlib

import filelock
import pytest
import torch


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _shared_gpu_memory(request, tmp_path_factory):
    """xdist's workers share the GPU: each gives memory back, and tests named `huge` run one at a time."""
    on_gpu = request.node.get_closest_marker("gpu") and torch.cuda.is_available()
    huge = on_gpu and "huge" in request.node.originalname
    if huge and torch.cuda.get_device_properties(0).total_memory < 40 << 30:
        pytest.skip("needs a GPU with 40 GiB")
    with (
        filelock.FileLock(tmp_path_factory.getbasetemp().parent / "huge.lock")
        if huge
        else contextlib.nullcontext()
    ):
        yield
        if on_gpu:
            torch.cuda.empty_cache()
