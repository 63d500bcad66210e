"""What each part exports. Only its own code knows, so that is loaded and asked."""

import ctypes
from collections.abc import Iterator, Sequence
from ctypes import POINTER, c_char, c_char_p, c_int32, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

from jitops.base.errors import Error
from jitops.cxx import linking
from jitops.cxx.parts import Part


class DType(NamedTuple):
    code: int
    bits: int
    lanes: int


class Export(NamedTuple):
    signature: str  # in the letters of abi.h
    names: tuple[str, ...]  # empty unless the source names its parameters
    defaults: dict[str, object]


# The structures of abi.h.
class _Value(ctypes.Union):
    _fields_ = (
        ("integer", ctypes.c_int64),
        ("real", ctypes.c_double),
        ("text", c_char_p),
        ("items", c_void_p),
    )


class _Export(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("signature", c_char_p), ("invoke", c_void_p), ("next", c_void_p))


class _Parameter(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("kind", c_char), ("value", _Value), ("count", c_int32))


class _Names(ctypes.Structure):
    _fields_ = (("of", POINTER(_Export)), ("parameters", POINTER(_Parameter)), ("next", c_void_p))


class _Library(ctypes.Structure):
    _fields_ = (("abi_version", c_int32), ("exports", c_void_p))


def exports_of(parts: Sequence[Part], folder: Path) -> list[dict[str, Export]]:
    try:
        probe = ctypes.CDLL(str(linking.link_probe(parts, folder)))
    except OSError as error:
        raise Error(f"cannot load the modules to learn their exports: {error}") from None
    return [_exports(probe, part) for part in parts]


def _exports(probe: ctypes.CDLL, part: Part) -> dict[str, Export]:
    def ask(entry_point: str) -> Any:
        function = probe[part.symbols[entry_point]]
        function.restype = c_void_p
        return function()

    named = {names.of[0].name: names.parameters for names in _chain(_Names, ask("jitops_names"))}
    found = {}
    for export in _chain(_Export, _Library.from_address(ask("jitops_library")).exports):
        parameters = named[export.name][: len(export.signature) - 1] if export.name in named else []
        names = tuple(parameter.name.decode(errors="replace") for parameter in parameters)
        defaults = {
            name: _default(each.kind, each.value, each.count)
            for name, each in zip(names, parameters, strict=True)
            if each.kind != b"\0"
        }
        found[export.name.decode()] = Export(export.signature.decode("latin-1"), names, defaults)
    return dict(sorted(found.items()))


def _chain(link: type[ctypes.Structure], address: int | None) -> Iterator[Any]:
    while address:
        yield (found := link.from_address(address))
        address = found.next


def _default(kind: bytes, value: _Value, count: int) -> object:
    if kind in b"IF":
        items = (_Value * count).from_address(value.items)
        return [_default(kind.lower(), item, 0) for item in items]
    if kind == b"d":
        return DType(value.integer & 0xFF, value.integer >> 8 & 0xFF, value.integer >> 16 & 0xFFFF)
    if kind == b"s":
        return value.text.decode(errors="surrogateescape")
    return {b"b": bool(value.integer), b"i": value.integer, b"f": value.real}.get(kind)
