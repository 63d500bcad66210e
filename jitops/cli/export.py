"""jitops export"""

import argparse
import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from jitops.base.errors import Error
from jitops.build import bundle_export, tuned
from jitops.build.bundle import Library
from jitops.build.recipe import Recipe
from jitops.cli import build
from jitops.families.attention.aiter import catalogue
from jitops.loader.declaration import Declaration

# The symbol versions of glibc and of libstdc++, as a library's table of names has them.
_SYMBOL_VERSION = re.compile(rb"(?<=\0)(GLIBC|GLIBCXX|CXXABI)_(\d+(?:\.\d+)+)(?=\0)")


def run(arguments: argparse.Namespace) -> int:
    if arguments.name is not None and not arguments.cxx:
        raise ValueError("--name is for the library that --cxx makes")
    if not arguments.output:
        raise ValueError("-o takes the folder to write in")
    output = Path(arguments.output).expanduser().absolute()
    with build.chosen(arguments) as (declarations, recipes, problems):
        if problems:
            raise Error("nothing was exported, since some of it is missing")
        if not recipes:
            raise ValueError("there is no library to export")
        if arguments.cxx:
            from jitops.cxx.export import export

            export(recipes, output, name=arguments.name, jobs=arguments.jobs)
        else:
            _export_bundle(recipes, declarations, str(output), arguments.jobs)
    return 0


def recipes_of(declarations: list[Declaration], library: Library) -> list[Recipe] | None:
    """As bundle_export.RecipesOf."""
    # --aiter-asm declares its modules only for the archs that are asked for.
    aiters = catalogue.bundles(library.arch) if library.arch in catalogue.ARCHS else []
    every = [*declarations, *(each.module._declaration for each in aiters)]
    if not (parts := [each for each in every if each.name == library.module and each.sources]):
        return None
    serving = (each for each in parts if each.supports(library.arch) and library.variant in each.variants)
    return [each.recipe(library.variant, library.arch) for each in serving]


def _export_bundle(
    recipes: list[Recipe], declarations: list[Declaration], folder: str, jobs: int | None
) -> None:
    bundle_export.check(folder, recipes)
    targets, failed = build.build_recipes(recipes, jobs)
    if failed:
        raise Error(f"nothing was exported, and {folder} is as it was")
    built = {target.recipe: target.result() for target in targets}
    _report(bundle_export.export(folder, built, partial(recipes_of, declarations)), folder)


def _report(libraries: Sequence[Library], folder: str) -> None:
    newest: dict[str, list[int]] = {}
    for library in libraries:
        for family, version in _SYMBOL_VERSION.findall(Path(library.path).read_bytes()):
            numbers = list(map(int, version.split(b".")))
            newest[family.decode()] = max(newest.get(family.decode(), []), numbers)
    count, results = len(libraries), sum(len(library.facts["tuned"]) for library in libraries)
    size = sum(library.facts["bytes"] for library in libraries) / (1 << 20)
    tuning = f" and {tuned.count_text(results)}" * bool(results)
    print(f"Exported {count} {'library' if count == 1 else 'libraries'} ({size:.1f} MiB){tuning} to {folder}")
    needs = [f"{family}_{'.'.join(map(str, numbers))}" for family, numbers in sorted(newest.items())]
    print(f"Needed to run: Linux on {os.uname().machine}" + f", with {', '.join(needs)}" * bool(needs))
