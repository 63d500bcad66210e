"""Memory from the library that a call's arrays belong to."""

import sys
from typing import Any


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
