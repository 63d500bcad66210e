"""Putting built libraries into a bundle, with their tuning results, beside those that it has already."""

import os
from collections.abc import Callable, Mapping, Sequence

import jitops
from jitops.base import settings
from jitops.build import bundle_folder, bundle_sources, lookup, messages, tuned
from jitops.build.bundle import Library
from jitops.build.entry import Entry
from jitops.build.inputs import digest_of, with_checksum
from jitops.build.recipe import Recipe

# Today's recipes for a library of an earlier export: none if its variant is gone, None if that is unknown.
RecipesOf = Callable[[Library], list[Recipe] | None]


def check(folder: str, recipes: Sequence[Recipe]) -> None:
    """Raises what can be told before anything is compiled."""
    if settings.debug():
        raise ValueError("unset JITOPS_DEBUG, or the bundle's users would run the debugging build")
    if os.path.lexists(folder) and not os.path.isdir(folder):
        raise ValueError(f"{folder} is not a folder")
    if os.path.realpath(folder) in map(os.path.realpath, lookup.all_caches()):
        raise ValueError(f"{folder} is a cache: export to a folder of its own, and pass that as prebuilt=")
    bundle_folder.contents(folder, [])
    seen: dict[object, Recipe] = {}
    for recipe in recipes:
        first = seen.setdefault((recipe.module, recipe.arch, frozenset(recipe.variant)), recipe)
        if _built_from(first) != _built_from(recipe):
            raise ValueError(
                f"two different modules give {recipe}, and a bundle tells libraries apart by name and "
                "variant: rename one, or export them to different folders"
            )


def export(folder: str, built: Mapping[Recipe, Entry], recipes_of: RecipesOf) -> list[Library]:
    """Returns the new libraries."""
    new: dict[object, Library] = {}
    files = {}
    for recipe, entry in built.items():
        library = _library(folder, recipe, entry)
        new[_slot(library)], files[library.name] = library, entry.library
    with bundle_folder.changing(folder):
        problems: list[str] = []
        old = {_slot(library): library for library in bundle_folder.contents(folder, problems)}
        for problem in problems:
            messages.say(f"{problem}, so the bundle forgets the libraries that it named")
        # The same sources make the same code, whichever compiler built the library that was timed.
        twins = {
            slot: old[slot] for slot in old.keys() & new.keys() if old[slot].sources == new[slot].sources
        }
        results = _add_tuning(new, twins, list(built))
        superseded = {digest_of(old[slot].sources) for slot in (old.keys() & new.keys()) - twins.keys()}
        modules, kept = {recipe.module for recipe in built}, []
        for library in (library for slot, library in old.items() if slot not in new):
            if library.module in modules and _is_outdated(library, recipes_of(library), superseded):
                messages.say(f"removing {library}, which today's sources would not make")
            else:
                kept.append(library)
        bundle_folder.replace(folder, [*kept, *new.values()], files, results)
    return list(new.values())


def _built_from(recipe: Recipe) -> Recipe:
    return recipe._replace(declared_in=None, prebuilt=None)


def _library(folder: str, recipe: Recipe, entry: Entry) -> Library:
    toolchain, content = entry.manifest["toolchain"], entry.manifest["library"]
    facts = {
        "variant": dict(recipe.variant),
        "machine": toolchain["machine"],
        "runtime_major": toolchain["runtime_major"],
        "jitops": jitops.__version__,
        "bytes": content["bytes"],
        "sha256": content["sha256"],
        "tuned": [],
    }
    return Library(folder, recipe.module, recipe.arch, facts, bundle_sources.describe(recipe, entry))


def _slot(library: Library) -> object:
    """A new library replaces the one with the same."""
    platform = library.facts["machine"], library.facts["runtime_major"]
    return library.module, library.arch, frozenset(library.variant), platform


def _is_outdated(library: Library, recipes: list[Recipe] | None, superseded: set[str]) -> bool:
    """jitops.load has no sources to compare, and would run the old code."""
    if recipes is None:
        return digest_of(library.sources) in superseded
    return all(bundle_sources.change(library.sources, recipe) for recipe in recipes)


def _add_tuning(
    new: Mapping[object, Library], twins: Mapping[object, Library], recipes: list[Recipe]
) -> dict[str, object]:
    """Lists under each library the results that it won, and returns those that are new, by their paths."""
    caches = lookup.all_caches()
    of_todays_sources = set(tuned.files_for(recipes, caches).values())
    slots = {(library.module, library.arch, library.variant): slot for slot, library in new.items()}
    results = [(result, cache) for cache in caches for result in tuned.results_in(cache) if result.facts]
    # By question. Of two results, a whole one wins, and then the later.
    answers = {os.path.dirname(name): (name, slot) for slot in twins for name in twins[slot].facts["tuned"]}
    files = {}
    for result, cache in sorted(
        results, key=lambda pair: (not pair[0].facts["partial"], pair[0].facts["tuned"])
    ):
        if slot := slots.get((result.module, result.arch, result.winner)):
            # A result has no sources on record if the library that was timed came from a bundle.
            digests = {each[slot].facts["sha256"] for each in (new, twins) if slot in each}
            if result.path in of_todays_sources or result.facts["code"]["library"] in digests:
                files[name := os.path.relpath(result.path, cache)] = _without_paths(result)
                answers[os.path.dirname(name)] = name, slot
    for name, slot in sorted(answers.values(), key=lambda answer: answer[0]):
        new[slot].facts["tuned"].append(name)
    return {name: files[name] for name, _ in answers.values() if name in files}


def _without_paths(result: tuned.Result) -> object:
    """A bundle's results are for its own libraries, so they need not name the builder's files."""
    code: object = {**result.facts["code"], "inputs": None, "files": {}}
    return with_checksum({**result.facts, "code": code, "roots": {}, "declared_in": None})
