"""The shipped ops. Each folder here is a family: docs/architecture.md says what it holds.

A family's own __init__.py has PUBLIC, which maps its files to the names in them that are also attributes of
jitops. That lets them be known without importing torch.
"""

import os
from functools import cache
from importlib import import_module
from types import ModuleType


def names() -> list[str]:
    found = (entry for folder in __path__ for entry in os.scandir(folder))
    return sorted(entry.name for entry in found if os.path.isfile(os.path.join(entry.path, "modules.py")))


def part(family: str, file: str) -> ModuleType:
    return import_module(f"{__name__}.{family}.{file}")


@cache
def homes() -> dict[str, str]:
    """The Python module that defines each public name."""
    return {
        name: f"{__name__}.{family}.{file}"
        for family in names()
        for file, public in import_module(f"{__name__}.{family}").PUBLIC.items()
        for name in public
    }
