"""Which export a call of an op runs. Each choice is made once, and then costs a lookup in a dict."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch

from jitops.base.errors import Declined, NotBuiltError
from jitops.loader.declaration import macro_text
from jitops.loader.library import GivenUp
from jitops.loader.module import Module
from jitops.loader.table import Table
from jitops.pytorch.stubs import StubSignature

Function = Callable[..., Any]


_alive: "WeakValueDictionary[int, Exports]" = WeakValueDictionary()


def of_every_op() -> "list[Exports]":
    return list(_alive.values())


class Exports(dict[object, Function]):
    """By the value of `key_source`, which is an expression of the stub's parameters."""

    key_source = "None"
    chooser: Function | None = None  # what that expression knows as __chooser

    def __init__(self, name: str, signature: StubSignature, fallback: Function | None) -> None:
        _alive[id(self)] = self
        self.name, self.signature = name, signature
        self.fallback = torch.no_grad()(fallback) if fallback else None

    def export_of(self, module: Module, optional: bool = False) -> Function:
        return module._only_library().export(
            self.name, self.signature.expectation(), has_fallback=bool(self.fallback), optional=optional
        )

    def recover(self, error: Exception, key: object, *arguments: Any) -> Any:
        """Does the work of an export that could not be built, or that declined the call."""
        if not (self.fallback and isinstance(error, GivenUp)):
            raise error
        return self.fallback(*arguments)


class ByTable(Exports):
    def __init__(self, table: Table, name: str, signature: StubSignature, fallback: Function | None) -> None:
        super().__init__(name, signature, fallback)
        if unknown := [argument for argument in table.arguments() if argument not in signature.names]:
            raise ValueError(f"{signature.name}: its table names {unknown[0]!r}, which is not a parameter")
        self.table, self.key_source = table, table.key_source()
        self._by_module: dict[tuple[Module, bool], Function] = {}  # and by whether it is optional
        self._candidates: dict[object, list[tuple[str, Function]]] = {}
        table.on_watch += [self.clear, self._candidates.clear]

    def __missing__(self, key: object) -> Function:
        if self.fallback and self.table.follows_fallback(key):
            return self.fallback
        if key not in self._candidates:
            self._candidates[key] = self._exports_of(self.table.choose(key))
        if self.table.taken is not None:
            return partial(self._run_first_willing, self._candidates[key])
        return self.setdefault(key, self._candidates[key][0][1])

    def recover(self, error: Exception, key: object, *arguments: Any) -> Any:
        candidates = self._candidates.get(key, [])
        if len(candidates) > 1 and self.table.taken is None and self._passes_on(candidates[0], error):
            try:
                return self._run_first_willing(candidates[1:], *arguments)
            except GivenUp as later:
                error = later
        if isinstance(error, GivenUp):
            self.table.note_fallback(key)
        return super().recover(error, key, *arguments)

    def _passes_on(self, candidate: tuple[str, Function], error: Exception) -> bool:
        """Whether the next row takes the call. One whose library is missing is not asked again."""
        if not isinstance(error, NotBuiltError):
            return isinstance(error, Declined)
        if not any(optional and export is candidate[1] for (_, optional), export in self._by_module.items()):
            return False
        self.clear()
        for key, candidates in self._candidates.items():
            self._candidates[key] = [other for other in candidates if other != candidate]
        return True

    def _exports_of(self, chosen: list[tuple[str, Module]]) -> list[tuple[str, Function]]:
        """The last has no row to pass a call on to, so it is never optional."""
        optional = {id(row.module._declaration) for row in self.table.rows if row.optional}
        return [
            (kind, self._shared(module, module is not chosen[-1][1] and id(module._declaration) in optional))
            for kind, module in chosen
        ]

    def _shared(self, module: Module, optional: bool) -> Function:
        key = module, optional
        return self._by_module.get(key) or self._by_module.setdefault(key, self.export_of(*key))

    def _run_first_willing(self, candidates: list[tuple[str, Function]], *arguments: Any) -> Any:
        (kind, export), *others = candidates
        try:
            result = export(*arguments)
        except (Declined, NotBuiltError) as error:
            if not others or not self._passes_on(candidates[0], error):
                raise
            return self._run_first_willing(others, *arguments)
        if self.table.taken is not None:
            self.table.taken.append(kind)
        return result


class ByFunction(Exports):
    """For `variant=`, and for a module that leaves nothing to choose."""

    def __init__(
        self,
        module: Module,
        chooser: Function | None,
        name: str,
        signature: StubSignature,
        fallback: Function | None,
    ) -> None:
        super().__init__(name, signature, fallback)
        self.module, self.chooser = module, chooser
        self._by_spelling: dict[str, Function] = {}
        if chooser:
            self.key_source = f"__chooser({', '.join(signature.names)})"
        if self.fallback:
            self[fallback] = self.fallback

    def __missing__(self, choice: object) -> Function:
        if callable(choice) and not isinstance(choice, type):  # as numpy.float32 is
            return choice
        if isinstance(choice, Module):
            return self.setdefault(choice, self.export_of(choice))
        if known := self._by_spelling.get(repr(choice)):
            return known
        values = choice if isinstance(choice, tuple) else (choice,)
        export = self.export_of(self._module_for(choice, values))
        if has_equal_variant(self.module, zip(self.module._declaration.macros, values, strict=False)):
            return self._by_spelling.setdefault(repr(choice), export)
        return self.setdefault(choice, export)

    def _module_for(self, choice: object, values: tuple[object, ...]) -> Module:
        macros = self.module._declaration.macros
        if choice is None and not (self.chooser and macros):
            return self.module
        if len(values) != len(macros):
            raise ValueError(
                f"{self.signature.name}: variant= gave {choice!r}, but module {self.module.name} "
                + (f"takes one value for each of {macros}" if macros else "has no variants")
            )
        return self.module.variant(**dict(zip(macros, values, strict=True)))


def has_equal_variant(module: Module, chosen: Iterable[tuple[str, object]]) -> bool:
    """Such as 1.0 beside 1, or -0.0 beside 0.0, which would be one key in a dict."""
    return any(
        module._declaration.takes(macro, other)
        for macro, value in chosen
        for other in _equal_spellings(macro_text(value))
    )


def _equal_spellings(text: str) -> set[str]:
    try:
        number = float(text)
    except ValueError:
        return set()
    whole = [str(int(number))] if number.is_integer() else []
    return {str(number), *whole, *(["0.0", "-0.0"] if number == 0 else [])} - {text}
