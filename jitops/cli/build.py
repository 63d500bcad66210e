"""jitops build"""

import argparse
import time

from jitops import devices, settings
from jitops.build import builder, messages
from jitops.build.entry import Entry
from jitops.build.recipe import Recipe
from jitops.cli import registry


def run(arguments: argparse.Namespace) -> int:
    if not arguments.modules and not arguments.all:
        raise ValueError("name the modules or files to build, or pass --all")
    started = time.monotonic()
    archs = devices.expand_archs(arguments.arch)
    problems: list[str] = []
    everything = registry.installed(problems) if arguments.all else []
    recipes: list[Recipe] = []
    for declaration in dict.fromkeys([*everything, *registry.named(arguments.modules)]):
        for arch in archs:
            # A named module that supports none of the archs is an error, which recipe() raises.
            if declaration.supports(arch) or not (arguments.all or any(map(declaration.supports, archs))):
                recipes += [declaration.recipe(variant, arch) for variant in declaration.variants]
            else:
                messages.say(f"skipping {declaration.name}, which does not support {arch}")

    finished: list[builder.Target] = []

    def report(target: builder.Target) -> None:
        finished.append(target)
        if target.attempts or not isinstance(target.outcome, Entry):
            verb = "built" if isinstance(target.outcome, Entry) else "FAILED"
            elapsed = time.monotonic() - started
            print(f"[{len(finished)}/{len(recipes)}] {verb} {target.recipe} ({elapsed:.1f} s)", flush=True)

    targets = builder.build(recipes, jobs=arguments.jobs, on_done=report)
    failed = [target for target in targets if not isinstance(target.outcome, Entry)]
    # One fault usually fails each variant in the same way.
    for target in {(t.recipe.module, t.recipe.arch, type(t.outcome)): t for t in failed}.values():
        messages.say(f"error: {target.outcome}")
    built = sum(target.attempts > 0 for target in targets if target not in failed)
    cached = len(targets) - len(failed) - built
    print(f"{built} built, {cached} up to date, {len(failed)} failed, in {settings.cache_dir()}")
    return 1 if failed or problems else 0
