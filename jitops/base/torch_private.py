"""Every private name of torch that jitops uses, each with a public route for a torch that lacks it.

They were checked on torch 2.4, 2.6, 2.8, 2.11 and 2.13. The public routes are slower, with the same results.
The file is here, and imports no torch, because the loader and the devices need some of the names too.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import torch

    Overload = torch._ops.OpOverload
else:
    Overload = Any

Function = TypeVar("Function", bound=Callable[..., Any])

# For the launcher, which finds them itself: the module that torch.compile imports, the way from torch to the
# function that swaps its frame hook, and the global of forward_ad that says whether a dual level is open.
DYNAMO = "torch._dynamo"
SET_FRAME_HOOK = ("_C", "_dynamo", "eval_frame", "set_eval_frame")
DUAL_LEVEL = "_current_level"


_found: dict[str, Any] = {}  # not functools.cache, of which torch.compile warns


def _find(path: str) -> Any:
    """None if this torch lacks it."""
    if path not in _found:
        found: Any = import_module("torch")
        for name in path.split("."):
            found = getattr(found, name, None)
        _found[path] = found
    return _found[path]


def mode_probes() -> tuple[Callable[[], object], ...]:
    """Each is true while some mode, trace or transform is active, and a call must go to the dispatcher."""
    names = (
        "_is_torch_function_mode_enabled",
        "_len_torch_dispatch_stack",
        "_are_functorch_transforms_active",
        "_is_tracing",
    )
    return tuple(_find(f"_C.{name}") or (lambda: True) for name in names)


def is_under_torch_func() -> bool:
    """Where it cannot tell, autograd.Function raises an error of its own."""
    probe = _find("_C._are_functorch_transforms_active")
    return bool(probe and probe())


def autograd_exclusion_probe() -> Callable[[], bool]:
    """True in inference mode and inside another op's kernel, whatever grad mode says."""
    parse, is_excluded = _find("_C._dispatch_key_parse"), _find("_C._dispatch_tls_is_dispatch_key_excluded")
    return partial(is_excluded, parse("AutogradFunctionality")) if parse and is_excluded else lambda: True


def autocast_probe() -> Callable[[], bool]:
    return _find("_C._is_any_autocast_enabled") or (lambda: True)


def has_autocast_kernel(overload: Overload) -> bool:
    has_kernel = _find("_C._dispatch_has_kernel_for_dispatch_key")
    return not has_kernel or any(has_kernel(overload.name(), f"Autocast{on}") for on in ("CPU", "CUDA"))


def below_autograd() -> Callable[[], AbstractContextManager[Any]] | None:
    """Within it, ops skip their autograd kernels. Without it, use torch.library.register_autograd."""
    return _find("_C._AutoDispatchBelowAutograd")  # type: ignore[no-any-return]


def bare_apply(function: "type[torch.autograd.Function]") -> Callable[..., Any]:
    """function.apply, without the part in Python that serves torch.func."""
    if _find("_C._FunctionBase.apply"):
        # Each call looks these up by a fresh string, which no cache helps to find in a base class.
        for name in ("setup_context", "clear_saved_tensors_on_access", "boxed_grads_call"):
            if hasattr(function, name):
                setattr(function, name, getattr(function, name))
        return super(_find("autograd.Function"), function).apply  # type: ignore[no-any-return]
    return function.apply


def version_incrementer() -> "Callable[[Sequence[torch.Tensor]], None]":
    public = _find("autograd.graph.increment_version")

    def one_by_one(tensors: "Sequence[torch.Tensor]") -> None:
        for tensor in tensors:
            if not tensor.is_inference():
                public(tensor)

    takes_a_list = import_module("torch").__version__ >= "2.5"
    return (takes_a_list and _find("_C._increment_version")) or one_by_one


def data_dependent_error(overload: Overload) -> Exception:
    """What tells a tracer that an op's result cannot be known without running it."""
    kind = _find("_subclasses.fake_tensor.DataDependentOutputException") or NotImplementedError
    return kind(overload)


def is_zero_tensor(tensor: "torch.Tensor") -> bool:
    """Whether it is one of the gradients of all zeros that have no memory."""
    probe = _find("Tensor._is_zerotensor")
    return bool(probe(tensor) if probe else tensor.numel() and not any(tensor.stride()))


def graph_assertion() -> Callable[[Any], None]:
    """Gives a function that asserts a condition which a traced graph learns only as it runs."""

    def by_branching(condition: Any) -> None:
        if not condition:
            raise RuntimeError("a condition of this graph does not hold")

    return _find("_check") or by_branching


def constant_when_compiled(function: Function) -> Function:
    """As torch.compiler.assume_constant_result, without the second that it may take to import Dynamo."""
    if DYNAMO in sys.modules:
        return _find("compiler.assume_constant_result")(function)  # type: ignore[no-any-return]
    vars(function)["_dynamo_marked_constant"] = True
    return function


def raw_stream(ordinal: int) -> int:
    """What torch.cuda.current_stream() wraps."""
    if private := _find("_C._cuda_getCurrentRawStream"):
        return int(private(ordinal))
    return int(_find("cuda.current_stream")(ordinal).cuda_stream)


def extension_file() -> str | None:
    """The library that links torch's GPU runtime, if torch is imported."""
    return getattr(sys.modules.get("torch._C"), "__file__", None)
