"""What an AMD code object says of its kernels: an ELF note in MessagePack, as LLVM lays it out."""

import struct
from typing import Any

_PT_NOTE, _NT_AMDGPU_METADATA = 4, 32
_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = dict(zip(range(0xCA, 0xD4), "fdBHIQbhiq", strict=True))
# A kind of container, and the format of its length.
_SIZED = {
    **{0xD9 + i: (str, width) for i, width in enumerate("BHI")},
    **{0xDC + i: (list, width) for i, width in enumerate("HI")},
    **{0xDE + i: (dict, width) for i, width in enumerate("HI")},
}


def kernels(image: bytes) -> dict[str, dict[str, Any]]:
    """Each kernel's record, by its name. Raises ValueError."""
    try:
        return {kernel[".name"]: kernel for kernel in _Reader(_note(image)).value()["amdhsa.kernels"]}
    except (struct.error, KeyError, TypeError, OverflowError, RecursionError, UnicodeError):
        raise ValueError("its metadata is garbled") from None


def _note(image: bytes) -> bytes:
    table, entry_size, count = struct.unpack_from("<Q14xHH", image, 32)
    for index in range(count):
        kind, at, size = struct.unpack_from("<I4xQ16xQ", image, table + index * entry_size)
        end = at + size
        while kind == _PT_NOTE and at < end:
            name_size, content_size, note = struct.unpack_from("<III", image, at)
            content = at + 12 + (name_size + 3) // 4 * 4
            if note == _NT_AMDGPU_METADATA and image[at + 12 : at + 12 + name_size] == b"AMDGPU\0":
                return image[content : content + content_size]
            at = content + (content_size + 3) // 4 * 4
    raise ValueError("it has no metadata")


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, 0

    def value(self) -> Any:
        tag = self._take("B")
        if tag < 0x80 or tag >= 0xE0:
            return tag if tag < 0x80 else tag - 0x100
        if tag in _CONSTANTS:
            return _CONSTANTS[tag]
        if tag in _NUMBERS:
            return self._take(_NUMBERS[tag])
        kind: type
        if tag < 0xC0:
            kind, size = (str, tag & 0x1F) if tag >= 0xA0 else (list if tag >= 0x90 else dict, tag & 0xF)
        else:
            kind, size = _SIZED[tag][0], self._take(_SIZED[tag][1])
        if kind is str:
            return self._take(f"{size}s").decode()
        if kind is list:
            return [self.value() for _ in range(size)]
        return {self.value(): self.value() for _ in range(size)}

    def _take(self, form: str) -> Any:
        [value] = struct.unpack_from(f">{form}", self._data, self._at)
        self._at += struct.calcsize(f">{form}")
        return value
