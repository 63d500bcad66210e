"""Names and values as C and C++ spell them. Users' text never becomes code."""

import re
from collections.abc import Iterable, Sequence

from jitops.loader import element_types

DTYPES = element_types._BY_NAME

_KEYWORDS = """alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t
char32_t class compl concept const consteval constexpr constinit const_cast continue co_await co_return
co_yield decltype default delete do double dynamic_cast else enum explicit export extern false float for
friend goto if inline int long mutable namespace new noexcept not not_eq nullptr operator or or_eq private
protected public register reinterpret_cast requires return short signed sizeof static static_assert
static_cast struct switch template this thread_local throw true try typedef typeid typename typeof union
unsigned using virtual void volatile wchar_t while xor xor_eq"""
_MACROS = "assert errno linux offsetof stderr stdin stdout unix EOF NULL"
_THE_HEADERS = "context Context DType Device Error List MutView Result Status Tensor View"
_AROUND_IT = "int64_t jitops main nothrow std"
_RESERVED = frozenset(" ".join([_KEYWORDS, _MACROS, _THE_HEADERS, _AROUND_IT]).split())


def identifier(text: str) -> str:
    name = re.sub(r"\W", "_", text, flags=re.ASCII)
    name = name if re.match(r"[A-Za-z_]", name) else f"_{name}"
    return f"{name}_" if name in _RESERVED else name


def identifiers(texts: Iterable[str]) -> list[str]:
    """All different."""
    found: dict[str, None] = {}
    for name in map(identifier, texts):
        while name in found:
            name += "_"
        found[name] = None
    return list(found)


def quoted(text: str) -> str:
    # A question mark might start a trigraph.
    escaped = re.sub(
        rb'[^ -~]|["\\?]', lambda found: b"\\%03o" % found[0][0], text.encode(errors="surrogateescape")
    )
    return f'"{escaped.decode()}"'


def comment(text: str) -> list[str]:
    """A backslash at the end of a line would take the next line into the comment."""
    lines = re.sub(r"[^ -~\n]", "?", text).splitlines()
    return [f"// {line}".rstrip(" \\") + "." * line.rstrip().endswith("??/") for line in lines]


def is_int64(text: str) -> bool:
    return bool(re.fullmatch(r"0|-?[1-9][0-9]{0,18}", text)) and -(2**63) <= int(text) < 2**63


def integer(value: int) -> str:
    return "INT64_MIN" if value == -(2**63) else str(value)


def kind_of_macro(values: Sequence[str]) -> str:
    """The letter of a parameter that can take each of these."""
    return "i" if all(map(is_int64, values)) else "d" if all(value in DTYPES for value in values) else "s"
