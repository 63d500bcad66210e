"""What a Module was told, checked and made plain. Nothing here touches a file."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from jitops.base import archs, limits
from jitops.base.errors import Error
from jitops.build.recipe import CODE_OBJECT_SUFFIXES, SOURCE_SUFFIXES, Recipe, Source, Variant
from jitops.loader.variants import Numbers, Product

Item = TypeVar("Item")
StrPath: TypeAlias = str | os.PathLike[str]
# One list for every arch, or lists under "all", a backend or an arch.
PerArch: TypeAlias = Sequence[Item] | Mapping[str, Sequence[Item]]
Variants: TypeAlias = Mapping[str, Iterable[object]] | Sequence[Mapping[str, object]]

_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,199}")


def check_module_name(name: str) -> str:
    # A name becomes part of a path in the cache.
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]{0,99}", name, re.ASCII) or ".." in name:
        raise ValueError(
            f"{name!r} is not a module name: use up to 100 letters, digits, '_', '-' and single dots"
        )
    return name


def macro_text(value: object) -> str:
    """A value as the text of a macro. A dtype or scalar type of torch, NumPy, CuPy or JAX gives its name."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, type) and hasattr(value, "dtype"):  # such as np.float32
        return value.__name__
    if isinstance(value, bool) or type(value).__name__ in ("bool", "bool_"):  # NumPy's too
        return str(int(bool(value)))
    return str(value).removeprefix("torch.")


def _selector(text: str) -> str:
    try:
        return text if text == "all" or text in archs.BACKENDS else archs.canonical(text)
    except ValueError:
        raise ValueError(f"{text!r} is not 'all', 'cuda', 'hip' or an arch like {archs.EXAMPLES}") from None


def _selects(selector: str, arch: str) -> bool:
    return selector in ("all", arch, archs.backend_of(arch))


def _listed(what: str, items: Iterable[Any]) -> list[Any]:
    if isinstance(items, str | bytes | os.PathLike):
        raise TypeError(f"{what} must be a list: write [{items!r}]")
    return list(items)


def _per_arch(what: str, given: PerArch[Any], convert: Callable[[Any], Item]) -> list[tuple[str, Item]]:
    lists = given if isinstance(given, Mapping) else {"all": given}
    return [(_selector(key), convert(item)) for key, items in lists.items() for item in _listed(what, items)]


