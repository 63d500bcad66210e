"""A typed Python stub, read as a torch schema and as the C++ signature that it expects."""

import inspect
import typing
from collections.abc import Callable, Sequence
from typing import Any

import torch

from jitops.loader.library import Stub
from jitops.loader.native import launcher

# An annotation's name in a torch schema, and its letter in abi.h.
_TENSORS: dict[object, tuple[str, str]] = {
    torch.Tensor: ("Tensor", "t"),
    torch.Tensor | None: ("Tensor?", "o"),
}
_SCALARS: dict[object, tuple[str, str]] = {int: ("SymInt", "i"), float: ("float", "f"), bool: ("bool", "b")}


class StubSignature:
    def __init__(self, stub: Callable[..., Any], mutates: Sequence[str]) -> None:
        self.name = stub.__name__
        self._parameters = list(inspect.signature(stub).parameters.values())
        self.names = [parameter.name for parameter in self._parameters]
        hints = typing.get_type_hints(stub)
        self._types = [self._type_of(parameter, hints) for parameter in self._parameters]
        self.tensors = [i for i, (_, letter) in enumerate(self._types) if letter in "to"]
        self.scalars: dict[int, type] = {
            i: hints[name] for i, name in enumerate(self.names) if i not in self.tensors
        }
        self.required = [i for i, (_, letter) in enumerate(self._types) if letter == "t"]

        mutates = [mutates] if isinstance(mutates, str) else mutates
        self.mutated = [i for i in self.tensors if self.names[i] in mutates]
        if unknown := set(mutates) - {self.names[i] for i in self.mutated}:
            raise ValueError(f"{self.name}: mutates names {sorted(unknown)}, but it has no such tensors")

        returned = hints.get("return", type(None))
        self._scalar = _SCALARS.get(returned)
        self.returns_scalar = self._scalar is not None
        several = typing.get_origin(returned) is tuple and len(typing.get_args(returned)) > 1
        results = (
            ()
            if self._scalar or returned is type(None)
            else typing.get_args(returned)
            if several
            else [returned]
        )
        if any(result is not torch.Tensor for result in results):
            raise TypeError(f"{self.name} must return None, a Tensor, a tuple of Tensors or one scalar")
        self.result_count = len(results)
        if (count := self.result_count + len(self.names)) > launcher.MAX_ARGUMENTS:
            raise TypeError(
                f"{self.name} has {count} parameters and tensor results, "
                f"but an export takes at most {launcher.MAX_ARGUMENTS} arguments"
            )

    def _type_of(self, parameter: inspect.Parameter, hints: dict[str, Any]) -> tuple[str, str]:
        hint = hints.get(parameter.name)
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if variadic or not (found := _TENSORS.get(hint) or _SCALARS.get(hint)):
            raise TypeError(
                f"{self.name}: annotate {parameter.name} as Tensor, Tensor | None, int, float or bool"
            )
        if parameter.kind is parameter.KEYWORD_ONLY:
            raise TypeError(f"{self.name}: {parameter.name} is keyword-only, but an export takes positions")
        return found

    def schema(self) -> str:
        parameters = [
            f"{kind.replace('Tensor', f'Tensor(a{i}!)') if i in self.mutated else kind} {name}"
            for i, (name, (kind, _)) in enumerate(zip(self.names, self._types, strict=True))
        ]
        results = ", ".join([self._scalar[0]] if self._scalar else ["Tensor"] * self.result_count)
        return f"({', '.join(parameters)}) -> ({results})"

    def expectation(self) -> Stub:
        letters = [
            letter.upper() if i in self.mutated else letter for i, (_, letter) in enumerate(self._types)
        ]
        result_names = [f"result {i + 1}" for i in range(self.result_count)]
        returned = self._scalar[1] if self._scalar else "v"
        return Stub((*result_names, *self.names), returned + "T" * self.result_count + "".join(letters))
