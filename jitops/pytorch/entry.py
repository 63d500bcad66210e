"""The Python function that users call for an op, with its way round torch's dispatcher.

It is compiled once per op, so that it has the stub's own parameters and defaults. A wrapper of *args and
**kwargs would pack and bind them on each call, and all ops would share torch.compile's limit on recompiles.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.autograd import forward_ad

from jitops.base import torch_private
from jitops.base.errors import Declined, NotBuiltError, UnusableTensorError  # noqa: F401  (used in the templates)
from jitops.base.torch_private import Overload
from jitops.loader.library import GivenUp  # noqa: F401  (used in the templates)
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
_is_autograd_excluded = torch_private.autograd_exclusion_probe()
_is_autocasting, _has_autocast_kernel = torch_private.autocast_probe(), torch_private.has_autocast_kernel
_increment_versions = torch_private.version_incrementer()

# Its own names start with two underscores, to stay clear of the stub's parameters.
_ENTRY_TEMPLATE = """
def enclose(__signature, __kernels):
    __overload = None

    def __dispatch_to(overload):
        nonlocal __overload
        __overload = overload

    def {name}({parameters}):
        if _is_compiling():
            return __overload({traced})
        if (__is_plain := _is_plain({guarded})){lists_are_plain}:
            try:
                return __kernels.run({arguments})
            except UnusableTensorError:
                pass
        elif {is_differentiable} and __is_plain is None and not (
            _is_autograd_excluded() or (_is_autocasting() and _has_autocast_kernel(__overload))
        ):
            return __kernels.record({arguments})
        return _dispatch(__overload, __signature, {arguments})

    return {name}, __dispatch_to
"""
_KERNEL_TEMPLATE = """
def enclose(__stub, __exports, __chooser):
    __known = __exports.get

    def __run({arguments}):
        {run}
        {after}
        return {returned}

    return __run
"""
_RECORDING_TEMPLATE = """
def enclose(__signature, __stub, __exports, __chooser, __autograd):
    __known = __exports.get

    def forward(__context, {arguments}):
        try:
            {run}
            __results = {returned}
        except UnusableTensorError:
            __results = _dispatch(__autograd.overload, __signature, {arguments})
        if __autograd.setup_context:
            __autograd.setup_context(__context, ({arguments}), __results)
        return __results

    return forward
"""
# A subclass of dict answers get() sooner than a subscript.
_RUN_TEMPLATE = """__key = {key}
__export = __known(__key) or __exports[__key]
{allocate}
try:
    __answer = __export({arguments})
except (GivenUp, Declined, NotBuiltError) as __error:
    __answer = __exports.recover(__error, __key, {arguments})"""


def _enclosing(source: str, name: str) -> Function:
    # torch.compile looks a function's globals up in its module, so they must be this module's own.
    defined: dict[str, Function] = {}
    exec(compile(source, f"<jitops.op {name}>", "exec"), globals(), defined)
    return defined["enclose"]


def _spell_run(signature: StubSignature, exports: Exports, indent: int) -> dict[str, str]:
    """The statements that allocate the results and call the export, and the expression of what they give."""
    results = [f"__result{index}" for index in range(signature.results_passed)]
    allocate = f"{', '.join(results) or '__nothing'} = __stub({_spell_call(signature, signature.names)})"
    run = _RUN_TEMPLATE.format(
        key=exports.key_source,
        allocate="" if signature.export_allocates else allocate,
        arguments=", ".join([*results, *signature.names]),
    )
    return {"run": run.replace("\n", "\n" + " " * indent), "returned": ", ".join(results) or "__answer"}


def _kernel(signature: StubSignature, stub: Function, exports: Exports) -> Function:
    names = signature.names
    written = ["*" * signature.kinds[i].is_list + names[i] for i in signature.mutated]
    source = _KERNEL_TEMPLATE.format(
        arguments=", ".join(names),
        after=f"_mark_written({', '.join(written)})" if written else "",
        **_spell_run(signature, exports, indent=8),
    )
    run: Function = _enclosing(source, signature.name)(stub, exports, exports.chooser)
    # The dispatcher leaves out arguments that equal their defaults.
    run.__defaults__ = tuple(map(signature.defaults.get, names))
    return run


def _recorder(signature: StubSignature, stub: Function, exports: Exports, autograd: Autograd) -> Function:
    """The op's kernel, with its backward in the graph."""
    arguments = "".join(f"{name}, " for name in signature.names)
    source = _RECORDING_TEMPLATE.format(arguments=arguments, **_spell_run(signature, exports, indent=12))
    forward = _enclosing(source, signature.name)(signature, stub, exports, exports.chooser, autograd)
    return torch_private.bare_apply(autograd.function(forward))


