"""The ops that this process has declared, whose stubs and tables the C++ functions follow."""

import os
import pkgutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from jitops import families
from jitops.base import paths
from jitops.build.recipe import Recipe
from jitops.loader import variants
from jitops.loader.library import Stub
from jitops.loader.table import Fact, Row


class Op(NamedTuple):
    name: str
    export: str
    stub: Stub
    defaults: Mapping[str, object]
    description: str
    facts: Mapping[str, Fact] | None  # None if a Python function chooses its variant
    rows: Sequence[Row]


def _declare_shipped(recipes: Iterable[Recipe]) -> None:
    paths_used = {source.path for recipe in recipes for source in recipe.sources}
    for family in families.names():
        if not any(path.startswith(os.path.join(paths.CSRC, "ops", family, "")) for path in paths_used):
            continue
        package = families.package(family)
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            file = found.name.removeprefix(f"{package.__name__}.")
            if not file.startswith(("samples", "sharding")):
                families.part(family, file)


def declared(recipes: Iterable[Recipe]) -> list[Op]:
    """With those of the shipped families among these recipes. The command has run users' files already."""
    _declare_shipped(recipes)
    if "jitops.pytorch.op" not in sys.modules:
        return []
    from jitops.pytorch.choosing import ByFunction, ByTable, of_every_op

    found = []
    for exports in (each for each in of_every_op() if isinstance(each, ByTable | ByFunction)):
        signature = exports.signature
        entry = getattr(sys.modules.get(signature.module), signature.name, None)
        overload = getattr(entry, "overload", None)
        is_shipped = overload and signature.module.startswith("jitops.")
        name = overload.name().partition("::")[2] if overload and is_shipped else signature.name
        facts: Mapping[str, Fact] | None
        if isinstance(exports, ByTable):
            facts, rows = exports.table.facts, _rows_anywhere(exports.table._rows)
        else:
            # Several variants and no chooser: tuning chooses.
            is_fixed = not exports.chooser and variants.count(exports.module._variants) == 1
            facts, rows = {} if is_fixed else None, [Row(exports.module)]
        description = (entry.__doc__ or "") if overload else ""
        found.append(
            Op(name, exports.name, signature.expectation(), signature.defaults, description, facts, rows)
        )
    return sorted(found, key=lambda op: op.name)


def _rows_anywhere(rows: Iterable[object]) -> list[Row]:
    """A table may leave out the rows that are of no use on this machine."""
    every = rows.on_any_machine() if hasattr(rows, "on_any_machine") else rows
    return [row if isinstance(row, Row) else Row(row) for row in every]  # type: ignore[arg-type]
