"""jitops build"""

import argparse
import os
import time

from jitops import devices
from jitops.base import limits, settings
from jitops.base.errors import ToolchainError
from jitops.build import builder, messages
from jitops.build.entry import Entry
from jitops.build.recipe import Recipe
from jitops.cli import registry
from jitops.families.attention.aiter import catalogue, folder
from jitops.loader import variants


def _aiter_recipes(hsa: str, archs: list[str]) -> list[Recipe]:
    if not (served := [arch for arch in archs if arch in catalogue.ARCHS]):
        raise ValueError(f"--aiter-asm is for {' and '.join(catalogue.ARCHS)}, not {', '.join(archs)}")
    return [recipe for arch in served for recipe in folder.recipes(os.path.expanduser(hsa), arch)]


def _fault(target: builder.Target) -> tuple[object, ...]:
    """One fault usually fails each variant in the same way, and a toolchain's fails each module too."""
    module = None if isinstance(target.outcome, ToolchainError) else target.recipe.module
    return module, target.recipe.arch, type(target.outcome)


def run(arguments: argparse.Namespace) -> int:
    if not arguments.modules and not arguments.all and arguments.aiter_asm is None:
        raise ValueError("name the modules or files to build, or pass --all")
    started = time.monotonic()
    archs = devices.expand_archs(arguments.arch)
    problems: list[str] = []
    everything = registry.installed(problems) if arguments.all else []
    recipes = [] if arguments.aiter_asm is None else _aiter_recipes(arguments.aiter_asm, archs)
    declarations = dict.fromkeys([*everything, *registry.named(arguments.modules)])
    # A module may have parts for some archs only, such as attention's for Hopper.
    supported = {(d.name, arch) for d in declarations for arch in archs if d.supports(arch)}
    limits.check_library_count(
        sum(variants.count(d.variants) for d in declarations for arch in archs if d.supports(arch))
    )
    for declaration in declarations:
        if declaration.takes_supplied_objects:
            if arguments.aiter_asm is None:
                raise ValueError(f"{declaration.name} embeds AITER's assembly: pass --aiter-asm DIR")
            continue
        for arch in archs:
            # A named module that supports none of the archs is an error, which recipe() raises.
            required = not (arguments.all or any((declaration.name, other) in supported for other in archs))
            if declaration.supports(arch) or required:
                recipes += [declaration.recipe(variant, arch) for variant in declaration.variants]
            elif (declaration.name, arch) not in supported:
                messages.say(f"skipping {declaration.name}, which does not support {arch}")

    # Files that import one helper each declare its modules anew.
    recipes = list(dict.fromkeys(recipes))
    finished: list[builder.Target] = []

    def report(target: builder.Target) -> None:
        finished.append(target)
        if isinstance(target.outcome, ToolchainError):
            return  # it fails every library of the arch at once, and is said once below
        if target.attempts or not isinstance(target.outcome, Entry):
            verb = "built" if isinstance(target.outcome, Entry) else "FAILED"
            elapsed = time.monotonic() - started
            print(f"[{len(finished)}/{len(recipes)}] {verb} {target.recipe} ({elapsed:.1f} s)", flush=True)

    targets = builder.build(recipes, jobs=arguments.jobs, on_done=report)
    failed = [target for target in targets if not isinstance(target.outcome, Entry)]
    for target in {_fault(target): target for target in failed}.values():
        messages.say(f"error: {target.outcome}")
    built = sum(target.attempts > 0 for target in targets if isinstance(target.outcome, Entry))
    cached = len(targets) - len(failed) - built
    print(f"{built} built, {cached} up to date, {len(failed)} failed, in {settings.cache_dir()}")
    return 1 if failed or problems else 0
