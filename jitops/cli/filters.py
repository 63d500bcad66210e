"""--variant MACRO=VALUE[,VALUE]: keeping some of the variants of modules."""

import copy
from collections.abc import Iterable, Sequence

from jitops.build.recipe import Recipe
from jitops.loader.declaration import Declaration
from jitops.loader.variants import Product, open_macros

Wanted = dict[str, list[str]]


def parse(options: Iterable[str]) -> Wanted:
    """The values wanted of each macro. A macro that is named twice has the values of both."""
    wanted: Wanted = {}
    for option in options:
        macro, equals, values = option.partition("=")
        if not (equals and macro.strip()):
            raise ValueError(f"--variant takes MACRO=VALUE[,VALUE], such as DTYPE=bfloat16, not {option!r}")
        wanted.setdefault(macro.strip(), []).extend(value.strip() for value in values.split(","))
    return wanted


def with_open_values(declaration: Declaration, wanted: Wanted) -> Declaration:
    """An open module that lists nothing to build ahead takes its integers from --variant."""
    opened = open_macros(variants := declaration.variants)
    if declaration.to_build or not isinstance(variants, Product) or wanted.keys().isdisjoint(opened):
        return declaration
    for macro in opened:
        if macro not in wanted or not all(declaration.takes(macro, value) for value in wanted[macro]):
            raise ValueError(
                f"{declaration.name} takes any integer for {macro}: pass --variant {macro}=NUMBER"
            )
    closed = copy.copy(declaration)
    closed.prebuild = Product({**variants.axes, **{macro: wanted[macro] for macro in opened}})
    return closed


def keep(recipes: Sequence[Recipe], wanted: Wanted) -> list[Recipe]:
    """The recipes whose macros have the wanted values. A macro that a recipe lacks does not count."""
    if wanted and not recipes:
        raise ValueError("there is no variant for --variant to choose")
    for macro, values in wanted.items():
        _require_known(macro, values, recipes)
    kept = [
        recipe
        for recipe in recipes
        if all(value in wanted.get(macro, [value]) for macro, value in recipe.variant)
    ]
    if wanted and not kept:
        raise ValueError("no variant has all the values that --variant gives")
    return kept


def _require_known(macro: str, values: list[str], recipes: Sequence[Recipe]) -> None:
    """Or a misspelling would silently keep everything, or leave something out."""
    pairs = dict.fromkeys(pair for recipe in recipes for pair in recipe.variant)
    if not (known := [value for name, value in pairs if name == macro]):
        macros = ", ".join(dict.fromkeys(name for name, _ in pairs)) or "none"
        raise ValueError(f"--variant names the macro {macro}, but those of these modules are: {macros}")
    if unknown := [value for value in values if value not in known]:
        raise ValueError(f"no variant has {macro}={unknown[0]}: its values are {', '.join(known[:20])}")
