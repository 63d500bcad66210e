"""Reading a bundle: the folder of libraries that `jitops export` writes. docs/shipping.md has the format.

<bundle>/jitops-bundle.json                the index, which has each listing's digest
<bundle>/<arch>/<module>-<digest>.json     a listing of one module's libraries for one arch
<bundle>/<arch>/<module>-<digest>.so       a library
"""

import hashlib
import json
import os
import re
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jitops
from jitops.base import settings
from jitops.base.errors import NotBuiltError
from jitops.build import bundle_sources
from jitops.build.inputs import digest_of, remove_checksum
from jitops.build.recipe import Recipe, Variant, describe_module, describe_variant

FORMAT = 1
INDEX = "jitops-bundle.json"
_ATTEMPTS = 8
_SHOWN = 12

Index = dict[str, dict[str, str]]  # by module and then by arch, the digest of a listing
Result = TypeVar("Result")


class Unfit(NotBuiltError):
    """A bundle cannot give a library."""


class Damaged(Unfit):
    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem}: export or install the bundle again")


class Foreign(Unfit):
    """A later jitops wrote it."""


class Library(NamedTuple):
    folder: str  # the bundle's
    module: str
    arch: str
    facts: dict[str, Any]
    sources: bundle_sources.Description

    @property
    def name(self) -> str:
        """Within the bundle. It changes with the content, since dlopen goes by name first."""
        return file_name(self.module, self.arch, self.facts["sha256"], ".so")

    @property
    def path(self) -> str:
        return os.path.join(self.folder, self.name)

    @property
    def variant(self) -> Variant:
        return tuple(self.facts["variant"].items())

    def __str__(self) -> str:
        return f"{describe_module(self.module, self.variant)} for {self.arch}"

    def verify(self) -> None:
        """A library that is cut short would kill the process that maps it."""
        content, size = _read(self.path), self.facts["bytes"]
        if len(content) != size:
            raise Damaged(f"{self.path} is damaged, with {len(content):,} bytes in place of {size:,}")
        if hashlib.sha256(content).hexdigest() != self.facts["sha256"]:
            raise Damaged(f"{self.path} is damaged, or was changed after it was exported")


def file_name(module: str, arch: str, digest: str, suffix: str) -> str:
    return f"{arch}/{module}-{digest[:16]}{suffix}"


def index_of(folder: str) -> Index:
    """Empty if nothing has been exported there. Raises Damaged or Foreign."""
    if not os.path.lexists(path := os.path.join(folder, INDEX)):
        return {}
    found = _parse(path)
    if not isinstance(found.get("format"), int):
        raise Damaged(f"{path} is damaged")
    if found["format"] != FORMAT:
        raise Foreign(
            f"the bundle in {folder} has format {found['format']}, and jitops {jitops.__version__} reads "
            f"format {FORMAT}: upgrade jitops"
        )
    if not remove_checksum(found):
        raise Damaged(f"{path} is damaged")
    modules: Index = found["modules"]
    return modules


def libraries(folder: str, module: str, arch: str, digest: str) -> list[Library]:
    """Those of one listing, the newest runtime's first. Raises Damaged."""
    listing = _parse(path := os.path.join(folder, file_name(module, arch, digest, ".json")))
    if digest_of(listing) != digest:
        raise Damaged(f"{path} is damaged")
    sources = listing["sources"]
    return [Library(folder, module, arch, facts, sources[facts["sources"]]) for facts in listing["libraries"]]


def libraries_of(folder: str, module: str) -> list[Library]:
    """For every arch. Raises Unfit."""
    while True:
        digests = _listed(folder, index := index_of(folder), module)
        try:
            return [each for arch in digests for each in libraries(folder, module, arch, digests[arch])]
        except Damaged:
            if index_of(folder) == index:  # or else an export has replaced the listing
                raise


def has_module(folder: str, module: str, arch: str) -> bool:
    try:
        return arch in index_of(folder).get(module, ())
    except Unfit:
        return False


def find(folder: str, recipe: Recipe, use: Callable[[Library], Result], misfits: list[str]) -> Result | None:
    """What `use` makes of the recipe's library, if the bundle has a sound one of today's sources.

    `use` may refuse one by raising Unfit. Each reason for None is added to `misfits`.
    """
    seen, problems = None, list[Unfit]()
    for _ in range(_ATTEMPTS):
        try:
            # An export removes the files that it replaces, so a failure counts only under the same index.
            if (index := index_of(folder)) == seen:
                break
            seen, problems = index, []
            for library in _candidates(folder, index, recipe):
                try:
                    _require_current(library, recipe)
                    library.verify()
                    return use(library)
                except Unfit as problem:
                    problems.append(problem)
        except Unfit as problem:
            problems = [problem]
    for each in problems:
        misfits.append(str(each))
        if isinstance(each, Damaged | Foreign) and bundle_sources.are_present(recipe):
            warnings.warn(f"jitops: {recipe} is not taken from its bundle: {each}", RuntimeWarning, 1)
    return None


def _listed(folder: str, index: Index, module: str) -> dict[str, str]:
    """The digest of each of a module's listings, by arch. Raises Unfit."""
    if not index:
        raise Unfit(f"there is no bundle in {folder}: `jitops export` writes one")
    if module not in index:
        raise Unfit(f"the bundle in {folder} has no module {module!r}, only {', '.join(index)}")
    return index[module]


def _candidates(folder: str, index: Index, recipe: Recipe) -> list[Library]:
    module, arch, machine = recipe.module, recipe.arch, os.uname().machine
    if arch not in (digests := _listed(folder, index, module)):
        raise Unfit(f"the bundle in {folder} has {module} only for {', '.join(digests)}, not for {arch}")
    of_arch = libraries(folder, module, arch, digests[arch])
    if not (same := [library for library in of_arch if library.facts["variant"] == dict(recipe.variant)]):
        others = list(dict.fromkeys(describe_variant(library.variant) or "no macro" for library in of_arch))
        shown = "; ".join(others[:_SHOWN]) + "; ..." * (len(others) > _SHOWN)
        raise Unfit(f"the bundle in {folder} has {module} for {arch} only with {shown}")
    if not (fitting := [library for library in same if library.facts["machine"] == machine]):
        raise Unfit(f"{same[0].path} is for {same[0].facts['machine']} processors, not for {machine}")
    return fitting


def _require_current(library: Library, recipe: Recipe) -> None:
    # Within one ABI version the launcher gains services, and a library would call one that this one lacks.
    if _release(made_by := library.facts["jitops"]) > _release(jitops.__version__):
        raise Foreign(
            f"{library.path} needs jitops {made_by}, and this is {jitops.__version__}: upgrade jitops"
        )
    if settings.debug() and bundle_sources.are_present(recipe):
        raise Unfit("JITOPS_DEBUG is set, and a bundle's libraries are not built for it")
    if change := bundle_sources.change(library.sources, recipe):
        raise Unfit(f"the bundle in {library.folder} was exported from other sources: {change}")


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def _parse(path: str) -> dict[str, Any]:
    try:
        found = json.loads(_read(path))
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, dict):
        raise Damaged(f"{path} is damaged")
    return found


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as stream:
            return stream.read()
    except FileNotFoundError:
        raise Damaged(f"{path} is missing") from None
    except OSError as error:
        raise Unfit(f"cannot read {path}: {error.strerror}") from None