def _one_line(what: str, text: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{what} must be a string, not {text!r}")
    if re.search(r"[\n\r\0]", text):
        raise ValueError(f"{what} {text!r} must be one line of text")
    return text


def _absolute(path: StrPath) -> str:
    # Not normalised, because `..` after a symlink does not cancel it.
    text = _one_line("the path", os.fspath(path))
    try:
        return text if os.path.isabs(text) else os.path.join(os.getcwd(), text)
    except FileNotFoundError:
        raise ValueError(
            f"the path {text!r} is relative, and the working directory has been deleted"
        ) from None


def _source(given: StrPath | Source, suffixes: Sequence[str]) -> Source:
    source = given if isinstance(given, Source) else Source(*os.path.split(_absolute(given)))
    if source.suffix not in suffixes:
        raise ValueError(f"cannot build {source.name!r}: its name must end in {', '.join(suffixes)}")
    return source


def _code_object(given: StrPath | tuple[str, StrPath]) -> tuple[str, Source]:
    name, path = given if isinstance(given, tuple) else (None, given)
    source = _source(path, CODE_OBJECT_SUFFIXES)
    name = name or os.path.splitext(source.name)[0]
    if not _IDENTIFIER.fullmatch(name):
        raise ValueError(
            f"a code object's name must be a C identifier, not {name!r}: list it as (name, path)"
        )
    return name, source


def _define(name: str, value: object) -> tuple[str, str]:
    if not _IDENTIFIER.fullmatch(name):
        raise ValueError(f"{name!r} is not a macro name")
    text = _one_line(f"the value of {name}", macro_text(value))
    if text.rstrip().endswith("\\"):
        raise ValueError(f"the value of {name} must not end in a backslash")
    return name, text


def _values(macro: str, given: Iterable[object]) -> Sequence[str]:
    if isinstance(given, range):
        _define(macro, None)
        return Numbers(given)
    return list(dict.fromkeys(_define(macro, value)[1] for value in _listed(macro, given)))


def _variants(given: Variants) -> Sequence[Variant]:
    found: Sequence[Variant] = []
    if isinstance(given, Mapping):
        found = Product({macro: _values(macro, values) for macro, values in given.items()})
    elif all(variant.keys() == given[0].keys() for variant in given):
        found = list(
            dict.fromkeys(tuple(_define(macro, each[macro]) for macro in given[0]) for each in given)
        )
    if not found:
        raise ValueError("variants must list at least one value for each macro, and the same macros in each")
    return found


class Declaration:
    prebuilt: str | None = None  # which older pickles lack

    def __init__(
        self,
        name: str,
        sources: PerArch[StrPath | Source],
        include_dirs: Sequence[StrPath],
        depends: Sequence[StrPath],
        defines: Mapping[str, object],
        flags: PerArch[str],
        link_flags: PerArch[str],
        supported: Sequence[str],
        code_objects: PerArch[StrPath | tuple[str, StrPath]],
        variants: Variants,
        declared_in: str | None,
        prebuilt: StrPath | None = None,
    ) -> None:
        self.name = check_module_name(name)
        self.sources = _per_arch("sources", sources, lambda path: _source(path, SOURCE_SUFFIXES))
        self.include_dirs = tuple(map(_absolute, _listed("include_dirs", include_dirs)))
        self.depends = tuple(Source(*os.path.split(_absolute(path))) for path in _listed("depends", depends))
        if not isinstance(defines, Mapping):
            raise TypeError(f"defines must map macro names to values, not be {defines!r}")
        self.defines = tuple(_define(name, value) for name, value in defines.items())
        self.flags = _per_arch("flags", flags, lambda flag: _one_line("the flag", flag))
        self.link_flags = _per_arch("link_flags", link_flags, lambda flag: _one_line("the flag", flag))
        self.supported = [_selector(text) for text in _listed("archs", supported)]
        self.code_objects = _per_arch("code_objects", code_objects, _code_object)
        self.variants = _variants(variants)
        self.declared_in = declared_in
        self.prebuilt = None if prebuilt is None else _absolute(prebuilt)
        if not self.sources:
            raise ValueError(f"module {name} has no sources")

    def supports(self, arch: str) -> bool:
        lists = (self.supported, [selector for selector, _ in self.sources])
        return all(any(_selects(selector, arch) for selector in selectors) for selectors in lists)

    def takes(self, macro: str, value: str) -> bool:
        """Whether some variant has that value."""
        if isinstance(self.variants, Product):
            return value in self.variants.axes[macro]
        return any((macro, value) in variant for variant in self.variants)

    def recipe(self, variant: Variant, arch: str) -> Recipe:
        if not self.supports(arch):
            selectors = [s for s, _ in self.sources] if "all" in self.supported else self.supported
            raise Error(
                f"module {self.name} does not support {arch}, only {', '.join(dict.fromkeys(selectors))}"
            )

        def chosen(items: list[tuple[str, Item]]) -> tuple[Item, ...]:
            return tuple(item for selector, item in items if _selects(selector, arch))

        sources, code_objects = tuple(dict.fromkeys(chosen(self.sources))), chosen(self.code_objects)
        if (units := len(sources) + len(code_objects)) > limits.UNITS_PER_LIBRARY:
            raise ValueError(
                f"module {self.name} has {units:,} sources and code objects, and a library may have at most "
                f"{limits.UNITS_PER_LIBRARY:,}: split it into several modules"
            )
        for name, uses in Counter(name for name, _ in code_objects).items():
            if uses > 1:
                raise ValueError(f"module {self.name} has two code objects called {name!r}")
        return Recipe(
            module=self.name,
            variant=variant,
            arch=arch,
            sources=sources,
            code_objects=code_objects,
            include_dirs=self.include_dirs,
            depends=self.depends,
            defines=tuple({**dict(self.defines), **dict(variant)}.items()),
            flags=chosen(self.flags),
            link_flags=chosen(self.link_flags),
            declared_in=self.declared_in,
            prebuilt=self.prebuilt,
        )
