"""Module: the declaration of an op library, and the way to its exports."""

import contextlib
import itertools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jitops.base import forking, limits, settings
from jitops.base.errors import NotBuiltError
from jitops.build.recipe import Recipe, Source, Variant
from jitops.loader.declaration import Declaration, PerArch, StrPath, Variants, is_dtype
from jitops.loader.library import Library
from jitops.loader.variants import AsDicts, count, example, open_macros, summary

# The CLI watches this while it runs a user's file, to find modules that no global name refers to.
observers: list[Callable[[Declaration], None]] = []


class Availability(NamedTuple):
    """True if a module can run. Otherwise false, with the reason."""

    ok: bool
    reason: str | None = None

    def __bool__(self) -> bool:
        return self.ok


class Module:
    """An op library. Declaring one reads no file and needs no GPU or compiler.

    Each export is an attribute, whose first call builds the library for its tensors' device or finds it in
    the cache. `sources`, `flags`, `link_flags` and `code_objects` are each a list, or a dict of lists under
    "all", "cuda", "hip", "cpu" or an arch. `variants` maps macro names to their values, or lists the allowed
    combinations; each combination is a library of its own. A macro that is mapped to `int` is open: it takes
    any integer. `prebuild` lists the combinations that `jitops build` and `build_all` make, which are by
    default all of them, or none if a macro is open. `prebuilt` is a folder that `jitops export` wrote,
    which is searched before the caches: see docs/shipping.md.
    """

    def __init__(
        self,
        name: str,
        sources: PerArch[StrPath | Source],
        *,
        include_dirs: Sequence[StrPath] = (),
        depends: Sequence[StrPath] = (),
        defines: Mapping[str, object] | None = None,
        flags: PerArch[str] = (),
        link_flags: PerArch[str] = (),
        archs: Sequence[str] = ("all",),
        code_objects: PerArch[StrPath | tuple[str, StrPath]] = (),
        variants: Variants | None = None,
        prebuild: Sequence[Mapping[str, object]] | None = None,
        prebuilt: StrPath | None = None,
    ) -> None:
        declaration = Declaration(
            name,
            sources,
            include_dirs,
            depends,
            defines or {},
            flags,
            link_flags,
            archs,
            code_objects,
            {} if variants is None else variants,
            _declaring_file(),
            prebuilt,
            prebuild,
        )
        self._adopt(declaration, declaration.variants)
        for observe in observers:
            observe(declaration)

    def _adopt(self, declaration: Declaration, variants: Sequence[Variant]) -> None:
        self._declaration = declaration
        self._variants = variants
        self._library = Library(declaration, variants[0]) if count(variants) == 1 else None
        self._narrowed: dict[Variant, Module] = {}
        self._by_choice: dict[tuple[object, ...], Module] = {}

    @property
    def name(self) -> str:
        return self._declaration.name

    @property
    def variants(self) -> Sequence[dict[str, Any]]:
        """A list, unless there are more than one command builds. With an open macro, those of `prebuild`."""
        if open_macros(self._declaration.variants):
            return list(map(self._as_choice, self._to_build))
        lazy = AsDicts(self._variants)
        return lazy if count(self._variants) > limits.LIBRARIES_PER_COMMAND else list(lazy)

    @property
    def _to_build(self) -> Sequence[Variant]:
        is_whole = self._variants is self._declaration.variants
        return self._declaration.to_build if is_whole else self._variants

    def variant(self, **choice: object) -> "Module":
        """This module with one value for each of its variants' macros."""
        # It may be asked on every call. The types keep 1.0 and True from being taken for 1.
        key = (*choice, *choice.values(), *map(type, choice.values()))
        try:
            return self._by_choice[key]
        except (KeyError, TypeError):
            pass
        known = self._narrowed.get(self._declaration.spell(choice))
        module = known or self._narrow(self._declaration.choose(choice, self._variants))
        # Equal values of other types may be spelt differently, as 0.0 and -0.0 are.
        if all(type(value) in (int, str) or is_dtype(value) for value in choice.values()):
            self._by_choice[key] = module
        return module

    @forking.held_off()
    def build(self, arch: str = "native") -> Path:
        """Builds the library, unless its bundle or the cache has it, and returns its path. Loads nothing."""
        from jitops import devices

        self._only_library()
        if len(archs := devices.expand_archs([arch])) > 1:
            raise ValueError(f"{arch!r} means several archs ({', '.join(archs)}): call build_all()")
        return self._build(self._variants, archs)[0]

    @forking.held_off()
    def build_all(self, *archs: str) -> list[Path]:
        """Builds every variant, or those of `prebuild`, for each arch, and returns the libraries' paths."""
        from jitops import devices
        from jitops.build import messages

        chosen = devices.expand_archs(archs)
        if not self._to_build:
            messages.say(self._declaration.nothing_to_build())
        return self._build(self._to_build, chosen)

    def _build(self, variants: Sequence[Variant], archs: list[str]) -> list[Path]:
        from jitops.loader import loading

        limits.check_library_count(len(archs) * count(variants))
        recipes = [self._declaration.recipe(variant, arch) for arch in archs for variant in variants]
        return list(map(Path, loading.find_or_build(recipes)))

    @forking.held_off()
    def available(self, device: object = None) -> Availability:
        """Whether calls on a device will work: by default the current GPU, or the CPU if there is none.

        Never raises. It is true if every variant is cached or can be built, and builds one if none is cached.
        With an open macro it goes by those of `prebuild`, or else its bundle's, or else whether it compiles.
        """
        from jitops import devices
        from jitops.loader import loading

        try:
            found = devices.named(device)
            listed = self._to_build if open_macros(self._variants) else self._variants
            if not listed:
                sample = self._declaration.recipe(example(self._variants), found.arch)
                listed = [each for each in loading.bundled_variants(sample) if each in self._variants]
                if not listed:
                    prove_buildable(sample)
            variants = itertools.islice(listed, limits.LIBRARIES_PER_COMMAND)
            loading.prove_loadable((self._declaration.recipe(v, found.arch) for v in variants), found)
        except Exception as error:
            return Availability(False, str(error))
        return Availability(True)

    def __getitem__(self, export: str) -> Callable[..., Any]:
        """An export by name, also one that is called like a method of Module."""
        if not isinstance(export, str):
            raise TypeError(f"an export's name is a string, not {export!r}")
        return self._only_library().export(export)

    def __getattr__(self, export: str) -> Callable[..., Any]:
        if export.startswith("_"):
            raise AttributeError(export)
        if not self._library:
            raise AttributeError(self._choice_needed())
        function = self.__dict__[export] = self[export]
        return function

    def __deepcopy__(self, memo: object) -> "Module":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _module_of, (self._declaration, self._variants)

    def __repr__(self) -> str:
        return f"<jitops.Module {f'{self.name} {summary(self._variants)}'.strip()}>"

    def _narrow(self, variant: Variant) -> "Module":
        if self._library:
            return self
        return self._narrowed.get(variant) or self._narrowed.setdefault(
            variant, _module_of(self._declaration, [variant])
        )

    def _as_choice(self, variant: Variant) -> dict[str, Any]:
        opened = open_macros(self._declaration.variants)
        return {macro: int(value) if macro in opened else value for macro, value in variant}

    def _choice_needed(self) -> str:
        choice = self._as_choice(example(self._declaration.variants))
        shown = ", ".join(f"{macro}={value!r}" for macro, value in choice.items())
        return f"module {self.name} has variants: choose one, as in .variant({shown}), or call .build_all()"

    def _only_library(self) -> Library:
        if not self._library:
            raise ValueError(self._choice_needed())
        return self._library


