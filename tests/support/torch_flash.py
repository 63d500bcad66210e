"""Putting jitops in the place of torch's flash attention for a while."""

import contextlib

import pytest
from torch.nn import attention as torch_attention

from jitops.families.attention import aten

has_registry = pytest.mark.skipif(
    not hasattr(torch_attention, "restore_flash_attention_impl"), reason="this torch has no such registry"
)


@contextlib.contextmanager
def as_torchs_flash_attention(device):
    if device == "cpu":  # where torch has no kernels of these ops
        installation = aten.Installation("CPU")
    else:
        torch_attention.activate_flash_attention_impl("jitops")
    try:
        yield
    finally:
        installation.remove() if device == "cpu" else torch_attention.restore_flash_attention_impl()
