"""What a Module was told, checked and made plain. Nothing here touches a file."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from jitops.base import archs, limits
from jitops.base.errors import Error
from jitops.build.recipe import (
    CODE_OBJECT_SUFFIXES,
    SOURCE_SUFFIXES,
    Recipe,
    Source,
    Variant,
    describe_variant,
)
from jitops.loader.variants import Integers, Numbers, Product, open_macros, summary

Item = TypeVar("Item")
StrPath: TypeAlias = str | os.PathLike[str]
# One list for every arch, or lists under "all", a backend or an arch.
PerArch: TypeAlias = Sequence[Item] | Mapping[str, Sequence[Item]]
Variants: TypeAlias = Mapping[str, Iterable[object] | type[int]] | Sequence[Mapping[str, object]]


def _is_identifier(name: str) -> bool:
    return str.isascii(name) and name.isidentifier() and len(name) <= 200


def check_module_name(name: str) -> str:
    # A name becomes part of a path in the cache.
    is_plain = isinstance(name, str) and name.isascii() and all(c.isalnum() or c in "_.-" for c in name)
    if not is_plain or not 0 < len(name) <= 100 or name[0] in ".-" or ".." in name:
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


def is_dtype(value: object) -> bool:
    return isinstance(value, type) or type(value).__name__.lower().endswith("dtype")


def integer_text(macro: str, value: Any) -> str:
    """The value of an open macro. It is never text, so that no caller's data can become source."""
    if type(value) is not int:
        import numbers  # not above, where it would slow every first call

        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(f"{macro} must be an integer, not {value!r}")
    if not -(2**63) <= int(value) < 2**64:
        raise ValueError(f"{macro} must fit in 64 bits")
    return str(int(value))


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
    if any(ending in text for ending in "\n\r\0"):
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
    if not _is_identifier(name):
        raise ValueError(
            f"a code object's name must be a C identifier, not {name!r}: list it as (name, path)"
        )
    return name, source


def _define(name: str, value: object) -> tuple[str, str]:
    if not _is_identifier(name):
        raise ValueError(f"{name!r} is not a macro name")
    if value is int:
        raise TypeError(f"int is not a value: to let {name} be any integer, pass variants={{{name!r}: int}}")
    text = _one_line(f"the value of {name}", macro_text(value))
    if text.rstrip().endswith("\\"):
        raise ValueError(f"the value of {name} must not end in a backslash")
    return name, text


def _values(macro: str, given: Any) -> Sequence[str]:
    if isinstance(given, range) or given is int:
        _define(macro, None)
        return Numbers(given) if isinstance(given, range) else Integers()
    if isinstance(given, type) and not isinstance(given, Iterable):  # as an Enum is
        raise TypeError(f"{macro} takes a list of values, or int for any integer, not {given.__name__}")
    return list(dict.fromkeys(_define(macro, value)[1] for value in _listed(macro, given)))


def _column(macro: str, values: list[object]) -> list[tuple[str, str]]:
    """Checks each object once, since a long list of variants has few."""
    defined = {key: _define(macro, value) for key, value in {id(value): value for value in values}.items()}
    return [defined[id(value)] for value in values]


def listed_variants(given: Variants, what: str = "variants") -> Sequence[Variant]:
    found: Sequence[Variant] = []
    if isinstance(given, Mapping):
        found = Product({macro: _values(macro, values) for macro, values in given.items()})
    elif all(variant.keys() == given[0].keys() for variant in given):
        columns = [_column(macro, [each[macro] for each in given]) for macro in (given[0] if given else ())]
        found = list(dict.fromkeys(zip(*columns, strict=True) if columns else [() for _ in given]))
    if not found:
        raise ValueError(f"{what} must list at least one value for each macro, and the same macros in each")
    return found


class Declaration:
    # Older pickles lack these.
    prebuilt: str | None = None
    prebuild: Sequence[Variant] | None = None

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
        prebuild: Sequence[Mapping[str, object]] | None = None,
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
        self.variants = listed_variants(variants)
        self.declared_in = declared_in
        self.prebuilt = None if prebuilt is None else _absolute(prebuilt)
        if not self.sources:
            raise ValueError(f"module {name} has no sources")
        if prebuild is not None:
            listed = _listed("prebuild", prebuild)
            if not all(isinstance(choice, Mapping) for choice in listed):
                raise TypeError("prebuild must be a list of dicts, each with a value for every macro")
            self.prebuild = list(dict.fromkeys(self.choose(choice, self.variants) for choice in listed))

    @property
    def macros(self) -> list[str]:
        axes = self.variants.axes if isinstance(self.variants, Product) else dict(self.variants[0])
        return list(axes)

    @property
    def to_build(self) -> Sequence[Variant]:
        """The variants that a command builds ahead of any call."""
        if self.prebuild is not None:
            return self.prebuild
        return [] if open_macros(self.variants) else self.variants

    def nothing_to_build(self) -> str:
        options = " ".join(f"--variant {macro}=NUMBER" for macro in open_macros(self.variants))
        by_option = f"pass `jitops build {options}`, " if options else ""
        return (
            f"{self.name} lists no variant to build ahead: give it prebuild=[...], {by_option}"
            "or record a run with JITOPS_RECORD=FILE and pass `jitops build --from FILE`"
        )

    def spell(self, choice: Mapping[str, object]) -> Variant:
        """The text of a value for each macro, whether or not the module has that variant."""
        macros = self.macros
        if choice.keys() != set(macros):
            raise TypeError(f"a variant of {self.name} is chosen by {macros}, not by {list(choice)}")
        return tuple((macro, self.text_of(macro, choice[macro])) for macro in macros)

    def text_of(self, macro: str, value: object) -> str:
        is_open = isinstance(self.variants, Product) and isinstance(self.variants.axes[macro], Integers)
        return integer_text(f"{self.name}: {macro}", value) if is_open else macro_text(value)

    def choose(self, choice: Mapping[str, object], among: Sequence[Variant]) -> Variant:
        if (chosen := self.spell(choice)) not in among:
            raise (TypeError if any(map(is_dtype, choice.values())) else ValueError)(
                f"{self.name} does not support {describe_variant(chosen)}. Its variants are {summary(among)}"
            )
        return chosen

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
