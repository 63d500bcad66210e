"""A part: one variant for one arch, as objects that can be linked beside every other variant's.

The cache keeps only finished libraries, which cannot be linked again. So each recipe is built as a library
that also carries its objects as data. They are cached and checked for freshness like any other.
"""

import hashlib
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jitops.base.errors import BuildError, Error
from jitops.build import builder, elf, toolchains
from jitops.build.recipe import Recipe
from jitops.build.toolchains import Toolchain

_ENTRY_POINTS = ("jitops_library", "jitops_names", "jitops_take_error")
_ALIASED = ("jitops_extern_shared", "jitops_no_initialiser")  # see jitops/build/remedy.py


class Part(NamedTuple):
    number: int
    recipe: Recipe
    toolchain: Toolchain
    objects: list[str]  # these and the images are files in the folder of the export's work
    images: dict[str, str]  # its code objects, by the names that they have in the final library
    symbols: dict[str, str]  # for each name that the runtime may look up, its symbol in the final library
    undefined: set[str]


def _linked_objects(recipe: Recipe) -> list[str]:
    """As the workspace names them. The cpu archs link a code object as ordinary code."""
    count = len(recipe.sources) + (len(recipe.code_objects) if recipe.backend == "cpu" else 0)
    return [f"u{index}.o" for index in range(count)]


def _carrier(recipe: Recipe) -> Recipe:
    """It is never loaded. But it is linked as Python's is, since a link that fails may have a remedy."""
    as_data = ["-Wl,--format=binary", *(f"-Wl,{name}" for name in _linked_objects(recipe))]
    # The last option to strip wins, and this one keeps the symbols.
    link_flags = (*recipe.link_flags, *as_data, "-Wl,--format=default,-z,noexecstack,--strip-debug")
    # Link-time optimisation would leave the symbols in the compiler's own format.
    flags = tuple(flag for flag in recipe.flags if "-flto" not in flag)
    return recipe._replace(flags=flags, link_flags=link_flags, prebuilt=None)


def build(recipes: Sequence[Recipe], folder: Path, jobs: int | None) -> list[Part]:
    finished = itertools.count(1)

    def report(target: builder.Target) -> None:
        number = next(finished)
        if target.attempts and not isinstance(target.outcome, Error):
            print(f"[{number}/{len(recipes)}] built {target.recipe}", flush=True)

    targets = builder.build([_carrier(recipe) for recipe in recipes], jobs=jobs, on_done=report)
    return [
        _unpack(number, recipe, target, folder)
        for number, (recipe, target) in enumerate(zip(recipes, targets, strict=True))
    ]


def _unpack(number: int, recipe: Recipe, target: builder.Target, folder: Path) -> Part:
    carrier = _parsed(Path(target.result().library).read_bytes(), recipe)
    # A hit needs no compiler, but the final link does.
    toolchain = target.toolchain if hasattr(target, "toolchain") else toolchains.find(recipe.backend)
    carried = {symbol.name: symbol for symbol in carrier.symbols if symbol.is_defined}
    if "_binary_u0_o_start" not in carried:
        raise BuildError(f"cannot export {recipe}: its link_flags remove symbols that the export needs")
    objects, every = [], []
    for name in _linked_objects(recipe):
        start, end = (carried[f"_binary_{name.replace('.', '_')}_{edge}"] for edge in ("start", "end"))
        image = carrier.read(start, end.value - start.value)
        every += _parsed(image, recipe).symbols
        objects.append(f"p{number}-{name}")
        (folder / objects[-1]).write_bytes(image)
    missing = {symbol.name for symbol in every if not symbol.is_defined}
    aliases = {
        name: target
        for target in carried.keys() & _ALIASED
        for name in carried.keys() & missing
        if carried[name].place == carried[target].place
    }
    # All variants use the same names for different code.
    own = elf.rename_apart([folder / name for name in objects], f".p{number}", aliases=aliases)
    kernels = [symbol.name for symbol in every if symbol.is_visible_function and recipe.backend == "cpu"]
    symbols = {name: own[name] for name in (*_ENTRY_POINTS, *kernels) if name in own}
    if "jitops_library" not in symbols:
        raise Error(f"{recipe} exports nothing: add JITOPS_EXPORT(function); to its source")

    images = {}
    for name, _ in recipe.code_objects:
        symbol = carried[f"jitops_object_{name}"]
        image = carrier.read(symbol, symbol.size)
        digest = hashlib.sha256(image).hexdigest()[:32]  # so that variants share what they have in common
        (folder / f"{digest}.image").write_bytes(image)
        images[digest], symbols[symbol.name] = f"{digest}.image", f"jitops_object_{digest}"
    return Part(number, recipe, toolchain, objects, images, symbols, missing - own.keys())


def _parsed(image: bytes, recipe: Recipe) -> elf.Elf:
    if not image.startswith(elf.MAGIC):
        raise BuildError(f"cannot export {recipe}: its compiler did not make 64-bit, little-endian ELF code")
    return elf.Elf(image)
