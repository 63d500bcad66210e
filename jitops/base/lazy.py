"""For packages whose submodules need torch, and so are imported when first used."""

from collections.abc import Callable
from importlib import import_module, util
from types import ModuleType

from jitops.base import forking


def submodules_of(package: str) -> Callable[[str], ModuleType]:
    """A package's __getattr__."""

    def find(name: str) -> ModuleType:
        if name.startswith("_") or not name.isidentifier() or not util.find_spec(f"{package}.{name}"):
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        with forking.held_off():
            return import_module(f"{package}.{name}")

    return find
