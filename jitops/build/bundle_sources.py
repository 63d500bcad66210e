"""What a bundle's library was built from, told without a path or anything else of the builder's machine.

A description has the recipe's arguments as lists of words. A word that holds a folder is kept as the text
before and after that folder, which is then a root named for the word's place, such as include_dirs.0. Files
have labels under those roots, as in inputs.py. Today's recipe says where each root is now.
"""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from jitops.base import paths
from jitops.base.errors import BuildError
from jitops.build import layout
from jitops.build.entry import Entry
from jitops.build.inputs import NOT_A_FILE, PROCESSOR, Files, Inputs
from jitops.build.recipe import Recipe, Source

Description = dict[str, Any]

_PATH_IN_WORD = r"""(?:^(?:-[A-Za-z]+)?|[=,@"](?:-[A-Za-z]+)?)(/[^,"]+)"""
_FOLDER_FLAGS = ("-I", "-L", "-isystem", "-iquote")  # their folders need not exist


def are_present(recipe: Recipe) -> bool:
    return any(not source.directory or os.path.isfile(source.path) for source in recipe.sources)


def change(description: Description, recipe: Recipe) -> str | None:
    """A sentence on how today's sources differ, if they do. A file that is not here is no difference."""
    if not recipe.sources:
        return None
    roots, present = {"jitops": paths.INCLUDE}, are_present(recipe)
    for argument, words in _words(recipe).items():
        found = _roots_in(argument, words, description["arguments"][argument])
        # Without sources nothing else could be built, and only a macro says that other code is meant.
        if found is None and (present or argument == "defines"):
            return f"the module's {argument} changed"
        roots |= found or {}
    if not present:
        return None
    files = Files(roots)
    for label, then in description["files"].items():
        # A header may have moved along the search path.
        moved = (os.path.join(folder, label.partition("/")[2]) for folder in recipe.include_dirs)
        if not os.path.isfile(path := files.path(label)):
            path = next(filter(os.path.isfile, moved), "")
        try:
            if path and _digest(_read(path)) != then:
                return f"{os.path.normpath(path)} changed"
        except OSError as error:
            return f"{os.path.normpath(path)} cannot be read: {error.strerror}"
    for label, names in description["absent"].items():
        for name in set(layout.names_in(folder := files.path(label))).intersection(names.split("/")):
            if os.path.isfile(path := os.path.join(folder, name)):
                return f"{os.path.normpath(path)} is new, and the compiler looks for it"
    return None


def describe(recipe: Recipe, built: Entry) -> Description:
    """For the cache entry of a recipe, whose files are still as they were compiled."""
    inputs, footprint = Inputs(recipe), built.footprint
    assert footprint
    if PROCESSOR in footprint.headers:
        raise BuildError(
            f"cannot export {recipe}: it is compiled for this machine's own processor, and could crash on "
            "another. Name a level such as -march=x86-64-v3 in place of `native`."
        )
    arguments: dict[str, list[Any]] = {}
    roots: dict[str, str] = {}
    files: dict[str, str] = {}
    for argument, words in _words(recipe).items():
        kept = arguments[argument] = list[Any](words)
        units = _units(recipe).get(argument)
        for place, word in enumerate(words):
            if not (parts := _split(argument, word, units[place] if units else None)):
                continue
            root, kept[place] = f"{argument}.{place}", [parts[0], parts[2]]
            roots[root] = parts[1]
            if units:
                state = built.manifest["inputs"]["files"][inputs.label_of(units[place])]
                files[f"{root}/{units[place].name}"] = _digest_if_still(units[place].path, state, recipe)
    labels = _Labels(inputs, roots)
    for label, state in (footprint.headers | footprint.others).items():
        if (
            label not in inputs.declared
            and state != NOT_A_FILE.state
            and (relative := labels.translate(label))
        ):
            files[relative] = _digest_if_still(inputs.path(label), state, recipe)
    absent = _absent(footprint.absent, labels, files)
    return {"arguments": arguments, "files": dict(sorted(files.items())), "absent": absent}


def _absent(tried: Mapping[str, str], labels: "_Labels", found: Iterable[str]) -> dict[str, str]:
    """For a folder, the files that would have been included if they had been in it, joined by "/"."""
    # clang stops at a missing folder. One that appears, as jitops does in site-packages, may be harmless.
    below: dict[str, list[str]] = {}
    for label in found:
        parts = label.split("/")[1:]
        for depth in range(1, len(parts)):
            below.setdefault("/".join(parts[:depth]), []).append("/".join(parts))
    absent: dict[str, set[str]] = {}
    for label, names in tried.items():
        for name in names.split("/") if (folder := labels.translate(label)) else ():
            root, _, rest = f"{folder}/{name}".partition("/")
            for path in (rest, *below.get(rest, ())):
                parent, _, last = f"{root}/{path}".rpartition("/")
                absent.setdefault(parent, set()).add(last)
    return {label: "/".join(sorted(names)) for label, names in sorted(absent.items())}