class _Kernels:
    """Each is compiled on first use: that takes time, and a process calls few of the ops that it imports."""

    run: Function
    record: Function

    def __init__(
        self, signature: StubSignature, stub: Function, exports: Exports, autograd: Autograd
    ) -> None:
        def first_run(*arguments: Any, **keywords: Any) -> Any:
            self.run = _kernel(signature, stub, exports)
            return self.run(*arguments, **keywords)

        def first_record(*arguments: Any) -> Any:
            self.record = _recorder(signature, stub, exports, autograd)
            return self.record(*arguments)

        self.run, self.record = first_run, first_record


def compile_entry(
    stub: Function,
    signature: StubSignature,
    exports: Exports,
    autograd: Autograd,
) -> tuple[Function, Function, Callable[[Overload], None]]:
    """The function for users, the kernel that it or the dispatcher runs, and the way to give it its op."""
    names, kinds = signature.names, signature.kinds
    positional, keyword_only = names[: signature.positional_count], names[signature.positional_count :]
    required = [names[i] for i in signature.single_tensors if not kinds[i].is_optional]
    optional = [names[i] for i in signature.single_tensors if kinds[i].is_optional]
    traced = (
        f"_from_numpy({name})" if kind.has_numbers else name for name, kind in zip(names, kinds, strict=True)
    )
    source = _ENTRY_TEMPLATE.format(
        name=stub.__name__,
        parameters=", ".join([*positional, "*", *keyword_only] if keyword_only else names),
        arguments=", ".join(names),
        traced=_spell_call(signature, traced),
        # Autograd does not look inside a list, so the op's autograd kernel unpacks those.
        is_differentiable=autograd.is_possible and not signature.tensor_lists,
        guarded=", ".join([str(len(required)), *required, *optional]),
        lists_are_plain="".join(f" and _are_plain({names[i]})" for i in signature.tensor_lists),
    )
    kernels = _Kernels(signature, stub, exports, autograd)
    entry, dispatch_to = _enclosing(source, stub.__name__)(signature, kernels)
    # Not functools.wraps: whoever follows __wrapped__ would call the stub, which computes nothing.
    for attribute in (
        "__defaults__",
        "__kwdefaults__",
        "__module__",
        "__qualname__",
        "__doc__",
        "__annotations__",
    ):
        setattr(entry, attribute, getattr(stub, attribute))
    return entry, lambda *arguments, **keywords: kernels.run(*arguments, **keywords), dispatch_to


def _spell_call(signature: StubSignature, values: Iterable[str]) -> str:
    return ", ".join(
        value if i < signature.positional_count else f"{signature.names[i]}={value}"
        for i, value in enumerate(values)
    )


def _from_numpy(value: Any) -> Any:
    """torch.compile takes a NumPy scalar for a tensor, which the op's schema would refuse."""
    if isinstance(value, (list, tuple)):
        return [_from_numpy(item) for item in value]
    return value.item() if type(value).__module__ == "numpy" else value


def _are_plain(tensors: object) -> bool:
    return isinstance(tensors, (list, tuple)) and bool(_is_plain(len(tensors), *tensors))


def _mark_written(*tensors: torch.Tensor | None) -> None:
    # Or autograd would differentiate through a saved tensor's new contents.
    _increment_versions([tensor for tensor in tensors if tensor is not None])


def _dispatch(overload: Overload, signature: StubSignature, *arguments: Any) -> Any:
    checked = [
        value
        if type(value) is kind.item and not kind.is_list
        else kind.checked(f"{signature.name}: {name}", value)
        for name, kind, value in zip(signature.names, signature.kinds, arguments, strict=True)
    ]
    for name, tensor in signature.named_tensors(checked, signature.mutated):
        if type(tensor) is torch.Tensor and (tensor.is_neg() or tensor.is_conj()):
            raise ValueError(f"{signature.name}: cannot write {name}, a negated or conjugated view")
    # The autograd kernel does this for graphs, but inference mode skips that kernel.
    sharded = signature.sharded(overload, checked)
    return sharded() if sharded else signature.call(overload, checked)
