"""@jitops.op: an export as a torch.library op, with a way round the dispatcher for plain eager calls."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, Protocol, TypeVar, cast

import torch
from torch.autograd import forward_ad

from jitops.errors import UnusableTensorError  # noqa: F401  (used in _ENTRY)
from jitops.library import GivenUp
from jitops.module import Module
from jitops.native import launcher
from jitops.stubs import StubSignature
from jitops.torch_autograd import Autograd

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result", covariant=True)

_library = torch.library.Library("jitops", "FRAGMENT")
_taken_names: set[str] = set()

launcher.configure_guard(
    torch.Tensor,
    torch.nn.Parameter,
    (
        torch._C._is_torch_function_mode_enabled,
        torch._C._len_torch_dispatch_stack,
        torch._C._are_functorch_transforms_active,
        torch._C._is_tracing,
    ),
    torch.is_grad_enabled,
    vars(forward_ad),
)

# Compiled once per op, so that it has the stub's own parameters and defaults. A wrapper of *args and **kwargs
# would bind them by hand on each call, and all ops would share torch.compile's limit on recompiles.
_ENTRY = """
def enclose(__overload, __run, __dispatch):
    def {name}({arguments}):
        if _is_compiling():
            return __overload({arguments})
        if _is_plain({required}, {tensors}):
            try:
                return __run({arguments})
            except UnusableTensorError:
                pass
        return __dispatch({arguments})
    return {name}
"""
_is_compiling, _is_plain = torch.compiler.is_dynamo_compiling, launcher.is_plain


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
    variant: takes the stub's arguments, and gives the value of the module's macro, or a tuple of them.
    fallback: takes the export's arguments and does its work in plain torch, for JITOPS_FALLBACK.
    name: the op's name under torch.ops.jitops.
    """
    if not isinstance(module, Module):
        raise TypeError("@jitops.op takes the stub's module: write @jitops.op(kernels)")
    if variant is None and len(module.variants) > 1:
        raise TypeError(f"module {module.name} has variants: pass variant=, a function that chooses one")

    def decorate(stub: Callable[Parameters, Result]) -> Op[Parameters, Result]:
        signature = StubSignature(stub, mutates)
        exports = _Exports(module, export or stub.__name__, signature, fallback is not None)
        run = _runner(stub, signature, exports, variant, fallback)
        overload = _define(
            name or f"{stub.__module__}.{stub.__name__}".removeprefix("jitops.ops."), signature
        )
        entry = _compile_entry(stub, signature, overload, run)
        autograd = Autograd(overload, signature)
        _library.impl(overload, run, "CompositeExplicitAutograd")
        _library.impl(overload, _scalar_is_unknown(overload) if signature.returns_scalar else stub, "Meta")
        _library.impl(overload, autograd.kernel, "Autograd")
        vars(entry).update(overload=overload, register_autograd=autograd.register)
        return cast(Op[Parameters, Result], entry)

    return decorate


class _Exports(dict[object, Callable[..., Any]]):
    """The export in each variant, by what the op's `variant` function returned."""

    def __init__(self, module: Module, name: str, signature: StubSignature, has_fallback: bool) -> None:
        self.module, self.name, self.signature, self.has_fallback = module, name, signature, has_fallback

    def __missing__(self, key: object) -> Callable[..., Any]:
        module = self.module
        if len(module.variants) > 1:
            values = key if isinstance(key, tuple) else (key,)
            module = module.variant(**dict(zip(module.variants[0], values, strict=True)))
        library = module._only_library()
        self[key] = library.export(self.name, self.signature.expectation(), has_fallback=self.has_fallback)
        return self[key]


def _runner(
    stub: Callable[..., Any],
    signature: StubSignature,
    exports: _Exports,
    variant: Callable[..., Any] | None,
    fallback: Callable[..., Any] | None,
) -> Callable[..., Any]:
    result_count, mutated = signature.result_count, signature.mutated
    increment_version = torch._C._increment_version

    def run(*arguments: Any) -> Any:
        export = exports[variant and variant(*arguments)]
        results = stub(*arguments)
        outputs = (results,) if result_count == 1 else results if result_count else ()
        try:
            scalar = export(*outputs, *arguments)
        except GivenUp:
            with torch.no_grad():
                scalar = cast(Callable[..., Any], fallback)(*outputs, *arguments)
        if mutated:
            # Or autograd would differentiate through a saved tensor's new contents.
            increment_version([arguments[i] for i in mutated if arguments[i] is not None])
        return results if result_count else scalar

    return run


def _dispatch(overload: torch._ops.OpOverload, signature: StubSignature, *arguments: Any) -> Any:
    """The dispatcher's own errors for these cases are of the wrong class, or are internal assertions."""
    for index in signature.tensors:
        name, tensor = signature.names[index], arguments[index]
        if not torch.overrides.is_tensor_like(tensor) and (tensor is not None or index in signature.required):
            raise TypeError(f"{signature.name}: {name} must be a torch.Tensor, not {type(tensor)}")
        if (
            index in signature.mutated
            and type(tensor) is torch.Tensor
            and (tensor.is_neg() or tensor.is_conj())
        ):
            raise ValueError(f"{signature.name}: cannot write {name}, a negated or conjugated view")
    return overload(*arguments)


def _define(name: str, signature: StubSignature) -> torch._ops.OpOverload:
    """An op that is declared again, as after an edit in a notebook, gets a name of its own."""
    base = unique = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")
    serial = 1
    while unique in _taken_names:
        serial += 1
        unique = f"{base}_{serial}"
    _taken_names.add(unique)
    _library.define(unique + signature.schema(), tags=(torch.Tag.pt2_compliant_tag,))
    return cast(torch._ops.OpOverload, getattr(torch.ops.jitops, unique).default)


def _compile_entry(
    stub: Callable[..., Any],
    signature: StubSignature,
    overload: torch._ops.OpOverload,
    run: Callable[..., Any],
) -> Callable[..., Any]:
    source = _ENTRY.format(
        name=stub.__name__,
        arguments=", ".join(signature.names),
        required=len(signature.required),
        tensors=", ".join(signature.names[i] for i in dict.fromkeys(signature.required + signature.tensors)),
    )
    # torch.compile looks a function's globals up in its module, so they must be this module's own.
    defined: dict[str, Any] = {}
    exec(compile(source, f"<jitops.op {stub.__name__}>", "exec"), globals(), defined)
    entry = defined["enclose"](overload, run, functools.partial(_dispatch, overload, signature))
    # Not functools.wraps: whoever follows __wrapped__ would call the stub, which computes nothing.
    for attribute in ("__defaults__", "__module__", "__qualname__", "__doc__", "__annotations__"):
        setattr(entry, attribute, getattr(stub, attribute))
    return cast(Callable[..., Any], entry)


def _scalar_is_unknown(overload: torch._ops.OpOverload) -> Callable[..., None]:
    def meta(*arguments: Any) -> None:
        raise torch._subclasses.fake_tensor.DataDependentOutputException(overload)

    return meta
