"""From the q, k and v that attention is given to those that its kernels take, and back."""

from collections.abc import Sequence

import torch
from torch import Tensor

from jitops.families.arguments import given
from jitops.families.attention.call import with_adjacent_features
from jitops.families.attention.table import padded_sizes

_LAYOUTS = {3: "[total, H, D]", 4: "[B, S, H, D]"}
_CHUNK = 8  # the kernels take heads that are multiples of this
_AUTOCAST_FROM = (torch.float32, torch.bfloat16, torch.float16)


def check_shape(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    if given(name, tensor).shape != shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but must have {list(shape)}")


def rows(name: str, tensor: Tensor, ndim: int) -> Tensor:
    if not isinstance(tensor, Tensor) or tensor.ndim != ndim:
        raise ValueError(f"{name} must be {_LAYOUTS[ndim]}, but has shape {list(given(name, tensor).shape)}")
    return with_adjacent_features(tensor)


def _autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """None where autocast is off, or leaves this tensor alone."""
    device = tensor.device.type
    if tensor.dtype in _AUTOCAST_FROM and device in ("cpu", "cuda") and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return None


def autocast(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Where autocast applies, the tensor in this dtype, or else in autocast's."""
    usual = _autocast_dtype(tensor)
    return tensor if usual is None else tensor.to(dtype or usual)


def padded(tensor: Tensor) -> Tensor:
    missing = -tensor.shape[-1] % _CHUNK
    return torch.nn.functional.pad(tensor, (0, missing)) if missing else tensor


def unpadded(tensor: Tensor, width: int) -> Tensor:
    return tensor if tensor.shape[-1] == width else tensor[..., :width].contiguous()


def for_kernels(q: Tensor, k: Tensor, v: Tensor, head_qk: int) -> tuple[Tensor, Tensor, Tensor]:
    dtype = q.dtype
    if dtype == torch.float32 or k.dtype != dtype or v.dtype != dtype:
        q, k, v = autocast(q), autocast(k), autocast(v)
    head_v = v.shape[-1]
    if head_qk % _CHUNK == 0 and head_v % _CHUNK == 0:
        return q, k, v
    # Later checks would report the padded sizes, and miss a difference that the padding hides.
    padded_sizes(head_qk, head_v)
    check_shape("k", k, (*q.shape[:-3], *k.shape[-3:-1], head_qk))
    check_shape("v", v, (*k.shape[:-1], head_v))
    return padded(q), padded(k), padded(v)
