"""@jitops.op: an export as a torch.library op."""

import inspect
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar, cast

import torch

from jitops.base import torch_private
from jitops.base.torch_private import Overload
from jitops.loader.module import Module
from jitops.loader.table import Table
from jitops.pytorch.autograd import Autograd
from jitops.pytorch.choosing import ByFunction, ByTable, Exports
from jitops.pytorch.entry import compile_entry
from jitops.pytorch.kinds import HostTensor
from jitops.pytorch.names import Namespace
from jitops.pytorch.stubs import StubSignature

if TYPE_CHECKING:
    from jitops.pytorch.tuning import Tuning

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result", covariant=True)

# Without this, the Inductor of torch 2.6 makes every input contiguous, which would copy a whole KV cache.
_TAKES_VIEWS = () if hasattr(torch.Tag, "needs_exact_strides") else (torch.Tag.needs_fixed_stride_order,)
# Users' ops have a namespace of their own, so that the shipped ops' names never depend on import order.
_SHIPPED, _USERS = Namespace("jitops", _TAKES_VIEWS), Namespace("jitops_ext")

# register_fake asks which module calls it. Without this, finding out goes through every imported one.
inspect.modulesbyfile.setdefault(inspect.getabsfile(sys.modules[__name__]), __name__)


class Op(Protocol[Parameters, Result]):
    """What @jitops.op returns: a function with the stub's signature."""

    overload: Overload

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result: ...

    def register_autograd(
        self, backward: Callable[..., Any], *, setup_context: Callable[..., None] | None = None
    ) -> None:
        """As torch.library.register_autograd."""

    def register_sharding(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        """Lets the op take DTensors. `rule` takes its arguments by name, and lists ways to divide them."""


def op(
    module: "Module | Table | Tuning",
    *,
    mutates: Sequence[str] = (),
    variant: Callable[..., Any] | None = None,
    fallback: Callable[..., Any] | None = None,
    export: str | None = None,
    name: str | None = None,
    export_allocates: bool = False,
) -> Callable[[Callable[Parameters, Result]], Op[Parameters, Result]]:
    """Makes a torch op of the export that is named like the decorated stub, or `export`.

    The stub's body allocates and returns the results, if there are any. The export then receives those,
    followed by the stub's arguments.

    module: the op's Module, a Table that chooses among the variants of one or several, or jitops.tune(...).
    mutates: the parameters that the export writes.
    variant: takes the stub's arguments, and gives the value of the module's macro, or a tuple of them. It may
        also give a Module to call, such as one for a single arch, with its variant chosen, or a function
        that takes the export's arguments, such as `fallback`.
    fallback: takes the export's arguments and does its work in plain torch, for JITOPS_FALLBACK.
    name: the op's name under torch.ops.jitops_ext.
    export_allocates: the export returns the one result, from jitops::new_tensor. The body then runs only on
        fake tensors, where torch.library.get_ctx().new_dynamic_size() stands for a size that is not known.
    """
    if not isinstance(module, Module | Table):
        from jitops.pytorch import tuning  # which other ops do not need

        if not isinstance(module, tuning.Tuning):
            raise TypeError("@jitops.op takes the stub's module or table: write @jitops.op(kernels)")
    if isinstance(module, Table) and variant:
        raise TypeError("a table chooses the variant, so pass no variant= with it")
    if isinstance(module, Module) and variant is None and not module._library:
        raise TypeError(
            f"module {module.name} has variants: pass a jitops.table.Table, or variant=, a function that "
            "chooses one"
        )

    def decorate(stub: Callable[Parameters, Result]) -> Op[Parameters, Result]:
        signature = StubSignature(stub, mutates, export_allocates)
        common = (export or stub.__name__, signature, fallback)
        exports: Exports
        if isinstance(module, Table):
            exports = ByTable(module, *common)
        elif isinstance(module, Module):
            exports = ByFunction(module, variant, *common)
        else:
            exports = tuning.ByTuning(module, variant, *common)
        autograd, is_shipped = Autograd(signature), stub.__module__.startswith("jitops.")
        entry, run, dispatch_to = compile_entry(stub, signature, exports, autograd)

        def implement(library: torch.library.Library, overload: Overload) -> None:
            library.impl(overload, run, "CompositeExplicitAutograd")
            fake = _fake_kernel(stub, signature, overload)
            # register_fake takes a millisecond, and only mixed devices and unknown sizes need it.
            if (
                is_shipped
                and not export_allocates
                and not any(kind.item is HostTensor for kind in signature.kinds)
            ):
                library.impl(overload, fake, "Meta")
            else:
                torch.library.register_fake(overload, fake, lib=library)
            autograd.implement(library, overload)
            dispatch_to(overload)
            vars(entry).update(
                overload=overload,
                register_autograd=autograd.register,
                register_sharding=signature.register_sharding,
            )

        if is_shipped:
            # Saved graphs hold these schemas, which have no defaults.
            _SHIPPED.declare(name or stub.__name__, signature.schema(with_defaults=False), implement)
        else:
            _USERS.declare(
                name or f"{stub.__module__}.{stub.__name__}", signature.schema(with_defaults=True), implement
            )
        return cast(Op[Parameters, Result], entry)

    return decorate


def _fake_kernel(
    stub: Callable[..., Any], signature: StubSignature, overload: Overload
) -> Callable[..., Any]:
    def fake(*positional: Any, **keywords: Any) -> Any:
        arguments = signature.complete(positional, keywords)
        # One meta tensor brings the whole call here, where real outputs would be left unwritten.
        is_meta = {name: tensor.is_meta for name, tensor in signature.named_tensors(arguments)}
        if len(set(is_meta.values())) > 1:
            culprit = max(is_meta, key=is_meta.__getitem__)
            raise ValueError(f"{signature.name}: {culprit} is on the meta device, but other tensors are not")
        if signature.returns_scalar:
            raise torch_private.data_dependent_error(overload)
        return signature.call(stub, arguments)

    return fake
