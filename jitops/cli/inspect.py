"""jitops inspect"""

import argparse
import copy
import re
from collections.abc import Iterator
from typing import NamedTuple

from jitops import devices
from jitops.base import archs
from jitops.base.errors import Error
from jitops.build import inspection, messages, toolchains
from jitops.build.inspection import DeviceCode
from jitops.build.probes import which
from jitops.build.recipe import Recipe
from jitops.cli import build, filters, registry, tables
from jitops.families.attention.aiter import amd_metadata
from jitops.loader.declaration import Declaration
from jitops.loader.variants import Product, example, open_macros

# Where a kernel's code begins: in PTX, in nvdisasm's listing and in llvm-objdump's.
_KERNEL_STARTS = re.compile(
    r"^(?:[.\w ]*\.(?:entry|func) (?:\(.*?\) )?([\w$]+)|//-+ \.text\.(\S+)|[0-9a-f]{16} <(?!L\d+>)(\S+)>:)",
    re.M,
)


class Usage(NamedTuple):
    """Of one kernel. The sizes are in bytes."""

    kernel: str
    registers: str
    spilled: int
    stack: int
    shared: int


def run(arguments: argparse.Namespace) -> int:
    chosen = devices.expand_archs(arguments.arch)
    for arch in chosen:
        if archs.backend_of(arch) == "cpu":
            raise ValueError(f"{arch} has no GPU code to show: pass an --arch such as sm_90 or gfx950")
        if arguments.ptx and archs.backend_of(arch) == "hip":
            raise ValueError(f"{arch} has no PTX: pass --asm")
    shown = "ptx" if arguments.ptx else "asm" if arguments.asm else ""
    has_shown = False
    for recipe in _recipes(arguments, chosen):
        codes = inspection.device_code(recipe, shown)
        has_shown |= (_print_code if shown else _print_usage)(recipe, codes, arguments.kernel or "")
    if not has_shown:
        raise Error(f"there is no kernel{f' with {arguments.kernel!r} in its name' * bool(arguments.kernel)}")
    return 0


def _recipes(arguments: argparse.Namespace, chosen: list[str]) -> list[Recipe]:
    """With no --variant, one of each declaration, since each is a compilation."""
    wanted = filters.parse(arguments.variant)
    declarations = [_offering(declaration, wanted) for declaration in registry.named(arguments.modules)]
    recipes = filters.keep(build.recipes_for(declarations, chosen, is_all=False), wanted)
    if wanted:
        return recipes
    first = {recipe._replace(variant=(), defines=()): recipe for recipe in reversed(recipes)}
    if len(first) < len(recipes):
        messages.say(
            f"showing {len(first)} of {len(recipes)} variants: choose others with --variant MACRO=VALUE"
        )
    return list(reversed(first.values()))


def _offering(declaration: Declaration, wanted: filters.Wanted) -> Declaration:
    """A copy that lists the wanted values too, since they need not be among those that are built ahead."""
    opened = open_macros(declaration.variants)
    if declaration.prebuild is None and not opened:
        return declaration
    for macro in opened:
        is_chosen = macro in wanted or declaration.to_build
        if not (is_chosen and all(declaration.takes(macro, value) for value in wanted.get(macro, ()))):
            raise ValueError(
                f"{declaration.name} takes any integer for {macro}: pass --variant {macro}=NUMBER"
            )
    listed = declaration.to_build or [example(declaration.variants)]
    changed = (Product({macro: wanted.get(macro, [value]) for macro, value in each}) for each in listed)
    admitted = (variant for variants in changed for variant in variants if variant in declaration.variants)
    offering = copy.copy(declaration)
    offering.prebuild = list(dict.fromkeys([*listed, *admitted]))
    return offering


def _print_usage(recipe: Recipe, codes: list[DeviceCode], wanted: str) -> bool:
    read = _cuda_usage if recipe.backend == "cuda" else _amd_usage
    found = [(code.source.name, usage) for code in codes for usage in read(code)]
    names = _readable([usage.kernel for _, usage in found])
    rows = [
        [name, source, *map(str, usage[1:])]
        for name, (source, usage) in sorted(zip(names, found, strict=True))
        if wanted in name or wanted in usage.kernel
    ]
    if rows:
        print(f"{recipe}:")
        tables.print_table([["kernel", "source", "registers", "spilled", "stack", "static shared"], *rows])
    return bool(rows)


def _cuda_usage(code: DeviceCode) -> Iterator[Usage]:
    if not code.report and code.source.suffix == ".cubin":
        messages.say(f"{code.source.name} is ready-made, so ptxas has no report of it: --asm shows its code")
    for kernel, text in re.findall(
        r"entry function '([^']+)'(.*?Used \d+ registers[^\n]*)", code.report, re.S
    ):
        registers, *sizes = (
            int(match[1]) if (match := re.search(rf"(\d+) {what}", text)) else 0
            for what in ("registers", "bytes spill stores", "bytes stack frame", "bytes smem")
        )
        yield Usage(kernel, str(registers), *sizes)


def _amd_usage(code: DeviceCode) -> Iterator[Usage]:
    for kernel, facts in amd_metadata.kernels(code.image).items():
        yield Usage(
            kernel,
            f"{facts['.vgpr_count']} vector, {facts['.sgpr_count']} scalar",
            4 * facts.get(".vgpr_spill_count", 0),
            facts[".private_segment_fixed_size"],
            facts[".group_segment_fixed_size"],
        )


def _print_code(recipe: Recipe, codes: list[DeviceCode], wanted: str) -> bool:
    has_shown = False
    for code in codes:
        starts = list(_KERNEL_STARTS.finditer(code.text))
        names = ["".join(start.groups("")) for start in starts]
        ends = [*(start.start() for start in starts[1:]), None]
        parts = [
            re.sub(r"\t// \.globl\t.*\n", "", code.text[start.start() : end])  # which announces the next
            for start, end, name, readable in zip(starts, ends, names, _readable(names), strict=False)
            if wanted in name or wanted in readable
        ]
        if parts:
            print(f"// {recipe}: {code.source.path}", "".join(parts) if wanted else code.text, sep="\n")
            has_shown = True
    return has_shown


def _readable(names: list[str]) -> list[str]:
    """Without their parameters, which would fill the line."""
    if not (any(name.startswith("_Z") for name in names) and (program := which("c++filt"))):
        return names
    return toolchains.run_all((program, "--no-params", *names))[0].splitlines()
