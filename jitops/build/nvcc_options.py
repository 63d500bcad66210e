"""A module's flags for CUDA are nvcc's. Without nvcc, they are divided between NVRTC and the C++ compiler."""

import re
from collections.abc import Sequence
from typing import NamedTuple

# nvcc's short and long names of an option that takes a value; then how the C++ compiler and NVRTC spell it.
_WITH_VALUE = (
    ("-D", "--define-macro", "-D", "-D"),
    ("-U", "--undefine-macro", "-U", "-U"),
    ("-I", "--include-path", "-I", "-I"),
    ("-isystem", "--system-include", "-isystem", "-I"),
    ("-include", "--pre-include", "-include", "--pre-include="),
    ("-std", "--std", "-std=", "--std="),
    ("-O", "--optimize", "-O", None),
    ("-Xptxas", "--ptxas-options", None, "--ptxas-options="),
    *(
        (f"-{name}", f"--{name}", None, f"--{name}=")
        for name in ("maxrregcount", "fmad", "ftz", "prec-div", "prec-sqrt", "diag-suppress", "diag-error")
    ),
)
_SWITCHES = (
    ("-g", "--debug", "-g", None),
    ("-w", "--disable-warnings", "-w", "-w"),
    ("-G", "--device-debug", None, "-G"),
    ("-lineinfo", "--generate-line-info", None, "-lineinfo"),
    *(
        (f"-{name}", f"--{name}", None, f"--{name}")
        for name in ("use_fast_math", "restrict", "extra-device-vectorization")
    ),
    # NVRTC needs none of these.
    *(
        (f"-{name}", f"--{name}", None, None)
        for name in ("expt-relaxed-constexpr", "extended-lambda", "expt-extended-lambda")
    ),
)
_FOR_HOST = ("-Xcompiler", "--compiler-options")
_SPELLINGS = {name: row[2:] for row in (*_WITH_VALUE, *_SWITCHES) for name in row[:2]}
_TAKE_A_VALUE = {*_FOR_HOST, *(name for row in _WITH_VALUE for name in row[:2])}


class Divided(NamedTuple):
    host: list[str]
    device: list[str]
    unknown: list[str]


def divide(flags: Sequence[str]) -> Divided:
    divided, words = Divided([], [], []), iter(flags)
    for word in words:
        name, has_value, value = (
            (word[:2], "=", word[2:]) if re.match("-[DUIO][^=]", word) else word.partition("=")
        )
        if name in _TAKE_A_VALUE and not has_value:
            value = next(words, "")
        if name in _FOR_HOST:
            passed = value.replace(",", " ").split()
            divided.host.extend(passed)
            # nvcc has its host compiler preprocess device code too.
            divided.device.extend(flag for flag in passed if re.match("-[DUI].", flag))
        elif name not in _SPELLINGS or bool(value) != (name in _TAKE_A_VALUE):
            divided.unknown.append(word)
        else:
            for spelling, side in zip(_SPELLINGS[name], (divided.host, divided.device), strict=True):
                side.extend(spelling + each for each in value.split(",") if spelling)
    return divided