def prove_buildable(recipe: Recipe) -> None:
    """Compiles nothing, since the module may reject any value that was made up for it."""
    from jitops.build import inputs, ninja, toolchains

    inputs.Inputs(recipe)
    if settings.no_build():
        raise NotBuiltError(f"{recipe.module} compiles each variant at first use, and JITOPS_NO_BUILD is set")
    toolchains.for_recipe(recipe)
    ninja.find()


def _module_of(declaration: Declaration, variants: Sequence[Variant] | Mapping[Variant, object]) -> Module:
    """Pickles name this function. Those of version 0.1 hold a mapping from the variants."""
    module = object.__new__(Module)
    module._adopt(declaration, list(variants) if isinstance(variants, Mapping) else variants)
    return module


def load_inline(name: str, source: str, *, language: str = "cu", **options: Any) -> Module:
    """A Module of source text in "cu", "hip" or "cpp". `options` are Module's, and it is just as lazy."""
    if not isinstance(source, str):
        raise TypeError(f"source must be text, not {source!r}: declare a jitops.Module for files")
    return Module(name, [Source(None, f"{name}.{language}", source.encode())], **options)


def _declaring_file() -> str | None:
    """The file whose import declares the module, perhaps through a helper; or else the one that called."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals is globals():
        frame = frame.f_back
    imported = frame
    while imported.f_back and imported.f_code.co_name != "<module>":
        imported = imported.f_back
    if imported.f_code.co_name == "<module>" and imported.f_globals.get("__name__") != "__main__":
        frame = imported
    path = frame.f_globals.get("__file__")
    with contextlib.suppress(FileNotFoundError):  # the working directory
        return os.path.abspath(path) if path and path.endswith(".py") else None
    return None
