"""jitops why"""

import argparse
from collections.abc import Iterable

from jitops import devices
from jitops.base import limits
from jitops.base.errors import Error
from jitops.build import bundle, inventory, lookup
from jitops.build.entry import Entry
from jitops.build.inputs import Inputs
from jitops.build.recipe import Recipe, Variant
from jitops.cli import registry
from jitops.cli.freshness import Freshness
from jitops.families.attention.aiter import catalogue
from jitops.loader import variants
from jitops.loader.declaration import Declaration


def run(arguments: argparse.Namespace) -> int:
    entries = [item.entry for cache in lookup.all_caches() for item in inventory.items(cache) if item.entry]
    entries.sort(key=lambda entry: -entry.manifest["built"])
    archs = devices.expand_archs(arguments.arch) if arguments.arch else devices.gpu_archs() or ["cpu"]
    freshness = Freshness([])
    importable = {declaration.name for declaration in registry.known()}
    for argument in arguments.modules:
        recorded = [entry for entry in entries if entry.manifest["module"] == argument]
        if recorded and argument not in importable:
            _explain_from_manifests(argument, recorded, freshness)
            continue
        declarations = registry.named([argument])
        for arch in dict.fromkeys(archs):
            # A module may have parts for some archs only, so no one part can say what the whole supports.
            if not (parts := [declaration for declaration in declarations if declaration.supports(arch)]):
                raise Error(f"{argument} does not support {arch}: pass its arch with --arch")
            catalogue.require_objects(argument, arch)
            for declaration in parts:
                for variant in _worth_explaining(declaration, entries):
                    _explain(declaration.recipe(variant, arch), entries, freshness)
    return 0


def _worth_explaining(declaration: Declaration, entries: list[Entry]) -> Iterable[Variant]:
    if (count := variants.count(declaration.variants)) <= limits.LIBRARIES_PER_COMMAND:
        return declaration.variants
    many = "open" if variants.open_macros(declaration.variants) else f"{count:,}"
    shown = "that were built before" + " or are in its prebuild" * bool(declaration.prebuild)
    print(f"{declaration.name} has {many} variants, so only those {shown} are shown")
    built = (
        tuple(e.manifest["variant"].items()) for e in entries if e.manifest["module"] == declaration.name
    )
    listed = dict.fromkeys([*(declaration.prebuild or ()), *built])
    return [variant for variant in listed if variant in declaration.variants]


def _explain_from_manifests(module: str, entries: list[Entry], freshness: Freshness) -> None:
    """A manifest names the file that declared its module, but only the user may choose to run that file."""
    changes = min((freshness.recorded_changes(e) + freshness.toolchain_change(e) for e in entries), key=len)
    print(f"{module}: " + ("will rebuild, because" if changes else "its files and compiler are unchanged"))
    for change in changes:
        print(f"  {change}")
    declared_in = entries[0].manifest["declared_in"] or "FILE.py"
    print(f"To compare flags and defines too, run `jitops why {declared_in}`")


def _explain(recipe: Recipe, entries: list[Entry], freshness: Freshness) -> None:
    if folder := recipe.bundle:
        if path := bundle.find(folder, recipe, lambda library: library.path, reasons := list[str]()):
            print(f"{recipe}: up to date, {path}")
            return
        print(f"{recipe}: not taken from its bundle, because {reasons[-1]}")
    today = Inputs(recipe)
    if found := next(lookup.for_call(today), None):
        print(f"{recipe}: up to date, {found.library}")
        return
    wanted = (recipe.module, recipe.arch, dict(recipe.variant))
    earlier = [
        e for e in entries if (e.manifest["module"], e.manifest["arch"], e.manifest["variant"]) == wanted
    ]
    if not earlier:
        print(f"{recipe}: will build, because no cache has an earlier build")
        return
    print(f"{recipe}: will rebuild, because")
    changes = min((freshness.changes(entry, today) for entry in earlier), key=len)
    for change in changes or ["its cache entry is damaged, or is for another kind of machine"]:
        print(f"  {change}")
