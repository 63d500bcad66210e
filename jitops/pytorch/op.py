"""@jitops.op: an export as a torch.library op."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, ParamSpec, Protocol, TypeVar, cast

import torch

from jitops.loader.module import Module
from jitops.pytorch.autograd import Autograd
from jitops.pytorch.entry import compile_entry
from jitops.pytorch.names import Namespace
from jitops.pytorch.stubs import StubSignature

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result", covariant=True)

# Users' ops have a namespace of their own, so that the shipped ops' names never depend on import order.
_SHIPPED, _USERS = Namespace("jitops"), Namespace("jitops_ext")


class Op(Protocol[Parameters, Result]):
    """What @jitops.op returns: a function with the stub's signature."""

    overload: torch._ops.OpOverload

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result: ...

    def register_autograd(
        self, backward: Callable[..., Any], *, setup_context: Callable[..., None] | None = None
    ) -> None:
        """As torch.library.register_autograd."""


def op(
    module: Module,
    *,
    mutates: Sequence[str] = (),
    variant: Callable[..., Any] | None = None,
    fallback: Callable[..., Any] | None = None,
    export: str | None = None,
    name: str | None = None,
) -> Callable[[Callable[Parameters, Result]], Op[Parameters, Result]]:
    """Makes a torch op of the export that is named like the decorated stub, or `export`.

    The stub's body allocates and returns the results, if there are any. The export then receives those,
    followed by the stub's arguments.

    mutates: the parameters that the export writes.
    variant: takes the stub's arguments, and gives the value of the module's macro, or a tuple of them. It may
        also give a Module to call, such as one for a single arch, with its variant chosen, or a function
        that takes the export's arguments, such as `fallback`.
    fallback: takes the export's arguments and does its work in plain torch, for JITOPS_FALLBACK.
    name: the op's name under torch.ops.jitops_ext.
    """
    if not isinstance(module, Module):
        raise TypeError("@jitops.op takes the stub's module: write @jitops.op(kernels)")
    if variant is None and len(module.variants) > 1:
        raise TypeError(f"module {module.name} has variants: pass variant=, a function that chooses one")

    def decorate(stub: Callable[Parameters, Result]) -> Op[Parameters, Result]:
        signature = StubSignature(stub, mutates)
        exports = _Exports(
            module, export or stub.__name__, signature, fallback, is_chosen=variant is not None
        )
        autograd = Autograd(signature)
        entry, run, dispatch_to = compile_entry(stub, signature, variant, exports, fallback, autograd)

        def implement(library: torch.library.Library, overload: torch._ops.OpOverload) -> None:
            library.impl(overload, run, "CompositeExplicitAutograd")
            library.impl(overload, _meta_kernel(stub, signature, overload), "Meta")
            library.impl(overload, autograd.kernel, "Autograd")
            autograd.overload = overload
            dispatch_to(overload)
            vars(entry).update(overload=overload, register_autograd=autograd.register)

        if stub.__module__.startswith("jitops."):
            _SHIPPED.declare(name or stub.__name__, signature.schema(), implement)
        else:
            _USERS.declare(name or f"{stub.__module__}.{stub.__name__}", signature.schema(), implement)
        return cast(Op[Parameters, Result], entry)

    return decorate


class _Exports(dict[object, Callable[..., Any]]):
    """The export in each variant, by what the op's `variant` function returned, or by None if it has none."""

    def __init__(
        self,
        module: Module,
        name: str,
        signature: StubSignature,
        fallback: Callable[..., Any] | None,
        *,
        is_chosen: bool,
    ) -> None:
        self.module, self.name, self.signature, self.has_fallback = module, name, signature, bool(fallback)
        self.by_spelling: dict[str, Callable[..., Any]] = {}
        self.is_chosen = is_chosen
        if fallback:
            self[fallback] = torch.no_grad()(fallback)

    def __missing__(self, choice: object) -> Callable[..., Any]:
        if callable(choice) and not isinstance(choice, type):  # as numpy.float32 is
            return choice
        if known := self.by_spelling.get(repr(choice)):
            return known
        values = choice if isinstance(choice, tuple) else (choice,)
        library = self._module_for(choice, values)._only_library()
        export = library.export(self.name, self.signature.expectation(), has_fallback=self.has_fallback)
        if not isinstance(choice, Module) and self._has_equal_variants:
            self.by_spelling[repr(choice)] = export
        else:
            self[choice] = export
        return export

    @cached_property
    def _has_equal_variants(self) -> bool:
        """Such as 1 and 1.0, or 0.0 and -0.0, which would be one key."""
        variants = self.module.variants
        return len({tuple(map(_value_of, variant.values())) for variant in variants}) < len(variants)

    def _module_for(self, choice: object, values: tuple[object, ...]) -> Module:
        if isinstance(choice, Module):
            return choice
        macros = list(self.module.variants[0])
        if choice is None and not (self.is_chosen and macros):
            return self.module
        if len(values) != len(macros):
            raise ValueError(
                f"{self.signature.name}: variant= gave {choice!r}, but module {self.module.name} "
                + (f"takes one value for each of {macros}" if macros else "has no variants")
            )
        return self.module.variant(**dict(zip(macros, values, strict=True)))


def _value_of(macro_text: str) -> float | str:
    try:
        return float({"True": "1", "False": "0"}.get(macro_text, macro_text))
    except ValueError:
        return macro_text


def _meta_kernel(
    stub: Callable[..., Any], signature: StubSignature, overload: torch._ops.OpOverload
) -> Callable[..., Any]:
    def meta(*arguments: Any) -> Any:
        # One meta tensor brings the whole call here, where real outputs would be left unwritten.
        is_meta = {
            signature.names[i]: arguments[i].is_meta for i in signature.tensors if arguments[i] is not None
        }
        if not all(is_meta.values()):
            culprit = max(is_meta, key=is_meta.__getitem__)
            raise ValueError(f"{signature.name}: {culprit} is on the meta device, but other tensors are not")
        if signature.returns_scalar:
            raise torch._subclasses.fake_tensor.DataDependentOutputException(overload)
        return stub(*arguments)

    return meta
