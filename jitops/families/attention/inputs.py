"""From the q, k and v that attention is given to those that its kernels take, and back."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, float32
from torch.compiler import is_dynamo_compiling

from jitops.families.arguments import given
from jitops.families.attention.call import with_adjacent_features
from jitops.families.attention.modules import HEAD_SIZES, padded_sizes

_LAYOUTS = {3: "[total, H, D]", 4: "[B, S, H, D]"}
_CHUNK = 8  # the kernels take heads that are multiples of this
_AUTOCAST_FROM = (torch.float32, torch.bfloat16, torch.float16)
_WIDEST_HEAD = HEAD_SIZES[-1][0]
_DEFAULT_SCALES = {head: head**-0.5 for head in range(_CHUNK, _WIDEST_HEAD + 1, _CHUNK)}
NO_WINDOW, WIDEST_WINDOW = (-1, -1, 0), 1 << 29


def usual(
    q: Tensor, k: Tensor, v: Tensor, ndim: int, scale: Any, causal: bool, window: Any, alignment: str
) -> tuple[float, int, int, bool] | None:
    """For an eager call in which none of these needs converting, Call's scale, left, right and top_left.

    It never raises. Any other call takes the longer way, and the export checks the rest of this one.
    """
    if is_dynamo_compiling() or not (type(q) is type(k) is type(v) is Tensor):
        return None
    try:
        shape = q.shape
        default_scale = _DEFAULT_SCALES[shape[-1]]
        if len(shape) != ndim or v.shape[-1] not in _DEFAULT_SCALES:
            return None
        is_dense = q.is_contiguous() and k.is_contiguous() and v.is_contiguous()  # the quicker test
        if not (is_dense or q.stride()[-1] == k.stride()[-1] == v.stride()[-1] == 1):
            return None
    except (LookupError, RuntimeError):  # the latter from sparse tensors
        return None
    if not (q.dtype is k.dtype is v.dtype is not float32 and (scale is None or type(scale) is float)):
        return None
    left = right = -1
    if window is not NO_WINDOW:
        if type(window) is not tuple or len(window) not in (2, 3):
            return None
        left, right, sinks = (*window, 0)[:3]
        if not (type(left) is type(right) is type(sinks) is int) or sinks or max(left, right) > WIDEST_WINDOW:
            return None
    top_left = alignment == "top_left"
    if not top_left and alignment != "bottom_right":
        return None
    return default_scale if scale is None else scale, left, 0 if causal else right, top_left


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


def sinks(tensor: Tensor | None) -> Tensor | None:
    """The kernels read the three usual floats, and the export refuses what is no float."""
    if tensor is None or given("sink_ptr", tensor).dtype in _AUTOCAST_FROM or not tensor.is_floating_point():
        return tensor
    return tensor.float()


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
    if not (0 < head_qk <= _WIDEST_HEAD and 0 < head_v <= _WIDEST_HEAD):
        padded_sizes(head_qk, head_v)  # which raises
    if head_qk % _CHUNK == 0 and head_v % _CHUNK == 0:
        return q, k, v
    # Later checks would report the padded sizes, and miss a difference that the padding hides.
    check_shape("k", k, (*q.shape[:-3], *k.shape[-3:-1], head_qk))
    check_shape("v", v, (*k.shape[:-1], head_v))
    return padded(q), padded(k), padded(v)
