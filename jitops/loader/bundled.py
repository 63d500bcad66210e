"""jitops.load: a Module that a bundle alone declares."""

import os
from collections.abc import Mapping

from jitops.build import bundle
from jitops.build.recipe import Recipe, Variant
from jitops.loader import module
from jitops.loader.declaration import Declaration, StrPath, check_module_name, macro_text


class BundledDeclaration(Declaration):
    """It has no sources, so nothing is ever built for it. Pickles name this class."""

    def __init__(self, name: str, folder: str, archs: list[str], variants: list[Variant]) -> None:
        self.name, self.prebuilt, self.supported, self.variants = name, folder, archs, variants
        self.sources, self.code_objects, self.flags, self.link_flags = [], [], [], []
        self.include_dirs = self.depends = self.defines = ()
        self.declared_in = None

    def supports(self, arch: str) -> bool:
        return arch in self.supported

    def spell(self, choice: Mapping[str, object]) -> Variant:
        """Declarations that share a name are one module here, and each may have had macros of its own."""
        for variant in self.variants:
            if choice.keys() == dict(variant).keys():
                return tuple((macro, macro_text(choice[macro])) for macro, _ in variant)
        return super().spell(choice)

    def recipe(self, variant: Variant, arch: str) -> Recipe:
        """For any arch, since the bundle gives the better account of one that it lacks."""
        return Recipe(self.name, variant, arch, (), (), (), (), variant, (), (), None, self.prebuilt)


def load(folder: StrPath, name: str) -> module.Module:
    """The module of that name in a folder that `jitops export` wrote. It needs no sources and no compiler.

    Its variants are those that were exported. A library is loaded by the first call that needs it.
    """
    path = os.path.join(os.getcwd(), folder) if not os.path.isabs(folder) else os.fspath(folder)
    libraries = bundle.libraries_of(path, check_module_name(name))
    archs = dict.fromkeys(library.arch for library in libraries)
    variants = {frozenset(library.variant): library.variant for library in libraries}
    declaration = BundledDeclaration(name, path, list(archs), list(variants.values()))
    return module._module_of(declaration, declaration.variants)
