"""Arch names: their spellings, and what follows from each."""

import re

BACKENDS = ("cuda", "hip", "cpu")
CPU_ARCHS = ("cpu", "cpu_wave64")
EXAMPLES = "sm_80, sm_90, sm_100, gfx942, gfx950 or cpu"


def canonical(text: str) -> str:
    """The one name of an arch, from any of the ways in which nvcc, ROCm and torch spell it."""
    name = text.strip().lower()
    if name in CPU_ARCHS:
        return name
    if match := re.fullmatch(r"(?:sm|compute)?_?([1-9]\d?)\.?(\d)[af]?(?:\+ptx)?", name):
        return f"sm_{match[1]}{match[2]}"
    if match := re.fullmatch(r"(gfx\d{2,3}[0-9a-f])(?::\w+[+-])*", name):
        return match[1]
    raise ValueError(f"{text!r} is not an arch: pass one like {EXAMPLES}")


def backend_of(arch: str) -> str:
    return "cuda" if arch.startswith("sm_") else "hip" if arch.startswith("gfx") else "cpu"


def sm_number(arch: str) -> int:
    """90 for sm_90, and 0 for other vendors' archs."""
    return int(arch[3:]) if backend_of(arch) == "cuda" else 0


def wave_size(arch: str) -> int:
    return 64 if arch == "cpu_wave64" or arch.startswith("gfx9") else 32
