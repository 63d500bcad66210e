"""The symbols of a 64-bit, little-endian ELF file: reading them, and renaming those of an object."""

import struct
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

MAGIC = b"\x7fELF\x02\x01"
_SECTION, _SYMBOL = struct.Struct("<IIQQQQIIQQ"), struct.Struct("<IBBHQQ")
_SYMBOL_TABLE, _GROUP = 2, 17
_FUNCTION, _THREAD_LOCAL = 2, 6


class _Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class Symbol(NamedTuple):
    name: str
    info: int
    other: int
    section: int
    value: int
    size: int

    @property
    def is_defined(self) -> bool:
        return self.section != 0

    @property
    def place(self) -> tuple[int, int]:
        return self.section, self.value

    @property
    def is_global(self) -> bool:
        return self.info >> 4 != 0

    @property
    def is_thread_local(self) -> bool:
        return self.info & 15 == _THREAD_LOCAL

    @property
    def is_visible_function(self) -> bool:
        """Whether it is a function that dlsym would find."""
        return self.is_defined and self.is_global and self.info & 15 == _FUNCTION and self.other & 3 == 0


class Elf:
    def __init__(self, image: bytes) -> None:
        self.image = image
        self._sections_at, count = struct.unpack_from("<Q12xH", image, 40)
        # Where there are too many for the header, the first section holds their count.
        self._sections = [self._section(index) for index in range(count or self._section(0).size)]
        # A stripped file has none, and its first section is empty.
        self._table = next((each for each in self._sections if each.type == _SYMBOL_TABLE), self._sections[0])
        self._names = self._bytes_of(self._sections[self._table.link])
        self.symbols = [
            Symbol(self._names[at : self._names.index(0, at)].decode("latin-1"), *fields)
            for at, *fields in _SYMBOL.iter_unpack(self._bytes_of(self._table))
        ]

    def _section(self, index: int) -> _Section:
        return _Section(*_SECTION.unpack_from(self.image, self._sections_at + index * _SECTION.size))

    def _bytes_of(self, section: _Section) -> bytes:
        return self.image[section.offset : section.offset + section.size]

    def read(self, symbol: Symbol, size: int) -> bytes:
        section = self._sections[symbol.section]
        start = section.offset + symbol.value - section.address
        return self.image[start : start + size]

    def own_names(self) -> set[str]:
        """Those by which a linker would merge its code with another object's."""
        groups = (self.symbols[section.info] for section in self._sections if section.type == _GROUP)
        shared = (symbol for symbol in self.symbols if symbol.is_defined and symbol.is_global)
        return {symbol.name for symbol in (*groups, *shared)} - {""}

    def renamed(self, new_names: Mapping[str, str]) -> bytes:
        """The new names follow a copy of the old, which may be the names of sections too."""
        image, names = bytearray(self.image), bytearray(self._names)
        for index, symbol in enumerate(self.symbols):
            if symbol.name in new_names:
                struct.pack_into("<I", image, self._table.offset + index * _SYMBOL.size, len(names))
                names += new_names[symbol.name].encode("latin-1") + b"\0"
        moved = self._sections[self._table.link]._replace(offset=len(image), size=len(names))
        _SECTION.pack_into(image, self._sections_at + self._table.link * _SECTION.size, *moved)
        return bytes(image + names)


def rename_apart(
    paths: Sequence[Path], suffix: str, but: Collection[str] = (), aliases: Mapping[str, str] = {}
) -> dict[str, str]:
    """Keeps what these objects define among themselves, and returns the new names.

    `aliases` points names that they use at symbols that they define.
    Debuggers read a suffix that starts with a dot as the mark of a function's clone.
    """
    objects = {path: Elf(path.read_bytes()) for path in paths}
    names = {name: name + suffix for each in objects.values() for name in each.own_names() if name not in but}
    names |= {alias: names[target] for alias, target in aliases.items()}
    for path, each in objects.items():
        path.write_bytes(each.renamed(names))
    return names
