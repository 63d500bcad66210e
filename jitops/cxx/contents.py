"""The source of csrc/cxx/contents.h's data: the parts, and each function's table."""

import re
import struct
from collections.abc import Iterable, Sequence

from jitops.base.errors import Error
from jitops.cxx.functions import Function
from jitops.cxx.parts import Part
from jitops.cxx.spelling import DTYPES, integer, is_int64, quoted
from jitops.loader import signatures, table
from jitops.loader.declaration import macro_text

_SINGLE_TENSORS = "tThH"
_TENSORS = {each for letter in f"{_SINGLE_TENSORS}lL" for each in (letter, signatures.or_none(letter))}


def source(library: str, mark: str, parts: Sequence[Part], functions: Sequence[Function]) -> str:
    archs = list(dict.fromkeys(part.recipe.arch for part in parts))
    dtypes = (f"{{{quoted(name)}, {_word(name, 0)}}}" for name in DTYPES)
    lines = [
        '#include "contents.h"',
        # The mark rides on a text that is used, so that no linker drops it.
        f'const char library_name[] = {quoted(library)} "\\0" {quoted(mark)};',
        f"const char* const exported_archs[] = {_braces([*map(quoted, archs), 'NULL'])};",
        f"const Term dtype_names[] = {_braces([*dtypes, '{NULL}'])};",
        *(line for part in parts for line in _part(part)),
    ]
    for number, function in enumerate(functions):
        lines += _Table(function, f"f{number}", archs).lines()
        lines += [
            f'__attribute__((visibility("default"))) int {function.symbol(library)}(',
            "    const JitopsCxxContext* context, const JitopsValue* arguments, JitopsCxxAnswer* answer) {",
            f"  return call_function(&f{number}, context, arguments, answer);",
            "}",
        ]
    return "\n".join([*lines, ""])


def _braces(items: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, items))}}}"


def _array(of: str, items: Iterable[object]) -> str:
    listed = list(items)
    return f"({of}[]){_braces(listed)}" if listed else "NULL"


def _bits(indices: Iterable[int]) -> str:
    return f"{sum(1 << index for index in set(indices)):#x}ull"


def _part(part: Part) -> list[str]:
    plain = {
        name: symbol for name, symbol in part.symbols.items() if re.fullmatch(r"[\w.]+", symbol, re.ASCII)
    }
    labels = {name: re.sub(r"\W", "_", symbol) for name, symbol in plain.items()}
    symbols = _array("const Symbol", [*(_braces([quoted(name), labels[name]]) for name in plain), "{NULL}"])
    fields = [quoted(part.recipe.module), part.toolchain.identity["runtime_major"], symbols]
    return [
        *(f"extern char {labels[name]}[] __asm__({quoted(symbol)});" for name, symbol in plain.items()),
        f"static Part part{part.number} = {_braces(fields)};",
    ]


def _word(text: str, index: int) -> str:
    """As csrc/cxx/table.c reads an argument that has this text."""
    if text in DTYPES:
        code, bits, lanes = DTYPES[text]
        return _braces(["DTYPE", code | bits << 8 | lanes << 16])
    if is_int64(text):
        return _braces(["INTEGER", integer(int(text))])
    if re.fullmatch(r"-?[0-9.]+(e[+-][0-9]+)?", text) and text.count(".") <= 1 and text.strip("-."):
        real = float(text)
        if repr(real) == text and real.is_integer() and abs(real) < 2**63:
            return _braces(["INTEGER", int(real)])
        if repr(real) == text:
            return _braces(["REAL", integer(*struct.unpack("q", struct.pack("d", real)))])
    return _braces(["TERM", index])


