"""JITOPS_RECORD's file: a line of JSON for each library that some process has used.

A line stands alone. It holds what its module was told, so that replaying it runs none of the user's code, and
works for a module that a function or a script declared. A shipped module goes by its name.
"""

import contextlib
import fcntl
import json
import os
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, BinaryIO, NamedTuple

from jitops.base import archs, paths
from jitops.build.recipe import Source, Variant
from jitops.loader.declaration import Declaration, check_module_name

FORMAT = 1
# A lock's holder may be stopped. After this long a line is appended anyway, and at worst is there twice.
_PATIENCE_SECONDS = 5.0


class Line(NamedTuple):
    module: str
    variant: Variant
    arch: str
    declaration: Declaration | None  # None for a shipped module


class _Seen:
    """What this process has read of a file, so that it reads each line once."""

    def __init__(self) -> None:
        self.lines: set[bytes] = set()
        self.last, self.end = b"", 0

    def catch_up(self, stream: BinaryIO) -> None:
        stream.seek(self.end - len(self.last))
        if stream.read(len(self.last)) != self.last:  # the file was emptied or replaced
            self.lines, self.last = set(), b""
            stream.seek(0)
        for self.last in stream:
            self.lines.add(self.last.strip().removeprefix(b"\xef\xbb\xbf"))
        self.end = stream.tell()


_seen: dict[str, _Seen] = {}
_unwritable: set[str] = set()


def append(file: str, declaration: Declaration, variant: Variant, arch: str) -> None:
    """Failing to is a warning, and the call goes on."""
    if not declaration.sources:
        return  # there is nothing to build it from
    fields: dict[str, Any] = {
        "format": FORMAT,
        "module": declaration.name,
        "variant": dict(variant),
        "arch": arch,
    }
    if not paths.is_in_package(declaration.declared_in):
        fields |= {"declaration": _describe(declaration), "recorded_in": os.path.dirname(file)}
    line = json.dumps(fields).encode()
    try:
        os.makedirs(os.path.dirname(file), exist_ok=True)
        with open(file, "a+b") as stream:
            _lock(stream)
            (seen := _seen.setdefault(file, _Seen())).catch_up(stream)
            if line not in seen.lines:
                is_cut_off = seen.last and not seen.last.endswith(b"\n")
                stream.write(b"\n" * bool(is_cut_off) + line + b"\n")
    except OSError as error:
        if file not in _unwritable:
            _unwritable.add(file)
            message = f"jitops: cannot append to {file}, which JITOPS_RECORD names: {error.strerror or error}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)


def parse(text: str, folder: str) -> Line:
    """`folder` is where the file is now. Raises ValueError, with what is wrong with the line."""
    try:
        fields = json.loads(text)
        version = int(fields["format"])
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        raise ValueError("it is cut off, or is not a line that JITOPS_RECORD wrote") from None
    if version != FORMAT:
        raise ValueError(f"its format is {version}, and this jitops reads {FORMAT}: upgrade jitops")
    try:
        name, variant = check_module_name(fields["module"]), dict(fields["variant"])
        declaration = None
        if told := fields.get("declaration"):
            moves = _moves(fields["recorded_in"], folder, told)
            declaration = _declare(name, variant, told, moves)
        pairs = tuple((macro, str(value)) for macro, value in variant.items())
        return Line(name, pairs, archs.canonical(fields["arch"]), declaration)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"it is damaged: {'it has no ' * isinstance(error, KeyError)}{error}") from None


def _lock(stream: BinaryIO) -> None:
    """Until the stream is closed. Where locking fails, everyone may append."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    with contextlib.suppress(OSError):
        while time.monotonic() < deadline:
            with contextlib.suppress(BlockingIOError):
                return fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(0.002)


def _describe(declaration: Declaration) -> dict[str, Any]:
    def source(given: Source) -> object:
        if given.text is None:
            return given.path
        return {"name": given.name, "text": given.text.decode(errors="surrogateescape")}

    return {
        "declared_in": declaration.declared_in,
        "sources": _grouped((selector, source(given)) for selector, given in declaration.sources),
        "code_objects": _grouped(
            (selector, [name, source(given)]) for selector, (name, given) in declaration.code_objects
        ),
        "include_dirs": declaration.include_dirs,
        "depends": [given.path for given in declaration.depends],
        "defines": dict(declaration.defines),
        "flags": _grouped(declaration.flags),
        "link_flags": _grouped(declaration.link_flags),
        "archs": declaration.supported,
    }


def _grouped(items: Iterable[tuple[str, object]]) -> dict[str, list[object]]:
    groups: dict[str, list[object]] = {}
    for selector, item in items:
        groups.setdefault(selector, []).append(item)
    return groups


def _declare(
    name: str, variant: Mapping[str, str], told: Mapping[str, Any], moved: Callable[[str], str]
) -> Declaration:
    def source(given: Any) -> Any:
        if isinstance(given, str):
            return moved(given)
        return Source(None, os.path.basename(given["name"]), given["text"].encode(errors="surrogateescape"))

    return Declaration(
        name,
        sources={selector: list(map(source, listed)) for selector, listed in told["sources"].items()},
        include_dirs=list(map(moved, told["include_dirs"])),
        depends=list(map(moved, told["depends"])),
        defines=told["defines"],
        flags=told["flags"],
        link_flags=told["link_flags"],
        supported=told["archs"],
        code_objects={
            selector: [(label, source(given)) for label, given in listed]
            for selector, listed in told["code_objects"].items()
        },
        variants=[variant],
        declared_in=moved(os.fspath(told["declared_in"])) if told["declared_in"] else None,
    )


def _moves(then: str, now: str, told: Mapping[str, Any]) -> Callable[[str], str]:
    """Gives a recorded path's place today, where the file has moved together with the module's tree."""
    files = [given for listed in told["sources"].values() for given in listed if isinstance(given, str)]
    anchor = files[0] if files else told["declared_in"] or os.sep
    old = os.path.commonpath([then, anchor])
    new = os.path.normpath(os.path.join(now, os.path.relpath(old, then)))
    old, new = old.rstrip("/"), new.rstrip("/")

    def moved(path: str) -> str:
        there = new + path.removeprefix(old)
        return there if f"{path}/".startswith(f"{old}/") and os.path.exists(there) else path

    return moved if moved(anchor) != anchor else str
