"""@jitops.op: an export as a torch.library op."""

import re
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, Protocol, TypeVar, cast

import torch

from jitops.module import Module
from jitops.stubs import StubSignature
from jitops.torch_autograd import Autograd
from jitops.torch_entry import compile_entry

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result", covariant=True)

# Users' ops have a namespace of their own, so that the shipped ops' names never depend on import order.
_SHIPPED, _USERS = "jitops", "jitops_ext"
_libraries = {namespace: torch.library.Library(namespace, "FRAGMENT") for namespace in (_SHIPPED, _USERS)}
_taken_names: set[tuple[str, str]] = set()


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
        exports = _Exports(module, export or stub.__name__, signature, fallback)
        shipped = stub.__module__.startswith("jitops.")
        library = _libraries[_SHIPPED if shipped else _USERS]
        overload = _define(
            library, name or (stub.__name__ if shipped else f"{stub.__module__}.{stub.__name__}"), signature
        )
        autograd = Autograd(overload, signature)
        entry, run = compile_entry(stub, signature, overload, variant, exports, fallback, autograd)
        library.impl(overload, run, "CompositeExplicitAutograd")
        library.impl(overload, _meta_kernel(stub, signature, overload), "Meta")
        library.impl(overload, autograd.kernel, "Autograd")
        vars(entry).update(overload=overload, register_autograd=autograd.register)
        return cast(Op[Parameters, Result], entry)

    return decorate


class _Exports(dict[object, Callable[..., Any]]):
    """The export in each variant, by what the op's `variant` function returned."""

    def __init__(
        self, module: Module, name: str, signature: StubSignature, fallback: Callable[..., Any] | None
    ) -> None:
        self.module, self.name, self.signature, self.has_fallback = module, name, signature, bool(fallback)
        if fallback:
            self[fallback] = torch.no_grad()(fallback)

    def __missing__(self, key: object) -> Callable[..., Any]:
        if callable(key):
            return key
        module = key if isinstance(key, Module) else self.module
        if module is not key and len(module.variants) > 1:
            values = key if isinstance(key, tuple) else (key,)
            module = module.variant(**dict(zip(module.variants[0], values, strict=True)))
        library = module._only_library()
        self[key] = library.export(self.name, self.signature.expectation(), has_fallback=self.has_fallback)
        return self[key]


def _define(library: torch.library.Library, name: str, signature: StubSignature) -> torch._ops.OpOverload:
    """An op that is declared again, as after an edit in a notebook, gets a name of its own."""
    base = unique = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")
    serial = 1
    while (library.ns, unique) in _taken_names:
        serial += 1
        unique = f"{base}_{serial}"
    _taken_names.add((library.ns, unique))
    library.define(unique + signature.schema(), tags=(torch.Tag.pt2_compliant_tag,))
    return cast(torch._ops.OpOverload, getattr(getattr(torch.ops, library.ns), unique).default)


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
