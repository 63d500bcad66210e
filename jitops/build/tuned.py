"""The stored results of tuning. A cache and a bundle keep them in the same place: see layout.py.

A question is an op, a card, a key and the candidates. Its folder has a result for each version of the code.
"""

import contextlib
import json
import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

from jitops.base import limits
from jitops.base.errors import Error
from jitops.build import entry, inventory, layout
from jitops.build.inputs import (
    Files,
    Inputs,
    description_key,
    digest_of,
    read,
    remove_checksum,
    with_checksum,
)
from jitops.build.recipe import Recipe, Variant

FORMAT = 1
_NAME = re.compile(r"[0-9a-f]{16}\.json")


class Question(NamedTuple):
    module: str
    arch: str
    op: str
    card: str
    key: str
    candidates: tuple[Variant, ...]

    @property
    def name(self) -> str:
        """With the format in it, so that no version overwrites another's result."""
        unordered = self._replace(candidates=tuple(sorted(self.candidates)))
        return f"{self.module}-{digest_of([FORMAT, *unordered])[:32]}"


class Result(NamedTuple):
    path: str
    module: str
    arch: str
    size: int
    facts: dict[str, Any]  # empty if the file is damaged or foreign
    foreign: bool = False  # of a format that this version of jitops does not know, and so must leave alone

    @property
    def ranking(self) -> list[Variant]:
        """The candidates that ran, fastest first."""
        return [tuple(timing["variant"].items()) for timing in self.facts["timings"]]

    @property
    def winner(self) -> Variant:
        return self.ranking[0]

    def is_for(self, today: Inputs) -> bool:
        """Whether the winner's recipe would compile the code that was timed, with whichever compiler."""
        return self.facts["code"]["inputs"] == today.key and self.files_hold(today)

    def files_hold(self, files: Files) -> bool:
        recorded = self.facts["code"]["files"].items()
        return all(files.state(label, limits.OBJECT_BYTES) == state for label, state in recorded)

    def is_for_library(self, path: str) -> bool:
        """For a library of a bundle, whose sources may be absent."""
        return bool(self.facts["code"]["library"] == read(path).state)


def files_for(recipes: Iterable[Recipe], roots: Iterable[str]) -> dict[str, str]:
    """For a bundle of these libraries: the results in `roots` whose winner is one of them, as it is today.

    Each key is a path within the bundle, such as sm_90/tuned/gemm-DIGEST/DIGEST.json, and its value is the
    file to copy there. Whatever result a bundle holds is taken to be for the bundle's own libraries.
    """
    wanted: dict[tuple[str, str, Variant], list[Recipe]] = {}
    for recipe in recipes:
        wanted.setdefault((recipe.module, recipe.arch, recipe.variant), []).append(recipe)
    found: dict[str, str] = {}
    inputs_of = cache(Inputs)
    for root in roots:
        for result in (result for result in results_in(root) if result.facts):
            with contextlib.suppress(Error):
                winners = wanted.get((result.module, result.arch, result.winner), ())
                if any(result.is_for(inputs_of(recipe)) for recipe in winners):
                    found.setdefault(os.path.relpath(result.path, root), result.path)
    return found


def results_in(root: str) -> Iterator[Result]:
    for arch in inventory.archs_in(root):
        for name in inventory.subdirectories(layout.tuned(root, arch)):
            if match := layout.KEY.fullmatch(name):
                yield from _in_folder(layout.tuned(root, arch, name), match[1], arch)


def answers(root: str, question: Question) -> list[Result]:
    """The sound ones, for any version of the code. Partial ones come last."""
    found = _in_folder(layout.tuned(root, question.arch, question.name), question.module, question.arch)
    sound = (result for result in found if result.facts and result.winner in question.candidates)
    return sorted(sound, key=lambda result: result.facts["partial"])


def store(
    root: str,
    question: Question,
    seconds: Mapping[Variant, float],
    winner: Recipe,
    library: str,
    is_partial: bool,
) -> None:
    """`library` is the winner's path. A partial result lacks some unbuilt candidates. Raises OSError."""
    from jitops.build import publish, sharing  # which a hit does not need

    code = _code_of(library)
    facts = {
        "format": FORMAT,
        **{name: value for name, value in question._asdict().items() if name != "candidates"},
        "timings": [
            {"variant": dict(variant), "microseconds": round(seconds[variant] * 1e6, 3)}
            for variant in sorted(seconds, key=seconds.__getitem__)
        ],
        "partial": is_partial,
        "tuned": int(time.time()),
        "code": code,
        # For commands that do not know the module's declaration.
        "roots": Inputs(winner).roots if code["inputs"] else {},
        "declared_in": winner.declared_in,
    }
    folder, name = layout.tuned(root, question.arch, question.name), f"{digest_of(code)[:16]}.json"
    private = publish.private_directory(root, question.arch)
    try:
        text = json.dumps(with_checksum(facts), indent=1)
        sharing.write(os.path.join(private, name), text.encode())
        sharing.make_directory(root, folder)
        os.replace(os.path.join(private, name), os.path.join(folder, name))
    finally:
        shutil.rmtree(private, ignore_errors=True)


def count_text(count: int) -> str:
    return f"{count} tuning {'result' if count == 1 else 'results'}"


def _code_of(library: str) -> dict[str, Any]:
    """What tells this library's code from any other."""
    digest = read(library).state
    try:
        manifest = entry.read(os.path.dirname(library)).manifest
    except (entry.DamagedEntry, entry.ForeignEntry):  # it is a bundle's
        return {"inputs": None, "files": {library: digest}, "library": digest}
    declared = manifest["inputs"]["files"].items()
    files = {label: state for label, state in declared if label.partition("/")[0] in manifest["roots"]}
    return {
        "inputs": description_key(manifest["module"], manifest["inputs"]),
        "files": files | manifest["footprint"]["headers"],
        "library": digest,
    }


def _in_folder(folder: str, module: str, arch: str) -> Iterator[Result]:
    for name in filter(_NAME.fullmatch, layout.names_in(folder)):
        path = os.path.join(folder, name)
        try:
            with open(path, "rb") as stream:
                content = stream.read()
            facts = json.loads(content)
            is_foreign = isinstance(facts["format"], int) and facts["format"] != FORMAT
            is_sound = facts["format"] == FORMAT and remove_checksum(facts)
        except OSError:
            continue
        except (ValueError, LookupError, TypeError):
            is_foreign = is_sound = False
        yield Result(path, module, arch, len(content), facts if is_sound else {}, is_foreign)
