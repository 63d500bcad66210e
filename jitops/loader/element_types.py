"""torch's and NumPy's dtypes as DLPack describes them, and back."""

import struct
import sys
from types import ModuleType

Triple = tuple[int, int, int]  # code, bits, lanes

FP8_CODES = {
    f"float8_{name}": code
    for code, name in enumerate(("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"), 10)
}
_BY_NAME: dict[str, Triple] = {
    **{f"int{bits}": (0, bits, 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits, 1) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits, 1) for bits in (16, 32, 64)},
    "bfloat16": (4, 16, 1),
    **{f"complex{bits}": (5, bits, 1) for bits in (32, 64, 128)},
    "bool": (6, 8, 1),
    **{name: (code, 8, 1) for name, code in FP8_CODES.items()},
    "float4_e2m1fn_x2": (17, 4, 2),
}
_NAMES = {triple: name for name, triple in _BY_NAME.items()}


def pack(dtype: object) -> bytes | None:
    """The bytes of its JitopsDType, or None if it is no dtype."""
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch and isinstance(dtype, torch.dtype):
        name = str(dtype).removeprefix("torch.")
    elif numpy and (
        isinstance(dtype, numpy.dtype) or (isinstance(dtype, type) and issubclass(dtype, numpy.generic))
    ):
        name = str(numpy.dtype(dtype))  # not .name, which hides the byte order
    else:
        return None
    if name not in _BY_NAME:
        raise ValueError(f"DLPack has no element type {name}")
    return struct.pack("BBH", *_BY_NAME[name])


def of(library: ModuleType, triple: Triple) -> object:
    """The dtype in torch or NumPy."""
    name = _NAMES.get(triple, f"of DLPack's code, bits and lanes {triple}")
    found = getattr(library, "bool_" if name == "bool" and library.__name__ == "numpy" else name, None)
    if found is None:
        raise TypeError(f"jitops::new_tensor: {library.__name__} has no element type {name}")
    return found