class _Table:
    def __init__(self, function: Function, prefix: str, archs: list[str]) -> None:
        self.function, self.prefix, self.archs = function, prefix, archs
        self.facts = {name: index for index, name in enumerate(function.facts)}
        texts = {
            *(macro_text(name) for fact in function.facts.values() for name in getattr(fact, "names", ())),
            *(macro_text(value) for row in function.rows for value in row.when.values()),
            *(value for row in function.rows for part in row.parts for _, value in part.recipe.variant),
        }
        in_order = sorted(texts, key=lambda text: text.zfill(20 * text.isdigit()))
        self.terms = {text: index for index, text in enumerate(in_order)}

    def lines(self) -> list[str]:
        function = self.function
        terms = (_braces([quoted(text), _word(text, index)]) for text, index in self.terms.items())
        kinds = "".join(f"\\{ord(letter):03o}" for letter in function.signature)
        rows = (
            _braces(
                [
                    self.archs.index(row.parts[0].recipe.arch),
                    self._tests((name, macro_text(value)) for name, value in row.when.items()),
                    _bits(self.facts[name] for name in row.same),
                    _array("Variant", map(self._variant, row.parts)),
                    len(row.parts),
                ]
            )
            for row in function.rows
        )
        fields = {
            "name": quoted(function.name),
            "export": quoted(function.export),
            "kinds": f'"{kinds}"',
            "parameters": _array("const char* const", map(quoted, function.parameters)),
            "count": len(function.parameters),
            "choosing_count": function.choosing_count,
            "tensors": _bits(i for i, kind in enumerate(function.signature[1:]) if kind in _TENSORS),
            "facts": _array("const Fact", (self._fact(*pair) for pair in function.facts.items())),
            "terms": f"{self.prefix}_terms",
            "rows": _array("const Row", rows),
            "fact_count": len(self.facts),
            "term_count": len(self.terms),
            "row_count": len(function.rows),
        }
        return [
            f"static const Term {self.prefix}_terms[] = {_braces([*terms, '{NULL}'])};",
            f"static const Function {self.prefix} = {{",
            *(f"  .{field} = {value}," for field, value in fields.items()),
            "};",
        ]

    def _variant(self, part: Part) -> str:
        macros = (pair for pair in part.recipe.variant if pair[0] in self.facts)
        return _braces([self._tests(macros), f"&part{part.number}"])

    def _tests(self, pairs: Iterable[tuple[str, str]]) -> str:
        tests = (f"{{{self.facts[name]}, {self.prefix}_terms + {self.terms[text]}}}" for name, text in pairs)
        return _array("const Test", [*tests, "{0}"])

    def _position(self, argument: str, kinds: str | None = None) -> int:
        """`kinds` are the letters that it may have, when it is given."""
        position = self.function.parameters.index(argument)
        kind = self.function.signature[position + 1]
        if kinds and kind not in [*kinds, *map(signatures.or_none, kinds)]:
            raise Error(f"cannot export {self.function.name}: a fact of its table does not suit {argument}")
        return position

    def _fact(self, name: str, fact: table.Fact) -> str:
        fields: dict[str, object]
        match fact:
            case table.Dtype(argument):
                fields = {"form": "DTYPE_OF", "argument": self._position(argument, _SINGLE_TENSORS)}
            case table.Size(argument, dim, round_up):
                fields = {"form": "SIZE_OF", "argument": self._position(argument, _SINGLE_TENSORS)}
                fields |= {"dim": int(dim), "round_up": int(round_up)}
            case table.Value(argument, names):
                fields = {"form": "VALUE_OF", "argument": self._position(argument, "bifsd")}
                fields["names"] = _array("const int", (self.terms[macro_text(each)] for each in names))
                fields["name_count"] = len(names)
            case table.Given(tensors, numbers):
                fields = {"form": "GIVEN", "tensors": _bits(map(self._position, tensors))}
                fields["numbers"] = _bits(self._position(number, "bif") for number in numbers)
            case table.Equals(argument, value):
                fields = {"form": "EQUALS", "argument": self._position(argument, "bif")}
                fields["value"] = integer(int(value))
            case table.Longer(argument, than, dim, times, least):
                fields = {"form": "LONGER", "argument": self._position(argument, _SINGLE_TENSORS)}
                fields |= {"than": self._position(than, _SINGLE_TENSORS), "dim": int(dim)}
                fields |= {"times": int(times), "least": int(least)}
            case _:
                raise Error(f"cannot export {self.function.name}: C++ cannot evaluate the fact {fact!r}")
        return _braces([quoted(name), *(f".{field} = {value}" for field, value in fields.items())])
