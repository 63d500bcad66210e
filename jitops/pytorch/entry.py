"""The Python function that users call for an op, with its way round torch's dispatcher.

It is compiled once per op, so that it has the stub's own parameters and defaults. A wrapper of *args and
**kwargs would pack and bind them on each call, and all ops would share torch.compile's limit on recompiles.
"""

import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from jitops.base import torch_private
from jitops.base.errors import Declined, UnusableTensorError  # noqa: F401  (used in _TEMPLATE)
from jitops.base.torch_private import Overload
from jitops.loader.library import GivenUp  # noqa: F401  (used in _TEMPLATE)
from jitops.loader.native import launcher
from jitops.pytorch.autograd import Autograd
from jitops.pytorch.choosing import Exports
from jitops.pytorch.stubs import StubSignature

Function = Callable[..., Any]

launcher.configure_guard(
    torch.Tensor,
    torch.nn.Parameter,
    torch_private.mode_probes(),
    torch.is_grad_enabled,
    vars(forward_ad),
    torch_private.DUAL_LEVEL,
)
_is_compiling, _is_plain = torch.compiler.is_dynamo_compiling, launcher.is_plain
_is_plain_but_for_grad = launcher.is_plain_but_for_grad
_autograd_comes_first = torch_private.autograd_comes_first()
_increment_versions = torch_private.version_incrementer()

_SCALAR_TYPES: dict[type, tuple[type, ...]] = {
    bool: (numbers.Integral, torch.SymBool),
    int: (numbers.Integral, torch.SymInt),
    float: (numbers.Real, torch.SymInt, torch.SymFloat),
}

# Its own names start with two underscores, to stay clear of the stub's parameters.
_TEMPLATE = """
def enclose(__signature, __stub, __exports, __chooser, __autograd):
    __overload = __record = None

    def __dispatch_to(overload):
        nonlocal __overload
        __overload = overload

    def __run({arguments}):
        __key = {key}
        __export = __exports[__key]
        {results} = __stub({arguments})
        try:
            __scalar = __export({export_arguments})
        except (GivenUp, Declined) as __error:
            __scalar = __exports.recover(__error, __key, {export_arguments})
        {after}
        return {returned}

    def __forward(__context, {arguments}):
        try:
            __results = __run({arguments})
        except UnusableTensorError:
            __results = _dispatch(__overload, __signature, {arguments})
        if __autograd.setup_context:
            __autograd.setup_context(__context, {inputs}, __results)
        return __results

    def __start_recording():
        nonlocal __record
        __record = torch_private.bare_apply(__autograd.function(__forward))
        return __record

    def {name}({arguments}):
        if _is_compiling():
            return __overload({arguments})
        if _is_plain({guarded}):
            try:
                return __run({arguments})
            except UnusableTensorError:
                pass
        elif {is_differentiable} and _is_plain_but_for_grad({guarded}) and _autograd_comes_first(__overload):
            return (__record or __start_recording())({arguments})
        return _dispatch(__overload, __signature, {arguments})

    return {name}, __run, __dispatch_to
"""


def compile_entry(
    stub: Function,
    signature: StubSignature,
    exports: Exports,
    autograd: Autograd,
) -> tuple[Function, Function, Callable[[Overload], None]]:
    """The function for users, the kernel that it or the dispatcher runs, and the way to give it its op."""
    names, arguments = signature.names, ", ".join(signature.names)
    results = [f"__result{index}" for index in range(signature.result_count)]
    tensors = [names[index] for index in dict.fromkeys(signature.required + signature.tensors)]
    source = _TEMPLATE.format(
        name=stub.__name__,
        arguments=arguments,
        inputs=f"({''.join(f'{name}, ' for name in names)})",
        key=exports.key_source,
        is_differentiable=autograd.is_possible,
        results=", ".join(results) or "__nothing",
        export_arguments=", ".join([*results, *names]),
        after=f"_mark_written({', '.join(names[i] for i in signature.mutated)})" if signature.mutated else "",
        returned=", ".join(results) or "__scalar",
        guarded=", ".join([str(len(signature.required)), *tensors]),
    )
    # torch.compile looks a function's globals up in its module, so they must be this module's own.
    defined: dict[str, Any] = {}
    exec(compile(source, f"<jitops.op {stub.__name__}>", "exec"), globals(), defined)
    entry, run, dispatch_to = defined["enclose"](signature, stub, exports, exports.chooser, autograd)
    # Not functools.wraps: whoever follows __wrapped__ would call the stub, which computes nothing.
    for attribute in ("__defaults__", "__module__", "__qualname__", "__doc__", "__annotations__"):
        setattr(entry, attribute, getattr(stub, attribute))
    return entry, run, dispatch_to


def _mark_written(*tensors: torch.Tensor | None) -> None:
    # Or autograd would differentiate through a saved tensor's new contents.
    _increment_versions([tensor for tensor in tensors if tensor is not None])


def _dispatch(overload: Overload, signature: StubSignature, *arguments: Any) -> Any:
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
