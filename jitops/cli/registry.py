"""Finding declarations: the shipped ones, other packages', and those in a user's file."""

import contextlib
import os
import runpy
import sys
import sysconfig
import traceback
from collections.abc import Container, Iterator, Sequence
from importlib import import_module, metadata
from pathlib import Path
from types import ModuleType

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


@contextlib.contextmanager
def _own_imports(root: Path, package: str | None) -> Iterator[None]:
    """Lets a file import from its own folder, and keeps what it imported from the next file.

    That one may have a package or a helper of the same name.
    """
    search_path, known = list(sys.path), set(sys.modules)
    origin = getattr(sys.modules.get(package or ""), "__file__", None)
    is_anothers = origin and not os.path.samefile(os.path.dirname(origin), root / (package or ""))
    hidden = _forget({package}) if is_anothers else {}
    sys.path.insert(0, str(root))
    try:
        yield
    finally:
        new = {name for name in sys.modules.keys() - known if "." not in name} | {*hidden}
        files = {name: getattr(found, "__file__", None) or "" for name, found in list(sys.modules.items())}
        # An extension cannot be imported twice, and what is installed is the same for every file.
        installed = tuple(map(sysconfig.get_path, ("stdlib", "platstdlib", "purelib", "platlib")))
        kept = {
            name.partition(".")[0]
            for name, file in files.items()
            if file.endswith(".so") or file.startswith(installed) or name in sys.builtin_module_names
        }
        _forget(new - kept)
        sys.modules.update(hidden)
        sys.path[:] = search_path


def _forget(packages: Container[str | None]) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in packages}


def in_file(name: str) -> list[Declaration]:
    """Runs a Python file, though not as __main__, and returns the modules that it declares or imports."""
    if not os.path.isfile(name):
        raise ValueError(f"there is no file {name}")
    # Links are left as they are, since an import of the file would give it this __file__ too.
    path = Path(name).absolute()
    if ".." in path.parts:
        path = path.parent.resolve() / path.name
    root = next(parent for parent in path.parents if not (parent / "__init__.py").exists())
    parts = path.relative_to(root).with_suffix("").parts
    seen: list[Declaration] = []
    module.observers.append(seen.append)
    try:
        with _own_imports(root, parts[0] if parts[1:] else None):
            if parts[1:]:  # by its name in its package, so that its relative imports work
                names = vars(import_module(".".join(parts).removesuffix(".__init__")))
            else:
                names = runpy.run_path(str(path), run_name="__jitops_build__")
    except (Exception, SystemExit) as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        raise Error(f"{name}{f':{lines[-1]}' if lines else ''}: {type(error).__name__}: {error}") from error
    finally:
        module.observers.remove(seen.append)
    if not (found := list(dict.fromkeys([*seen, *_declarations_in(list(names.values()))]))):
        raise ValueError(f"{name} declares no jitops.Module when it is imported")
    return found


def is_file_name(argument: str) -> bool:
    return argument.endswith(".py")


def named(arguments: Sequence[str]) -> list[Declaration]:
    declared = known() if not all(map(is_file_name, arguments)) else []
    found: list[Declaration] = []
    for argument in arguments:
        if is_file_name(argument):
            found += in_file(argument)
        elif matches := [declaration for declaration in declared if declaration.name == argument]:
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
