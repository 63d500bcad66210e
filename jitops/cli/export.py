"""jitops export"""

import argparse
import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from jitops import devices
from jitops.base.errors import Error
from jitops.build import builder, bundle_export
from jitops.build.bundle import Library
from jitops.build.recipe import Recipe
from jitops.cli import build, filters, registry, replay
from jitops.families.attention.aiter import catalogue, store
from jitops.loader.declaration import Declaration

# The symbol versions of glibc and of libstdc++, as a library's table of names has them.
_SYMBOL_VERSION = re.compile(rb"(?<=\0)(GLIBC|GLIBCXX|CXXABI)_(\d+(?:\.\d+)+)(?=\0)")


def run(arguments: argparse.Namespace) -> int:
    declares = arguments.modules or arguments.all or arguments.aiter_asm is not None
    if not declares and arguments.record is None:
        raise ValueError("name the modules or files to export, or pass --all or --from FILE")
    if arguments.name is not None and not arguments.cxx:
        raise ValueError("--name is for the library that --cxx makes")
    if not arguments.output:
        raise ValueError("-o takes the folder to write in")
    filters.parse(arguments.variant)
    output = Path(arguments.output).expanduser().absolute()
    archs = devices.expand_archs(arguments.arch) if declares or arguments.arch else []
    images = {} if arguments.aiter_asm is None else build._aiter_images(arguments.aiter_asm, archs)
    problems: list[str] = []
    with contextlib.ExitStack() as stored:
        for arch, of_arch in images.items():
            stored.enter_context(store.storing(arch, of_arch))
        declarations = [
            *(each.module._declaration for arch in images for each in catalogue.bundles(arch)),
            *(registry.installed(problems) if arguments.all else []),
            *registry.named(arguments.modules),
        ]
        recipes = build.recipes_for(declarations, archs, arguments.all)
        if arguments.record is not None:
            recipes += replay.recipes(arguments.record, archs if arguments.arch else [], problems)
        if problems:
            raise Error("nothing was exported, since some of it is missing")
        if not (recipes := filters.keep(list(dict.fromkeys(recipes)), arguments.variant)):
            raise ValueError("there is no library to export")
        if arguments.cxx:
            from jitops.cxx.export import export

            export(recipes, output, name=arguments.name, jobs=arguments.jobs)
        else:
            _export_bundle(recipes, declarations, str(output), arguments.jobs)
    return 0


def _export_bundle(
    recipes: list[Recipe], declarations: list[Declaration], folder: str, jobs: int | None
) -> None:
    def recipes_of(library: Library) -> list[Recipe] | None:
        if not (parts := [each for each in declarations if each.name == library.module]):
            return None
        serving = (each for each in parts if each.supports(library.arch) and library.variant in each.variants)
        return [each.recipe(library.variant, library.arch) for each in serving]

    bundle_export.check(folder, recipes)
    if build.build_recipes(recipes, jobs):
        raise Error(f"nothing was exported, and {folder} is as it was")
    built = {target.recipe: target.result() for target in builder.build(recipes, jobs=jobs)}
    _report(bundle_export.export(folder, built, recipes_of), folder)


def _report(libraries: Sequence[Library], folder: str) -> None:
    newest: dict[str, list[int]] = {}
    for library in libraries:
        for family, version in _SYMBOL_VERSION.findall(Path(library.path).read_bytes()):
            numbers = list(map(int, version.split(b".")))
            newest[family.decode()] = max(newest.get(family.decode(), []), numbers)
    count, results = len(libraries), sum(len(library.facts["tuned"]) for library in libraries)
    size = sum(library.facts["bytes"] for library in libraries) / (1 << 20)
    tuning = f" and {results} tuning result{'s' * (results != 1)}" * bool(results)
    print(f"Exported {count} {'library' if count == 1 else 'libraries'} ({size:.1f} MiB){tuning} to {folder}")
    needs = [f"{family}_{'.'.join(map(str, numbers))}" for family, numbers in sorted(newest.items())]
    print(f"Needed to run: Linux on {os.uname().machine}" + f", with {', '.join(needs)}" * bool(needs))