class _Labels:
    """From the cache's labels to a description's."""

    def __init__(self, inputs: Inputs, roots: Mapping[str, str]) -> None:
        self._inputs = inputs
        self._by_folder = {folder.rstrip("/"): root for root, folder in reversed(list(roots.items()))}
        # jitops' headers are part of the shipped ops' sources. To other modules they are a toolchain's.
        self._ours_count = inputs.recipe.has_shipped_sources
        self._ours = os.path.join(os.path.realpath(paths.INCLUDE), "")

    def translate(self, label: str) -> str | None:
        """None for what belongs to the builder's environment, such as a header found through CPATH."""
        root, slash, rest = label.partition("/")
        if root == "jitops":
            return label if self._ours_count else None
        if not self._ours_count and f"{os.path.realpath(self._inputs.path(label))}/".startswith(self._ours):
            return None
        if root in self._inputs.roots:
            return f"{self._by_folder[self._inputs.roots[root].rstrip('/')]}{slash}{rest}"
        above = [folder for folder in self._by_folder if folder and f"{label}/".startswith(f"{folder}/")]
        nearest = max(above, key=len, default=None)
        return nearest and f"{self._by_folder[nearest]}{label[len(nearest) :]}"


def _units(recipe: Recipe) -> dict[str, tuple[Source, ...]]:
    code_objects = tuple(source for _, source in recipe.code_objects)
    return {"sources": recipe.sources, "code_objects": code_objects, "depends": recipe.depends}


def _words(recipe: Recipe) -> dict[str, list[str]]:
    def word(source: Source) -> str:
        return source.path if source.text is None else f"{source.name} {_digest(source.text)}"

    return {
        "sources": list(map(word, recipe.sources)),
        "code_objects": [f"{name}={word(source)}" for name, source in recipe.code_objects],
        "depends": list(map(word, recipe.depends)),
        "include_dirs": list(recipe.include_dirs),
        # Not the variant's, so that variants share a description.
        "defines": [f"{name}={value}" for name, value in sorted(set(recipe.defines) - set(recipe.variant))],
        "flags": list(recipe.flags),
        "link_flags": list(recipe.link_flags),
    }


def _split(argument: str, word: str, unit: Source | None) -> tuple[str, str, str] | None:
    """What comes before the folder that a word names, that folder, and what comes after it."""
    if unit:
        before = word.removesuffix(unit.path)
        return (before, unit.directory, f"/{unit.name}") if unit.directory else None
    if argument == "include_dirs":
        return "", word, ""
    for match in re.finditer(_PATH_IN_WORD, word):
        if word[: match.start(1)] in _FOLDER_FLAGS:
            return word[: match.start(1)], word[match.start(1) :], ""
        if os.path.exists(match[1]):  # other text may look like a path
            folder = match[1] if os.path.isdir(match[1]) else match[1].rpartition("/")[0]
            return word[: match.start(1)], folder, word[match.start(1) + len(folder) :]
    return None


def _roots_in(argument: str, words: list[str], kept: Iterable[Any]) -> dict[str, str] | None:
    """None if the words differ in more than their folders."""
    roots = {}
    if len(words) != len(kept := list(kept)):
        return None
    for place, (word, then) in enumerate(zip(words, kept, strict=True)):
        if isinstance(then, str):
            if word != then:
                return None
        elif word.startswith(f"{then[0]}/") and word.endswith(then[1]):
            roots[f"{argument}.{place}"] = word.removeprefix(then[0]).removesuffix(then[1])
        else:
            return None
    return roots


def _digest_if_still(path: str, state: str, recipe: Recipe) -> str:
    if hashlib.sha256(content := _read(path)).hexdigest() != state:
        raise BuildError(f"cannot export {recipe}: {path} has changed since it was compiled")
    return _digest(content)


def _digest(content: bytes) -> str:
    """A checkout may change the line endings of any file that has no zero byte."""
    return hashlib.sha256(content if b"\0" in content else content.replace(b"\r\n", b"\n")).hexdigest()


def _read(path: str) -> bytes:
    with open(path, "rb") as stream:
        return stream.read()
