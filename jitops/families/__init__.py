"""The shipped ops. Each folder here is a family: docs/architecture.md says what it holds.

A family's own __init__.py has PUBLIC, which maps its files to the names in them that are also attributes of
jitops. That lets them be known without importing torch.
"""

import os
from importlib import import_module
from types import ModuleType


def names() -> list[str]:
    found = (entry for folder in __path__ for entry in os.scandir(folder))
    return sorted(entry.name for entry in found if os.path.isfile(os.path.join(entry.path, "modules.py")))


def package(family: str) -> ModuleType:
    return import_module(f"{__name__}.{family}")


def part(family: str, file: str) -> ModuleType:
    return import_module(f"{__name__}.{family}.{file}")


def public(family: str) -> dict[str, str]:
    """The Python module that defines each of a family's public names."""
    files = package(family).PUBLIC
    return {name: f"{__name__}.{family}.{file}" for file, names in files.items() for name in names}


def homes() -> dict[str, str]:
    return {name: home for family in names() for name, home in public(family).items()}


def home_of(name: str) -> str | None:
    # Each family that is asked costs an import, and most names begin as their family's does.
    likeliest_first = sorted(names(), key=lambda family: family[:3] != name[:3])
    return next((home for family in likeliest_first if (home := public(family).get(name))), None)
