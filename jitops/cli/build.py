"""jitops build"""

import argparse
import contextlib
import itertools
import os
import time
from collections.abc import Iterator
from typing import NamedTuple

from jitops import devices
from jitops.base import limits, settings
from jitops.base.errors import ToolchainError
from jitops.build import builder, messages
from jitops.build.entry import Entry
from jitops.build.recipe import Recipe
from jitops.cli import filters, registry, replay
from jitops.families.attention.aiter import catalogue, folder, store
from jitops.loader import variants
from jitops.loader.declaration import Declaration


class _AiterFailed(Exception):
    """Its libraries were not built, so calls must stay with the objects that they had."""


def _aiter_images(hsa: str, archs: list[str]) -> dict[str, dict[str, bytes]]:
    if not (served := [arch for arch in archs if arch in catalogue.ARCHS]):
        raise ValueError(f"--aiter-asm is for {' and '.join(catalogue.ARCHS)}, not {', '.join(archs)}")
    return {arch: folder.read(os.path.expanduser(hsa), arch) for arch in served}


def _fault(target: builder.Target) -> tuple[object, ...]:
    """One fault usually fails each variant in the same way, and a toolchain's fails each module too."""
    module = None if isinstance(target.outcome, ToolchainError) else target.recipe.module
    return module, target.recipe.arch, type(target.outcome)


class Choice(NamedTuple):
    declarations: list[Declaration]
    recipes: list[Recipe]
    problems: list[str]  # each has been said


@contextlib.contextmanager
def chosen(arguments: argparse.Namespace) -> Iterator[Choice]:
    """What `build` or `export` is asked for. AITER's objects stay in the cache unless the block raises."""
    declares = arguments.modules or arguments.all or arguments.aiter_asm is not None
    if not declares and arguments.record is None:
        raise ValueError(f"name the modules or files to {arguments.command}, or pass --all or --from FILE")
    wanted = filters.parse(arguments.variant)  # before any file is run
    archs = devices.expand_archs(arguments.arch) if declares or arguments.arch else []
    images = {} if arguments.aiter_asm is None else _aiter_images(arguments.aiter_asm, archs)
    problems: list[str] = []
    with contextlib.ExitStack() as stored:
        for arch, of_arch in images.items():
            stored.enter_context(store.storing(arch, of_arch))
        declarations = [
            *(bundle.module._declaration for arch in images for bundle in catalogue.bundles(arch)),
            *(registry.installed(problems) if arguments.all else []),
            *registry.named(arguments.modules),
        ]
        recipes = recipes_for(
            [filters.with_open_values(each, wanted) for each in declarations], archs, arguments.all
        )
        if arguments.record is not None:
            recipes += replay.recipes(arguments.record, archs if arguments.arch else [], problems)
        yield Choice(declarations, filters.keep(list(dict.fromkeys(recipes)), wanted), problems)


def run(arguments: argparse.Namespace) -> int:
    with contextlib.suppress(_AiterFailed), chosen(arguments) as choice:
        _, failed = build_recipes(choice.recipes, arguments.jobs)
        if any(target.recipe.module in (catalogue.FORWARD, catalogue.BACKWARD) for target in failed):
            raise _AiterFailed
    return 1 if failed or choice.problems else 0


def recipes_for(declarations: list[Declaration], archs: list[str], is_all: bool) -> list[Recipe]:
    """What is built ahead of these modules. With `is_all`, one may support none of the archs."""
    for name in dict.fromkeys(each.name for each in declarations if not each.sources):
        messages.say(f"skipping {name}, which jitops.load declares without sources")
    declarations = [each for each in dict.fromkeys(declarations) if each.sources]
    # A module may have parts for some archs only, such as attention's for Hopper.
    supported = {(d.name, arch) for d in declarations for arch in archs if d.supports(arch)}
    limits.check_library_count(
        sum(variants.count(d.to_build) for d in declarations for arch in archs if d.supports(arch))
    )
    recipes = []
    for declaration, arch in itertools.product(declarations, archs):
        # A named module that supports none of the archs is an error, which recipe() raises.
        required = not (is_all or any((declaration.name, other) in supported for other in archs))
        if declaration.supports(arch) or required:
            catalogue.require_objects(declaration.name, arch)
            recipes += [declaration.recipe(variant, arch) for variant in declaration.to_build]
        elif (declaration.name, arch) not in supported:
            messages.say(f"skipping {declaration.name}, which does not support {arch}")
    for declaration in declarations:
        if not declaration.to_build:
            messages.say(declaration.nothing_to_build())
    # Files that import one helper each declare its modules anew.
    return list(dict.fromkeys(recipes))


def build_recipes(
    recipes: list[Recipe], jobs: int | None
) -> tuple[list[builder.Target], list[builder.Target]]:
    """Prints its progress and errors. Returns every target, and those that failed."""
    started = time.monotonic()
    finished: list[builder.Target] = []

    def report(target: builder.Target) -> None:
        finished.append(target)
        if isinstance(target.outcome, ToolchainError):
            return  # it fails every library of the arch at once, and is said once below
        if target.attempts or not isinstance(target.outcome, Entry):
            verb = "built" if isinstance(target.outcome, Entry) else "FAILED"
            elapsed = time.monotonic() - started
            print(f"[{len(finished)}/{len(recipes)}] {verb} {target.recipe} ({elapsed:.1f} s)", flush=True)

    targets = builder.build(recipes, jobs=jobs, on_done=report)
    failed = [target for target in targets if not isinstance(target.outcome, Entry)]
    for target in {_fault(target): target for target in failed}.values():
        messages.say(f"error: {target.outcome}")
    built = sum(target.attempts > 0 for target in targets if isinstance(target.outcome, Entry))
    cached = len(targets) - len(failed) - built
    print(f"{built} built, {cached} up to date, {len(failed)} failed, in {settings.cache_dir()}")
    return targets, failed
