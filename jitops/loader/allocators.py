"""Memory from the library that a call's arrays belong to."""

import sys
from importlib import import_module
from typing import Any

from jitops.loader import element_types


def workspace(like: Any, size: int) -> tuple[object, int]:
    """The owner and the address of `size` bytes on the GPU of `like`. Address 0 leaves it to the driver."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and isinstance(like, torch.Tensor):
        tensor = torch.empty(size, dtype=torch.uint8, device=like.device)
        return tensor, tensor.data_ptr()
    if cupy and isinstance(like, cupy.ndarray):
        with like.device:
            memory = cupy.cuda.alloc(size)
        return memory, memory.ptr
    return None, 0


def empty(like: Any, on_host: bool, shape: list[int], dtype: element_types.Triple) -> object:
    """An array of the kind of `like`, which is None in a call without arrays. On the host NumPy stands in."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and (like is None or isinstance(like, torch.Tensor)):
        return torch.empty(shape, dtype=element_types.of(torch, dtype), device=getattr(like, "device", "cpu"))
    if cupy and isinstance(like, cupy.ndarray):
        with like.device:
            return cupy.empty(shape, element_types.of(import_module("numpy"), dtype))
    if not on_host:
        raise TypeError(f"on a GPU, jitops::new_tensor makes torch's and CuPy's arrays, but no {type(like)}")
    numpy = import_module("numpy")
    return numpy.empty(shape, element_types.of(numpy, dtype))


def hold_pinned(tensor: Any, like: Any) -> None:
    """Keeps torch from reusing a pinned tensor's memory until the work now on the stream is done.

    torch does that for the source of a copy, and has no other public way to ask for it.
    """
    tensor.detach().as_strided((1,), (1,)).to(like.device, non_blocking=True)
