"""A typed Python stub, read as a torch schema and as the C++ signature that it expects."""

import inspect
import sys
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from jitops.loader.library import Stub
from jitops.loader.native import launcher
from jitops.pytorch import kinds
from jitops.pytorch.kinds import Kind


class StubSignature:
    """Its methods take `arguments` as one value for each parameter in order, the keyword-only ones too."""

    def __init__(
        self, stub: Callable[..., Any], mutates: Sequence[str], export_allocates: bool = False
    ) -> None:
        self.name, self.module = stub.__name__, stub.__module__
        self.sharding_rule: Callable[..., Any] | None = None
        parameters = list(inspect.signature(stub).parameters.values())
        self.names = [parameter.name for parameter in parameters]
        self.positional_count = sum(each.kind is not each.KEYWORD_ONLY for each in parameters)
        self.defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
        hints = typing.get_type_hints(stub, include_extras=True)
        self.kinds = [self._kind_of(parameter, hints) for parameter in parameters]
        self.tensors = [i for i, kind in enumerate(self.kinds) if kind.has_tensors]
        self.single_tensors = [i for i in self.tensors if not self.kinds[i].is_list]
        self.tensor_lists = [i for i in self.tensors if self.kinds[i].is_list]

        mutates = [mutates] if isinstance(mutates, str) else mutates
        self.mutated = [i for i in self.tensors if self.names[i] in mutates]
        if unknown := set(mutates) - {self.names[i] for i in self.mutated}:
            raise ValueError(f"{self.name}: mutates names {sorted(unknown)}, but it has no such tensors")

        self._read_results(typing.get_type_hints(stub).get("return", type(None)))
        if export_allocates and self.result_count != 1:
            raise TypeError(f"{self.name} must return one Tensor, since its export allocates it")
        self.export_allocates = export_allocates
        self.results_passed = 0 if export_allocates else self.result_count
        if (count := self.results_passed + len(self.names)) > launcher.MAX_ARGUMENTS:
            raise TypeError(
                f"{self.name} has {count} parameters and tensor results, "
                f"but an export takes at most {launcher.MAX_ARGUMENTS} arguments"
            )

    def _kind_of(self, parameter: inspect.Parameter, hints: dict[str, Any]) -> Kind:
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if variadic or not (kind := kinds.of(hints.get(parameter.name))):
            raise TypeError(f"{self.name}: annotate {parameter.name} as {kinds.CHOICES}")
        return kind

    def _read_results(self, returned: Any) -> None:
        self._scalar = Kind(returned) if returned in (int, float, bool) else None
        self.returns_scalar = self._scalar is not None
        several = typing.get_origin(returned) is tuple and len(typing.get_args(returned)) > 1
        results = typing.get_args(returned) if several else [returned]
        self.result_count = 0 if self._scalar or returned is type(None) else len(results)
        if self.result_count and any(result is not torch.Tensor for result in results):
            raise TypeError(f"{self.name} must return None, a Tensor, a tuple of Tensors or one scalar")

    def schema(self, *, with_defaults: bool) -> str:
        defaults = self._schema_defaults() if with_defaults else {}
        parameters = [
            f"{kind.in_schema(f'(a{i}!)' if i in self.mutated else '')} {name}{defaults.get(i, '')}"
            for i, (name, kind) in enumerate(zip(self.names, self.kinds, strict=True))
        ]
        if self.positional_count < len(parameters):
            parameters.insert(self.positional_count, "*")
        results = ", ".join([self._scalar.in_schema()] if self._scalar else ["Tensor"] * self.result_count)
        return f"({', '.join(parameters)}) -> ({results})"

    def _schema_defaults(self) -> dict[int, str]:
        found = {}
        for i, name in reversed(list(enumerate(self.names))):
            if name in self.defaults and (text := self.kinds[i].default_in_schema(self.defaults[name])):
                found[i] = f"={text}"
            elif i < self.positional_count:
                break  # no positional parameter before it may have one
        return found

    def expectation(self) -> Stub:
        letters = [kind.letter(i in self.mutated) for i, kind in enumerate(self.kinds)]
        result_names = [f"result {i + 1}" for i in range(self.results_passed)]
        returned = self._scalar.letter() if self._scalar else "t" if self.export_allocates else "v"
        return Stub((*result_names, *self.names), returned + "T" * self.results_passed + "".join(letters))

    def complete(self, positional: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Any, ...]:
        """The arguments of a call from the dispatcher, which leaves out those that equal their defaults."""
        rest = self.names[len(positional) :]
        return (*positional, *(keywords[name] if name in keywords else self.defaults[name] for name in rest))

    def call(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        """Calls the stub, or its op."""
        count = self.positional_count
        return function(*arguments[:count], **dict(zip(self.names[count:], arguments[count:], strict=True)))

    def by_position(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The stub or its op, made to take `arguments` spread out."""
        if self.positional_count == len(self.names):
            return function
        return lambda *arguments: self.call(function, arguments)

    def register_sharding(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        if self.returns_scalar or self.tensor_lists:
            raise TypeError(
                f"{self.name} can have no sharding rule: it returns a scalar, or takes a list of tensors"
            )
        self.sharding_rule = rule
        return rule

    def sharded(self, op: Callable[..., Any], arguments: Sequence[Any]) -> Callable[[], Any] | None:
        """The call of the op on each rank's part, if it is given a DTensor and has a rule."""
        dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
        if not (dtensor and dtensor in map(type, arguments)):
            return None
        from jitops.pytorch import sharding

        rule = sharding.rule_of(self)
        return rule and partial(sharding.run, self, op, rule, arguments)

    def named_tensors(
        self, arguments: Sequence[Any], among: Sequence[int] | None = None
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Those that are given, in lists too."""
        for i in self.tensors if among is None else among:
            if self.kinds[i].is_list:
                yield from ((f"{self.names[i]}[{j}]", item) for j, item in enumerate(arguments[i]))
            elif arguments[i] is not None:
                yield self.names[i], arguments[i]
