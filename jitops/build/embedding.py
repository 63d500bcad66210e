"""Code objects: checking that each is for the arch, and linking its bytes into the library."""

import re
import struct

from jitops.base import archs

_EM_CUDA, _EM_AMDGPU = 190, 224
# LLVM's EF_AMDGPU_MACH values.
_AMD_MACHINES = {
    0x2C: "gfx900",
    0x2F: "gfx906",
    0x30: "gfx908",
    0x3F: "gfx90a",
    0x4C: "gfx942",
    0x4F: "gfx950",
    0x36: "gfx1030",
    0x41: "gfx1100",
    0x46: "gfx1101",
    0x47: "gfx1102",
    0x43: "gfx1150",
    0x4A: "gfx1151",
    0x48: "gfx1200",
    0x4E: "gfx1201",
}
_SUFFIX_BACKENDS = {".ptx": "cuda", ".cubin": "cuda", ".s": "hip", ".co": "hip", ".hsaco": "hip"}


def suffix_problem(suffix: str, arch: str) -> str | None:
    backend = _SUFFIX_BACKENDS.get(suffix, archs.backend_of(arch))
    if backend == archs.backend_of(arch):
        return None
    return f"a {suffix} file is for {backend} archs: list it as code_objects={{{backend!r}: [...]}}"


def image_problem(image: bytes, arch: str) -> str | None:
    """Why the arch cannot run this object, if it cannot."""
    if image.startswith(b"__CLANG_OFFLOAD_BUNDLE__"):  # what `hipcc --genco` makes
        targets = _named_amd_targets(image)
    elif not image.startswith(b"\x7fELF\x02") or len(image) < 64:
        return "it is not an ELF file or an uncompressed offload bundle"
    else:
        machine, programs, sections, elf_flags, *sizes = struct.unpack_from("<H12xQQI2x4H", image, 18)
        if max(programs + sizes[0] * sizes[1], sections + sizes[2] * sizes[3]) > len(image):
            return "it is cut short"
        if machine == _EM_CUDA:
            # Version 8 of the cubin ABI moved the SM number up a byte.
            number = (elf_flags >> 8 if image[8] >= 8 else elf_flags) & 0xFF
            # A cubin also runs on later minor versions of its major.
            targets = [f"sm_{later}" for later in range(number, number // 10 * 10 + 10)]
        elif machine == _EM_AMDGPU:
            known = _AMD_MACHINES.get(elf_flags & 0xFF)
            targets = [known] if known else _named_amd_targets(image)
        else:
            return "it is not GPU code"
    return None if arch in targets else f"it was built for {targets[0] if targets else 'another arch'}"


def _named_amd_targets(image: bytes) -> list[str]:
    return [name.decode() for name in re.findall(rb"amdgcn-amd-amdhsa-[a-z]*-(gfx[0-9a-f]{3,4})", image)]


def assembly(objects: dict[str, str | None]) -> str:
    """Defines jitops_object_NAME for each object: its file's bytes, or a mark if it is linked as code."""
    lines = ['.section .note.GNU-stack,"",%progbits', ".section .rodata"]
    for name, path in objects.items():
        symbol = f"jitops_object_{name}"
        content = f'.incbin "{path}"' if path else ".byte 0"
        lines += [".balign 64", f".globl {symbol}", f".type {symbol},%object", f"{symbol}:", content]
        lines.append(f".size {symbol},.-{symbol}")
    return "\n".join([*lines, ""])
