"""What compilers say of their own work: the tracer's notes, depfiles, and the search path of -v."""

import os
import re
from importlib import util
from pathlib import Path
from typing import NamedTuple

from jitops.base import settings
from jitops.build.inputs import Stamp
from jitops.build.toolchains import COMPILER_LAUNCHERS

# The kinds of notes in csrc/tracer/tracer.c.
PROGRAM, WRITTEN, TOO_LARGE = "x", "w", "l"
HEADER, NO_HEADER, OTHER_FILE, NO_OTHER_FILE = "h", "H", "f", "F"


class Note(NamedTuple):
    kind: str
    path: str
    stamp: Stamp  # of the file when it was opened


class SearchPath(NamedTuple):
    searched: list[str]
    ignored: list[str]  # as missing, or as duplicates


def tracer() -> str | None:
    """The path of the library that setup.py makes of csrc/tracer."""
    spec = util.find_spec("jitops._tracer")
    return spec.origin if spec else None


def variables(workspace: Path, largest_file: int) -> dict[str, str]:
    """What a command in a workspace needs to be traced, but for its own JITOPS_TRACE and its unit."""
    if not (path := tracer()):
        return {}
    if re.search(r"[\s:$]", path):  # which LD_PRELOAD cannot spell
        (workspace / "tracer.so").symlink_to(path)
        path = "./tracer.so"
    launchers = [*COMPILER_LAUNCHERS, *map(os.path.basename, settings.compiler_launcher()[:1])]
    return {
        # Last, since it passes no call on to a later library.
        "LD_PRELOAD": f"{settings.variable('LD_PRELOAD')} {path}".strip(),
        "JITOPS_TRACE_SKIP": f"/{'/'.join(launchers)}/",
        "JITOPS_TRACE_LARGEST": str(largest_file),
    }


def notes(trace: Path) -> list[Note]:
    """Each note once."""
    fields = (text.split(" ", 4) for text in dict.fromkeys(_text(trace).split("\0")[:-1]))
    return [
        Note(kind, path, (int(ctime), int(mtime), int(inode))) for kind, ctime, mtime, inode, path in fields
    ]


def dependencies(depfile: Path) -> list[str]:
    # Only the first rule: -MP adds one for each header.
    rule = _text(depfile).replace("\\\n", " ").partition(":")[2].partition("\n")[0]
    words = re.findall(r"(?:\\[ \t]|[^ \t])+", rule)
    return [re.sub(r"\\([ \t#:])|\$(\$)", r"\1\2", word) for word in words]


def search_path(report: Path) -> SearchPath:
    text = _text(report)
    lists = re.findall(r'^#include "\.\.\." search starts here:$(.*?)^End of search list', text, re.M | re.S)
    return SearchPath(
        re.findall(r"^ (.*)", "".join(lists), re.MULTILINE),
        re.findall(r'^ignoring \w+ directory "(.*)"$', text, re.MULTILINE),
    )


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except FileNotFoundError:
        return ""
