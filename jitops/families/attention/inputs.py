"""From the q, k and v that attention is given to those that its kernels take, and back."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, float32
from torch.compiler import is_dynamo_compiling

from jitops.base import torch_private
from jitops.families.arguments import given
from jitops.families.attention.call import with_adjacent_features
from jitops.families.attention.modules import HEAD_SIZES, padded_sizes

_LAYOUTS = {3: "[total, H, D]", 4: "[B, S, H, D]"}
_CHUNK = 8  # the kernels take heads that are multiples of this
_SIXTEEN_BITS = (torch.bfloat16, torch.float16)
_AUTOCAST_FROM = (torch.float32, *_SIXTEEN_BITS)
_WIDEST_HEAD = HEAD_SIZES[-1][0]
_DEFAULT_SCALES = {head: head**-0.5 for head in range(_CHUNK, _WIDEST_HEAD + 1, _CHUNK)}
NO_WINDOW, WIDEST_WINDOW, HEAD_LIMIT = (-1, -1, 0), 1 << 29, 1 << 16
_assert_in_graph = torch_private.graph_assertion()


class NoBias:
    """A mask that the transformers integration makes, and which counts as no bias.

    A program that names its own attention "jitops" got None from transformers, and passes that on as a bias.
    """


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
        if type(window) not in (tuple, list) or len(window) not in (2, 3):
            return None
        left, right, sinks = (*window, 0)[:3]
        if not (type(left) is type(right) is type(sinks) is int) or sinks or max(left, right) > WIDEST_WINDOW:
            return None
    top_left = alignment == "top_left"
    if not top_left and alignment != "bottom_right":
        return None
    return default_scale if scale is None else scale, left, 0 if causal else right, top_left


def _window_integers(window: Any) -> Sequence[int]:
    sizes = window if isinstance(window, (tuple, list)) or not hasattr(window, "tolist") else window.tolist()
    if not isinstance(sizes, (tuple, list)) or len(sizes) not in (2, 3):
        raise ValueError(f"window_size must be (left, right) or (left, right, 0), not {window!r}")
    for size in sizes:
        if not isinstance(size, int):
            return [_window_integer(size, window) for size in sizes]
    return sizes


def _window_integer(size: Any, window: Any) -> Any:
    if not isinstance(size, (int, torch.SymInt)) and hasattr(size, "item") and math.prod(size.shape) == 1:
        size = size.item()
    if not isinstance(size, (int, torch.SymInt, numbers.Integral)):
        raise TypeError(f"window_size must hold integers, not {window!r}")
    return size


def mask(causal: bool, window_size: Any, alignment: str) -> tuple[int, int, bool]:
    """Call's left, right and top_left."""
    window_size = NO_WINDOW if window_size is None else window_size
    window = _window_integers(window_size)
    if len(window) == 3 and not isinstance(window_size[2], int) and torch.compiler.is_compiling():
        _assert_in_graph(window[2] <= 0)  # a graph cannot branch on it, but can assert it
    if len(window) == 3 and window[2] > 0:
        raise NotImplementedError("a window keeps no first keys: the third element of window_size must be 0")
    if alignment not in ("bottom_right", "top_left"):
        raise ValueError(f"causal_align must be 'bottom_right' or 'top_left', not {alignment!r}")
    right = 0 if causal else min(window[1], WIDEST_WINDOW)
    return min(window[0], WIDEST_WINDOW), right, alignment == "top_left"


def seed(
    q: Tensor, dropout_p: float, own: Tensor | None, generator: torch.Generator | None = None
) -> Tensor | None:
    if own is not None or not dropout_p:
        return own
    device = given("q", q).device
    if generator is None:  # torch.compile cannot trace the argument
        return torch.randint(1 << 62, (1,), device=device)
    return torch.randint(1 << 62, (1,), device=device, generator=generator)


def offsets_of(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))


def bias_of(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.full_like(visible, -math.inf, dtype=dtype).masked_fill_(visible, 0)


def obstacle(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    """What keeps the kernels from these tensors, for a caller that has another way."""
    if q.dtype not in _SIXTEEN_BITS:
        return f"a query of {q.dtype}"
    if k.dtype != q.dtype or v.dtype != q.dtype:
        return "mixed dtypes"
    if not (q.is_cuda or q.is_cpu):
        return f"tensors on {q.device.type}"
    if not (0 < q.shape[-1] <= _WIDEST_HEAD and 0 < v.shape[-1] <= _WIDEST_HEAD):
        return f"a head size that is not from 1 to {_WIDEST_HEAD}"
    return None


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
