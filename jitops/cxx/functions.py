"""The library's functions: one for each op, and one for each export that no op calls."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from jitops.base.errors import Error
from jitops.build.recipe import Recipe, Variant
from jitops.cxx import spelling
from jitops.cxx.ops import Op
from jitops.cxx.parts import Part
from jitops.cxx.probing import Export
from jitops.loader import signatures
from jitops.loader.module import Module
from jitops.loader.table import Fact, Value
from jitops.loader.variants import Numbers, Product

MAX_ARGUMENTS = MAX_FACTS = 64


class Choices(NamedTuple):
    """A row of a table for one arch, with those of its module's variants that are exported."""

    parts: list[Part]
    when: Mapping[str, object] = {}
    same: Sequence[str] = ()


class Function(NamedTuple):
    name: str
    export: str
    signature: str
    parameters: tuple[str, ...]  # as messages name them
    defaults: Mapping[str, object]
    facts: Mapping[str, Fact]
    rows: list[Choices]
    description: str = ""
    choosing_count: int = 0  # of its first parameters, which only choose the variant

    def symbol(self, library: str) -> str:
        """It covers all that the header compiles into a program, so another export's header fails to link."""
        declared = self.signature, self.parameters, sorted(self.defaults.items())
        digest = hashlib.sha256(ascii(declared).encode()).hexdigest()[:8]
        return f"{library}_{self.name}_v1_{digest}"


def plan(parts: Sequence[Part], exports: Sequence[Mapping[str, Export]], ops: Sequence[Op]) -> list[Function]:
    """`exports` has those of each part."""
    found: list[Function] = []
    called: set[tuple[int, str]] = set()
    for op in ops:
        offering = [part for part in parts if op.export in exports[part.number]]
        rows = [
            Choices(_eligible(of_arch, row.module, op.facts), row.when, row.same)
            for row in op.rows
            for of_arch in _by_arch(_parts_of(row.module, offering))
        ]
        if rows:
            called |= {(part.number, op.export) for row in rows for part in row.parts}
            found.append(_of_op(op, rows, exports))

    bare: dict[tuple[str, str, str, tuple[str, ...]], list[Part]] = {}
    for part in parts:
        for name, export in exports[part.number].items():
            if (part.number, name) not in called:
                macros = tuple(dict(part.recipe.variant))
                bare.setdefault((name, part.recipe.module, export.signature, macros), []).append(part)
    for (name, *_), group in bare.items():
        found.append(_of_export(name, exports[group[0].number][name], group))
    for function in found:
        if len(function.parameters) > MAX_ARGUMENTS or len(function.facts) > MAX_FACTS:
            raise Error(f"cannot export {function.name}: it has more than 64 parameters and macros, or facts")
    if not found:
        raise Error("the modules export nothing: add JITOPS_EXPORT(function); to a source")
    # A file that two others import declares its ops twice.
    return _named_apart([each for index, each in enumerate(found) if each not in found[:index]])


def _by_arch(parts: list[Part]) -> Iterator[list[Part]]:
    for _, group in itertools.groupby(sorted(parts, key=_arch_of), _arch_of):
        yield list(group)


def _arch_of(part: Part) -> str:
    return part.recipe.arch


def _parts_of(module: Module, parts: list[Part]) -> list[Part]:
    """In the order in which the module declares them."""

    def is_its(recipe: Recipe) -> bool:
        declaration = module._declaration
        if recipe.module != module.name or not declaration.supports(recipe.arch):
            return False
        own = declaration.recipe(recipe.variant, recipe.arch)
        is_alike = (own.sources, own.defines, own.flags) == (recipe.sources, recipe.defines, recipe.flags)
        return is_alike and recipe.variant in module._variants

    found = [part for part in parts if is_its(part.recipe)]
    return sorted(found, key=lambda part: _place(part.recipe.variant, module._variants))


def _eligible(parts: list[Part], module: Module, facts: Mapping[str, Fact] | None) -> list[Part]:
    """Unless a size is rounded up, a macro that no fact gives has its first value, or the first exported."""
    first = module._variants[0]
    if facts is None or any(getattr(facts.get(macro), "round_up", False) for macro, _ in first):
        return parts

    def like(variant: Variant) -> list[Part]:
        fixed = {pair for pair in variant if pair[0] not in facts}
        return [part for part in parts if fixed <= set(part.recipe.variant)]

    return like(first) or like(parts[0].recipe.variant)


def _place(variant: Variant, variants: Sequence[Variant]) -> list[int]:
    if not isinstance(variants, Product):
        return [variants.index(variant)]
    pairs = ((value, variants.axes[macro]) for macro, value in variant)
    return [
        abs(int(value) - int(axis[0])) if isinstance(axis, Numbers) else axis.index(value)
        for value, axis in pairs
    ]


def _of_op(op: Op, rows: list[Choices], exports: Sequence[Mapping[str, Export]]) -> Function:
    for part in (part for row in rows for part in row.parts):
        native = exports[part.number][op.export].signature
        if not signatures.agree(native, op.stub.signature):
            raise Error(
                f"{part.recipe.module}.{op.export} is {signatures.spell(native)} in C++, but the stub of "
                f"{op.name} asks for {signatures.spell(op.stub.signature)}"
            )
    names = op.stub.parameter_names
    function = Function(op.name, op.export, native, names, op.defaults, op.facts or {}, rows, op.description)
    return _chosen_by_caller(function) if op.facts is None else function


def _of_export(name: str, export: Export, parts: list[Part]) -> Function:
    names = export.names or tuple(f"argument {index}" for index in range(1, len(export.signature)))
    rows = [Choices(of_arch) for of_arch in _by_arch(parts)]
    return _chosen_by_caller(Function(name, name, export.signature, names, export.defaults, {}, rows))


def _chosen_by_caller(function: Function) -> Function:
    """With a parameter for each macro, ahead of the export's."""
    variants = [dict(part.recipe.variant) for row in function.rows for part in row.parts]
    macros = list(variants[0])
    kinds = "".join(spelling.kind_of_macro([variant[macro] for variant in variants]) for macro in macros)
    return function._replace(
        signature=function.signature[0] + kinds + function.signature[1:],
        parameters=(*macros, *function.parameters),
        facts={macro: Value(macro) for macro in macros},
        choosing_count=len(macros),
    )


def _named_apart(functions: list[Function]) -> list[Function]:
    """Where several have one name, each gains its module's before it."""
    uses = Counter(function.name for function in functions)
    wanted = [
        function.name
        if uses[function.name] == 1
        else f"{function.rows[-1].parts[0].recipe.module}_{function.name}"
        for function in functions
    ]
    names = spelling.identifiers(wanted)
    return [function._replace(name=name) for function, name in zip(functions, names, strict=True)]
