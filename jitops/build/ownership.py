"""Whose file a path is. A footprint names the user's, and the toolchain's version stands for its own."""

import os
import re
from collections.abc import Iterable

from jitops.build import commands, tracing
from jitops.build.workspace import Workspace

# Compilers search it by default, but it belongs to none of them.
LOCAL_HEADERS = "/usr/local/include/"

# What any program may read as it runs.
_SYSTEM = re.compile(r"/(proc|sys|dev(?!/shm)|usr/(lib\d*|share)/([\w-]+/)?(gconv|locale|zoneinfo))/|/etc/$")
# The folders of an install prefix.
_INSTALLED = re.compile(r"(s?bin|lib(32|64|exec)?|share|etc|include|nvvm|targets|\w+(-\w+)?-linux[-\w]*)/")
# What a wrapper that is written in Python reads as it starts.
_PYTHONS = re.compile(r"\.(_?pth|pyc)$|/pyvenv\.cfg$|/pybuilddir\.txt$")


class Ownership:
    def __init__(self, workspace: Workspace, programs: Iterable[str]) -> None:
        """`programs` are the paths of those that ran."""
        self._workspace, recipe = workspace, workspace.inputs.recipe
        self._prefix = f"{workspace.directory}/"
        self.search_path, chosen = (
            tracing.search_path(workspace.directory / report) for report in commands.SEARCH_REPORTS
        )
        self.chosen = chosen  # the part that flags, variables and wrappers add
        words = [*recipe.flags, *recipe.link_flags, *workspace.toolchain.host[1:]]
        self.named = {path for word in words for path in re.findall(r"(?:^|^-\w+?|[=,@])(/[^,]*)", word)}
        self._installs = {"/", *(re.sub(r"(?s)(.*/)(s?bin|libexec)/.*", r"\1", path) for path in programs)}

        # What -nostdinc removes is the compiler's own. So is /usr/include, though a flag names it again.
        everywhere = self.search_path
        own = {*everywhere.searched, *everywhere.ignored} - {*chosen.searched, *chosen.ignored}
        own |= {*commands.toolkit_directories(workspace.toolchain)}
        toolkit = tuple(map(_as_prefix, commands.toolkit_directories(workspace.toolchain)))
        repeated = {*everywhere.ignored} - {*chosen.ignored}
        real = {os.path.realpath(workspace.directory / path) for path in own | repeated}
        # For HIP, clang searches some of its own folders even under -nostdinc.
        real |= {
            path for path in chosen.searched if re.search(r"/clang/[\d.]+(/include/cuda_wrappers)?$", path)
        }
        users = (_as_prefix(path) for path in chosen.searched if os.path.isabs(path))
        # The innermost folder decides, as for -I/usr/include/eigen3.
        self._is_users = {path: True for path in users if not path.startswith(toolkit)}
        self._is_users |= {_as_prefix(path): False for path in {*filter(os.path.isabs, own), *real}}
        self._is_users |= {LOCAL_HEADERS: True, _as_prefix(str(workspace.directory.parent)): False, "/": True}
        self._verdicts: dict[str, bool] = {}

    def label(self, path: str) -> str | None:
        """For a header, or a directory if it ends in "/". None unless it is the user's."""
        path = path.removeprefix(self._prefix)
        while path.startswith("./"):
            path = path[2:].lstrip("/")
        if not path.startswith("/"):
            return path if path.partition("/")[0] in self._workspace.inputs.roots else None
        directory = path.rpartition("/")[0] or "/"
        if directory not in self._verdicts:
            self._verdicts[directory] = self._judge(_as_prefix(directory))
        return path if self._verdicts[directory] else None

    def other_label(self, path: str) -> str | None:
        """For a file that is no header. What came with a program is its own, unless a flag names it."""
        if not (label := self.label(path)) or _PYTHONS.search(label):
            return None
        plain = _as_prefix(label)
        if any(plain.startswith(top) and _INSTALLED.match(plain, len(top)) for top in self._installs):
            return (
                label
                if {label, os.path.dirname(label), _as_prefix(os.path.dirname(label))} & self.named
                else None
            )
        return label

    def _judge(self, directory: str) -> bool:
        innermost = max(filter(directory.startswith, self._is_users), key=len)
        return self._is_users[innermost] and not _SYSTEM.match(directory)


def _as_prefix(path: str) -> str:
    return os.path.join(os.path.normpath(path), "")
