"""Finding declarations: the shipped ones, other packages', and those in a user's file."""

import itertools
import os
import runpy
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module, metadata
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from jitops import families
from jitops.base.errors import Error
from jitops.build import messages
from jitops.families.attention.aiter import catalogue
from jitops.loader import module
from jitops.loader.declaration import Declaration, check_module_name

ENTRY_POINT_GROUP = "jitops.modules"


def _modules_in(value: object) -> list[module.Module]:
    items = (
        vars(value).values()
        if isinstance(value, ModuleType)
        else value
        if isinstance(value, list | tuple)
        else [value]
    )
    return [item for item in items if isinstance(item, module.Module)]


def _declarations_in(value: object) -> list[Declaration]:
    return [found._declaration for found in _modules_in(value)]


def shipped_modules() -> list[module.Module]:
    return [found for name in families.names() for found in _modules_in(families.part(name, "modules"))]


def shipped() -> list[Declaration]:
    return _declarations_in(shipped_modules())


def installed(problems: list[str] | None = None) -> list[Declaration]:
    """The shipped modules, and those that entry points name. A broken package does not hide the others."""
    found = shipped()
    for point in metadata.entry_points(group=ENTRY_POINT_GROUP):
        try:
            if not (declared := _declarations_in(point.load())):
                raise TypeError("it is not a Module, a list of them or a Python module that declares some")
            found += declared
        except Exception as error:
            problem = f"cannot load the entry point {point.name} = {point.value}: {error!r}"
            messages.say(problem)
            if problems is not None:
                problems.append(problem)
    return list(dict.fromkeys(found))


def known() -> list[Declaration]:
    """The installed modules, and those that only --aiter-asm builds."""
    extra = [bundle.module for arch in catalogue.ARCHS for bundle in catalogue.bundles(arch)]
    return [*installed(), *_declarations_in(extra)]


class _File(NamedTuple):
    name: str  # as the user gave it
    path: Path
    root: Path  # the folder from which it is imported


def _locate(name: str) -> _File:
    if not os.path.isfile(name):
        raise ValueError(f"there is no file {name}")
    # Links are left as they are, since an import of the file would give it this __file__ too.
    path = Path(name).absolute()
    if ".." in path.parts:
        path = path.parent.resolve() / path.name
    return _File(name, path, next(p for p in path.parents if not (p / "__init__.py").exists()))


def _import(file: _File) -> dict[str, Any]:
    if file.root == file.path.parent:
        return runpy.run_path(str(file.path), run_name="__jitops_build__")
    # By its name in its package, so that its relative imports work.
    parts = file.path.relative_to(file.root).with_suffix("").parts
    origin = getattr(sys.modules.get(parts[0]), "__file__", None)
    if origin and not os.path.samefile(os.path.dirname(origin), file.root / parts[0]):
        for name in [name for name in sys.modules if name.partition(".")[0] == parts[0]]:
            del sys.modules[name]  # an installed package of the same name
    return vars(import_module(".".join(parts).removesuffix(".__init__")))


def in_file(name: str) -> list[Declaration]:
    """Runs a Python file, though not as __main__, and returns the modules that it declares or imports."""
    file = _locate(name)
    seen: list[Declaration] = []
    module.observers.append(seen.append)
    sys.path.insert(0, str(file.root))
    try:
        names = _import(file)
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(file.path)]
        raise Error(f"{name}{f':{lines[-1]}' if lines else ''}: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(str(file.root))
        module.observers.remove(seen.append)
    if not (found := list(dict.fromkeys([*seen, *_declarations_in(list(names.values()))]))):
        raise ValueError(f"{name} declares no jitops.Module when it is imported")
    return found


def _in_files(names: Sequence[str]) -> list[Declaration]:
    """Files in different folders may import different modules by one name, so each folder gets a process."""
    by_root: dict[Path, list[str]] = {}
    for name in names:
        by_root.setdefault(_locate(name).root, []).append(name)
    if len(by_root) <= 1:
        return [declaration for name in names for declaration in in_file(name)]
    import multiprocessing
    from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

    found = []
    for group in by_root.values():
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            try:
                found += pool.submit(_in_files, group).result()
            except BrokenExecutor:
                raise Error(f"Python crashed while it ran {' and '.join(group)}") from None
    return found


def is_file_name(argument: str) -> bool:
    return argument.endswith(".py")


def named(arguments: Sequence[str]) -> list[Declaration]:
    declared = known() if not all(map(is_file_name, arguments)) else []
    found = _in_files(list(filter(is_file_name, arguments)))
    for argument in itertools.filterfalse(is_file_name, arguments):
        if matches := [declaration for declaration in declared if declaration.name == argument]:
            found += matches
        else:
            names = ", ".join(sorted({declaration.name for declaration in declared}))
            raise ValueError(
                f"no module is called {argument!r}: pass one of {names}, or the FILE.py that declares it"
            )
    return list(dict.fromkeys(found))


def selection(arguments: Sequence[str]) -> tuple[set[str], list[Declaration]]:
    """For commands on the cache: the module names meant, and every declaration that can be known."""
    in_files = named([argument for argument in arguments if is_file_name(argument)])
    names = {check_module_name(argument) for argument in arguments if not is_file_name(argument)}
    return names | {declaration.name for declaration in in_files}, [*known(), *in_files]
