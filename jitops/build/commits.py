"""Which commits use which entries. Each use is an empty file, so recording one needs no lock."""

import contextlib
import os
from functools import cache

from jitops.base import settings
from jitops.base.errors import ToolchainError
from jitops.build import layout, toolchains
from jitops.build.entry import Entry
from jitops.build.recipe import Recipe

STAMP = ".jitops-commit"


def of(directory: str) -> str | None:
    """The commit of the checkout or stamped package that holds a directory."""
    # Above site-packages, a repository is the one that holds the environment, not the package's.
    while os.path.basename(directory) not in ("", "site-packages", "dist-packages"):
        if os.path.exists(git_directory := os.path.join(directory, ".git")):
            return _head(git_directory)
        with contextlib.suppress(OSError):
            return _checked(_line_of(os.path.join(directory, STAMP)))
        directory = os.path.dirname(directory)
    return None


def resolve(revision: str, *git_options: str) -> str | None:
    command = ("git", *git_options, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    try:
        return _checked(toolchains.run_all(command)[0].rpartition("\n")[2])
    except ToolchainError:
        return None


@cache
def _head(git_directory: str) -> str | None:
    # Running git would be a tenth of a hit. It is needed only for a worktree, or a branch that is packed.
    with contextlib.suppress(OSError):
        head = _line_of(os.path.join(git_directory, "HEAD"))
        if head.startswith("ref: "):
            head = _line_of(os.path.join(git_directory, head.removeprefix("ref: ")))
        if commit := _checked(head):
            return commit
    return resolve("HEAD", f"--git-dir={git_directory}")


def _line_of(path: str) -> str:
    with open(path, errors="surrogateescape") as stream:
        return stream.readline().strip()


def _checked(text: str) -> str | None:
    digits = text.strip()
    return digits if 40 <= len(digits) <= 64 and set(digits) <= set("0123456789abcdef") else None


def record_path(entry_directory: str, commit: str) -> str:
    cache, arch, key, name = layout.split(entry_directory)
    return layout.housekeeping(cache, arch, "commits", commit, f"{key}+{name}")


def note(entry: Entry, recipe: Recipe) -> None:
    """Records that the current commit uses an entry. Failing to is never an error."""
    if (own := layout.split(entry.directory)[0]) != settings.cache_dir_or_none():
        return  # prebuilt caches are never written
    directory = recipe.sources[0].directory or os.path.dirname(recipe.declared_in or "")
    if commit := of(os.path.normpath(directory)) if directory else None:
        path = record_path(entry.directory, commit)
        if not os.path.exists(path):
            from jitops.build import sharing

            with contextlib.suppress(OSError):
                sharing.make_directory(own, os.path.dirname(path))
                sharing.write(path, b"")


def users(cache: str, arch: str) -> dict[str, list[str]]:
    """The commits that use each entry, by its directory."""
    found: dict[str, list[str]] = {}
    for commit in layout.names_in(layout.housekeeping(cache, arch, "commits")):
        for record in layout.names_in(layout.housekeeping(cache, arch, "commits", commit)):
            found.setdefault(os.path.join(cache, arch, *record.split("+")), []).append(commit)
    return found
