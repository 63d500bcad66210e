"""The Python function that users call for an op, with its way round torch's dispatcher.

It is compiled once per op, so that it has the stub's own parameters and defaults. A wrapper of *args and
**kwargs would pack and bind them on each call, and all ops would share torch.compile's limit on recompiles.
"""

import numbers
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.autograd import forward_ad

from jitops.base.errors import UnusableTensorError  # noqa: F401  (used in _TEMPLATE)
from jitops.loader.library import GivenUp  # noqa: F401  (used in _TEMPLATE)
from jitops.loader.native import launcher
from jitops.pytorch.autograd import Autograd
from jitops.pytorch.stubs import StubSignature

Function = Callable[..., Any]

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
_is_compiling, _is_plain = torch.compiler.is_dynamo_compiling, launcher.is_plain
_is_plain_but_for_grad = launcher.is_plain_but_for_grad
_AUTOGRAD = torch._C._dispatch_key_parse("AutogradFunctionality")
_AUTOCASTS = ("AutocastCPU", "AutocastCUDA")

_SCALAR_TYPES: dict[type, tuple[type, ...]] = {
    bool: (numbers.Integral, torch.SymBool),
    int: (numbers.Integral, torch.SymInt),
    float: (numbers.Real, torch.SymInt, torch.SymFloat),
}

# Its own names start with two underscores, to stay clear of the stub's parameters.
_TEMPLATE = """
def enclose(__signature, __record, __stub, __variant, __exports, __fallback):
    __overload = None

    def __dispatch_to(overload):
        nonlocal __overload
        __overload = overload

    def __run({arguments}):
        __export = __exports[{variant}]
        {results} = __stub({arguments})
        try:
            __scalar = __export({export_arguments})
        except GivenUp:
            __scalar = _without_grad(__fallback, {export_arguments})
        {after}
        return {returned}

    def {name}({arguments}):
        if _is_compiling():
            return __overload({arguments})
        if _is_plain({guarded}):
            try:
                return __run({arguments})
            except UnusableTensorError:
                pass
        elif __record and _is_plain_but_for_grad({guarded}) and _autograd_comes_first(__overload):
            return __record({arguments})
        return _dispatch(__overload, __signature, {arguments})

    return {name}, __run, __dispatch_to
"""


def compile_entry(
    stub: Function,
    signature: StubSignature,
    variant: Function | None,
    exports: Mapping[object, Function],
    fallback: Function | None,
    autograd: Autograd,
) -> tuple[Function, Function, Callable[[torch._ops.OpOverload], None]]:
    """The function for users, the kernel that it or the dispatcher runs, and the way to give it its op."""
    names, arguments = signature.names, ", ".join(signature.names)
    results = [f"__result{index}" for index in range(signature.result_count)]
    tensors = [names[index] for index in dict.fromkeys(signature.required + signature.tensors)]
    source = _TEMPLATE.format(
        name=stub.__name__,
        arguments=arguments,
        variant=f"__variant({arguments})" if variant else None,
        results=", ".join(results) or "__nothing",
        export_arguments=", ".join([*results, *names]),
        after=f"_mark_written({', '.join(names[i] for i in signature.mutated)})" if signature.mutated else "",
        returned=", ".join(results) or "__scalar",
        guarded=", ".join([str(len(signature.required)), *tensors]),
    )
    # torch.compile looks a function's globals up in its module, so they must be this module's own.
    defined: dict[str, Any] = {}
    exec(compile(source, f"<jitops.op {stub.__name__}>", "exec"), globals(), defined)
    # Autograd calls the entry again with grad mode off, and that call is plain.
    record = autograd.recording(lambda *arguments: entry(*arguments)) if autograd.is_possible else None
    entry: Function
    entry, run, dispatch_to = defined["enclose"](signature, record, stub, variant, exports, fallback)
    # Not functools.wraps: whoever follows __wrapped__ would call the stub, which computes nothing.
    for attribute in ("__defaults__", "__module__", "__qualname__", "__doc__", "__annotations__"):
        setattr(entry, attribute, getattr(stub, attribute))
    return entry, run, dispatch_to


def _autograd_comes_first(overload: torch._ops.OpOverload) -> bool:
    """Whether the dispatcher would go straight to the op's autograd kernel."""
    # Inference mode and the inside of another op's kernel exclude autograd, whatever grad mode says.
    if torch._C._dispatch_tls_is_dispatch_key_excluded(_AUTOGRAD):
        return False
    return not (
        torch._C._is_any_autocast_enabled()
        and any(torch._C._dispatch_has_kernel_for_dispatch_key(overload.name(), key) for key in _AUTOCASTS)
    )


def _without_grad(function: Function, *arguments: Any) -> Any:
    with torch.no_grad():
        return function(*arguments)


def _mark_written(*tensors: torch.Tensor | None) -> None:
    # Or autograd would differentiate through a saved tensor's new contents.
    _increment_versions([tensor for tensor in tensors if tensor is not None])


def _increment_one_by_one(tensors: list[Any]) -> None:
    for tensor in tensors:
        if not tensor.is_inference():
            torch._C._increment_version(tensor)


_increment_versions = torch._C._increment_version if torch.__version__ >= "2.5" else _increment_one_by_one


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
    for index, kind in signature.scalars.items():
        value = arguments[index]
        if not isinstance(value, _SCALAR_TYPES[kind]) and not isinstance(value, torch.fx.Proxy):
            raise TypeError(
                f"{signature.name}: {signature.names[index]} must be {kind.__name__}, not {type(value)}"
            )
    return overload(*arguments)
