"""From JITOPS_RECORD's file to the recipes of the libraries that it lists."""

import os
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import PurePath

from jitops.base import limits
from jitops.base.errors import Error
from jitops.build import messages
from jitops.build.recipe import Recipe, describe_module
from jitops.cli import registry
from jitops.families.attention.aiter import catalogue
from jitops.loader import record
from jitops.loader.declaration import Declaration


def recipes(file: str, archs: Sequence[str], problems: list[str]) -> list[Recipe]:
    """Each listed library once, for each of the archs that it supports. With no archs, for its recorded one.

    A line that cannot be used is reported, added to `problems` and passed over.
    """
    path, known = os.path.abspath(os.path.expanduser(file)), cache(registry.known)
    found: dict[Recipe, None] = {}
    skipped: dict[str, None] = {}
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as stream:
            for number, text in enumerate(stream, 1):
                if not text.strip():
                    continue
                try:
                    line = record.parse(text, os.path.dirname(path))
                    of_line = _recipes_of(line, archs or [line.arch], known)
                except (ValueError, Error) as error:
                    problems.append(f"{file}:{number}: {error}")
                    messages.say(f"error: {problems[-1]}")
                    continue
                if not of_line:
                    named = describe_module(line.module, line.variant)
                    skipped[f"skipping {named}, which does not support {', '.join(archs)}"] = None
                found |= dict.fromkeys(of_line)
                limits.check_library_count(len(found))
    except OSError as error:
        raise ValueError(f"cannot read {file}: {error.strerror}") from None
    for message in skipped:
        messages.say(message)
    return list(found)


def _recipes_of(
    line: record.Line, archs: Sequence[str], known: Callable[[], list[Declaration]]
) -> list[Recipe]:
    # An installed package may be elsewhere here, and knows best how it is built today.
    installed = [each for each in known() if each.name == line.module and _is_same(each, line.declaration)]
    declarations = [each for each in installed if line.variant in each.variants]
    if not declarations and line.declaration:
        _require_files(line.declaration, archs)
        declarations = [line.declaration]
    if not declarations:
        named = describe_module(line.module, line.variant)
        raise ValueError(f"{named} has gone: this jitops has no such {'variant' if installed else 'module'}")
    for arch in archs:
        catalogue.require_objects(line.module, arch)
    return [each.recipe(line.variant, arch) for each in declarations for arch in archs if each.supports(arch)]


def _is_same(installed: Declaration, recorded: Declaration | None) -> bool:
    def package_and_file(declaration: Declaration) -> tuple[str, ...]:
        return PurePath(declaration.declared_in or "").parts[-2:]

    return recorded is None or package_and_file(installed) == package_and_file(recorded)


def _require_files(declaration: Declaration, archs: Sequence[str]) -> None:
    for arch in filter(declaration.supports, archs):
        recipe = declaration.recipe(declaration.variants[0], arch)
        units = [*recipe.sources, *(source for _, source in recipe.code_objects), *recipe.depends]
        files = [unit.path for unit in units if unit.directory]
        # A script that holds its own source text may be short-lived, and the line has all of that text.
        for file in filter(None, [*files, declaration.declared_in if files else None]):
            if not os.path.exists(file):
                raise ValueError(f"module {declaration.name} has gone: there is no {file}")
