"""Arrays whose type lacks DLPack's C exchange API: NumPy's, CuPy's, and torch's before 2.10."""

import sys
from typing import Any

# DLPack's codes for the types that those versions of torch refuse to export.
_FP8_CODES = {"torch.float8_e4m3fn": 10, "torch.float8_e4m3fnuz": 11}


def export(array: Any) -> tuple[object, int] | tuple[object, int, int]:
    """A DLPack capsule, the stream on which the array's library works, and perhaps the true type code."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and isinstance(array, torch.Tensor):
        stream = torch.cuda.current_stream(array.device).cuda_stream if array.is_cuda else 0
        if code := _FP8_CODES.get(str(array.dtype)):
            return torch._C._to_dlpack(array.detach().view(torch.uint8)), stream, code
        return torch._C._to_dlpack(array.detach()), stream
    if cupy and isinstance(array, cupy.ndarray):
        with array.device:
            # The op runs on CuPy's own stream, so -1 asks for no synchronisation.
            return array.__dlpack__(stream=-1), cupy.cuda.get_current_stream().ptr
    # With no stream given, a GPU library orders its work before the default stream's.
    try:
        return array.__dlpack__(max_version=(1, 0)), 0
    except TypeError:  # the protocol's way to tell that a producer is older than DLPack 1.0
        return array.__dlpack__(), 0
