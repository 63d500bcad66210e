"""Arrays whose type lacks DLPack's C exchange API: NumPy's, CuPy's, and torch's before 2.10."""

import sys
from typing import Any


def export(array: Any) -> tuple[object, int]:
    """A DLPack capsule of the array, and the stream on which its library works."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and isinstance(array, torch.Tensor):
        stream = torch.cuda.current_stream(array.device).cuda_stream if array.is_cuda else 0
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
