"""Arrays whose type lacks DLPack's C exchange API: NumPy's, CuPy's, JAX's, and torch's before 2.10."""

import sys
from contextlib import suppress
from typing import Any

from jitops.loader.element_types import FP8_CODES

# A DLPack capsule; the stream on which the array's library works, or None if that is unknown; DLPack's
# flags that the capsule may lack; and the true type code, or -1 for the capsule's.
Exported = tuple[object, int | None, int, int]

READ_ONLY, IS_COPIED = 1, 2

# Their arrays are immutable, and their capsules do not say so.
_IMMUTABLE_PACKAGES = {"jax", "jaxlib", "tensorflow"}


def export(array: Any) -> Exported:
    torch, cupy, numpy = sys.modules.get("torch"), sys.modules.get("cupy"), sys.modules.get("numpy")
    if torch and isinstance(array, torch.Tensor):
        stream = torch.cuda.current_stream(array.device).cuda_stream if array.is_cuda else 0
        # Those versions of torch refuse to export fp8.
        if code := FP8_CODES.get(str(array.dtype)[len("torch.") :]):
            return torch.to_dlpack(array.detach().view(torch.uint8)), stream, 0, code
        return torch.to_dlpack(array.detach()), stream, 0, -1
    if cupy and isinstance(array, cupy.ndarray):
        with array.device:
            # The op runs on CuPy's own stream, so -1 asks for no synchronisation.
            return array.__dlpack__(stream=-1), cupy.cuda.get_current_stream().ptr, 0, -1
    if numpy and type(array) is numpy.ndarray:
        return _capsule(array), 0, 0, -1
    flags = READ_ONLY if _is_immutable(array) else 0
    try:
        return array.__dlpack__(max_version=(1, 0), copy=False), None, flags, -1
    except TypeError:
        return _capsule(array), None, flags, -1
    except Exception:  # if only a copy can be had, that will do for an input
        return _capsule(array), None, flags | IS_COPIED, -1


def _capsule(array: Any) -> object:
    try:
        return array.__dlpack__(max_version=(1, 0))
    except TypeError:  # the protocol's way to tell that a producer is older than DLPack 1.0
        return array.__dlpack__()


def _is_immutable(array: Any) -> bool:
    if any(kind.__module__.partition(".")[0] in _IMMUTABLE_PACKAGES for kind in type(array).__mro__):
        return True
    for interface in ("__cuda_array_interface__", "__array_interface__"):
        with suppress(Exception):  # each library has its own way to say that it does not offer this one
            return bool(getattr(array, interface)["data"][1])
    return False
