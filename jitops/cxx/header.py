"""The library's header, which needs no other file of jitops, and its CMake package."""

import inspect
import math
import re
import textwrap
from collections.abc import Sequence
from pathlib import Path

from jitops.base import paths
from jitops.cxx import spelling
from jitops.cxx.functions import Function
from jitops.cxx.probing import DType
from jitops.loader import signatures
from jitops.loader.declaration import macro_text

_WIDTH = 110
_SHARED_HEADERS = ("include/jitops/abi.h", "cxx/interface.h", "cxx/types.h")
_SHARED_TYPES = (
    "Context",
    "Device",
    "DType",
    "Error",
    "List",
    "MutView",
    "Result",
    "Status",
    "Tensor",
    "View",
)
_RESULTS = {"v": "void", "b": "bool", "i": "int64_t", "f": "double"}
_PLAIN_TYPES = {
    "b": "bool",
    "i": "int64_t",
    "f": "double",
    "s": "std::string_view",
    "d": "DType",
    "t": "View",
    "T": "MutView",
    "h": "View",
    "H": "MutView",
    "I": "List<int64_t>",
    "F": "List<double>",
    "l": "List<View>",
    "L": "List<MutView>",
}
_TYPES = {
    **{letter: f"const {name}&" if "View" in name else name for letter, name in _PLAIN_TYPES.items()},
    **{signatures.or_none(letter): f"const std::optional<{name}>&" for letter, name in _PLAIN_TYPES.items()},
}


def text(library: str, mark: str, functions: Sequence[Function]) -> str:
    shared = [Path(paths.CSRC, name).read_text() for name in _SHARED_HEADERS]
    lines = [
        f"// {mark}",
        f"// The functions of lib{library}.so, for C++17. They follow the types that they use.",
        "#pragma once",
        "",
        *(re.sub(r'#include (<jitops/.*>|".*")\n', "", each) for each in shared),
        'extern "C" {',
        *(
            f'__attribute__((visibility("default"))) JitopsCxxFunction {function.symbol(library)};'
            for function in functions
        ),
        "}",
        "",
        f"namespace {library} {{",
        "",
        *(f"using ::jitops::cxx::{name};" for name in _SHARED_TYPES),
        "",
        "// These return a failure as a value.",
        "namespace nothrow {",
        *(line for function in functions for line in _returning(function, library)),
        "",
        "}  // namespace nothrow",
        "",
        "// These throw Error. A MutView is written, and the caller allocates it.",
        *(line for function in functions for line in _throwing(function)),
        "",
        f"}}  // namespace {library}",
    ]
    return "\n".join([*lines, ""])


def _parameter_names(function: Function) -> list[str]:
    # The including program may well have a macro called DTYPE or N.
    count = function.choosing_count
    names = [*(macro.lower() for macro in function.parameters[:count]), *function.parameters[count:]]
    return spelling.identifiers(name.replace(" ", "") for name in names)


def _wrapped(start: str, items: Sequence[str], end: str) -> list[str]:
    lines = [start]
    for index, item in enumerate(items):
        item += "," if index + 1 < len(items) else end
        if len(lines[-1]) + len(item) >= _WIDTH:
            lines.append(f"    {item}")
        else:
            lines[-1] += f" {item}" if index else item
    return lines if items else [start + end]


def _declaration(function: Function, result: str) -> list[str]:
    names, kinds = _parameter_names(function), function.signature[1:]
    parameters = [f"{_TYPES[kind]} {name}" for kind, name in zip(kinds, names, strict=True)]
    # C++ has defaults only for the last parameters.
    for index in reversed(range(function.choosing_count, len(names))):
        name = function.parameters[index]
        if name not in function.defaults or not (default := _literal(function.defaults[name], kinds[index])):
            break
        parameters[index] += f" = {default}"
    return _wrapped(f"inline {result} {function.name}(", ["const Context& context", *parameters], ") {")


def _literal(value: object, kind: str) -> str | None:
    """None if C++ cannot spell it as a default."""
    plain = chr(ord(kind) & 0x7F)
    if value is None:
        return "{}" if plain != kind or kind in "oOIFlL" else None
    if plain in "IF" and isinstance(value, list | tuple):
        items = [_literal(item, plain.lower()) for item in value]
        # Braces in a default last until the call returns.
        return None if None in items else f"{_PLAIN_TYPES[plain]}{{{', '.join(map(str, items))}}}"
    if plain == "d" and (
        triple := value if isinstance(value, DType) else spelling.DTYPES.get(macro_text(value))
    ):
        return f"DType({', '.join(map(str, triple))})"
    if plain == "s" and isinstance(value, str) and "\0" not in value:
        return spelling.quoted(value)
    if plain == "b" and isinstance(value, int):
        return "true" if value else "false"
    if plain == "i" and isinstance(value, int) and spelling.is_int64(str(int(value))):
        return spelling.integer(int(value))
    if plain == "f" and isinstance(value, int | float) and not math.isnan(value):
        return repr(float(value)).replace("inf", "__builtin_inf()")
    return None


def _result_type(function: Function) -> str:
    return _RESULTS.get(function.signature[0], "Tensor")


def _returning(function: Function, library: str) -> list[str]:
    result = _result_type(function)
    packed = [f"::jitops::cxx::detail::Argument({name}).value" for name in _parameter_names(function)]
    start = f"  return ::jitops::cxx::detail::call<{result}>(::{function.symbol(library)}, context, {{"
    return ["", *_declaration(function, f"Result<{result}>"), *_wrapped(start, packed, "});"), "}"]


def _throwing(function: Function) -> list[str]:
    parts = [part for row in function.rows for part in row.parts]
    holds = {"Archs": [part.recipe.arch for part in parts]}
    for macro, value in (pair for part in parts for pair in part.recipe.variant):
        holds.setdefault(macro, []).append(value)
    summary = " ".join(f"{name}: {', '.join(dict.fromkeys(values))}." for name, values in holds.items())
    description = [inspect.cleandoc(function.description), textwrap.fill(summary, _WIDTH - 3)]
    arguments = ["context", *_parameter_names(function)]
    return [
        "",
        *spelling.comment("\n".join(filter(None, description))),
        *_declaration(function, _result_type(function)),
        *_wrapped(f"  return nothrow::{function.name}(", arguments, ").value();"),
        "}",
    ]


def cmake_package(library: str, mark: str) -> str:
    """Its paths are relative to itself, so the folder may move."""
    return f"""\
# {mark}
if(NOT TARGET {library}::{library})
  get_filename_component(_{library}_prefix "${{CMAKE_CURRENT_LIST_DIR}}/../../.." ABSOLUTE)
  add_library({library}::{library} SHARED IMPORTED)
  set_target_properties({library}::{library} PROPERTIES
    IMPORTED_LOCATION "${{_{library}_prefix}}/lib/lib{library}.so"
    IMPORTED_SONAME "lib{library}.so"
    INTERFACE_INCLUDE_DIRECTORIES "${{_{library}_prefix}}/include"
    INTERFACE_COMPILE_FEATURES cxx_std_17)
  unset(_{library}_prefix)
endif()
"""
