"""An op's autograd kernel. A gradient is either computed or refused, never dropped."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.autograd import forward_ad

from jitops.pytorch.stubs import StubSignature


class Autograd:
    overload: torch._ops.OpOverload  # set once the op is defined

    def __init__(self, signature: StubSignature) -> None:
        self._signature = signature
        self._backward: Callable[..., Any] | None = None
        self._setup_context: Callable[..., None] | None = None
        self.is_possible = signature.result_count > 0 and not signature.mutated
        self._record = self.recording(self._below_autograd)

    def register(
        self, backward: Callable[..., Any], *, setup_context: Callable[..., None] | None = None
    ) -> None:
        if not self.is_possible:
            raise TypeError(
                f"{self._signature.name} can have no backward: it must return tensors, and mutate none"
            )
        self._backward, self._setup_context = backward, setup_context

    def kernel(self, *arguments: Any) -> Any:
        signature = self._signature
        tensors = [arguments[i] for i in signature.tensors if arguments[i] is not None]
        if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
            raise NotImplementedError(f"{signature.name} has no forward-mode derivative")
        if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
            return self._below_autograd(*arguments)
        if signature.mutated:
            # As torch's own out= functions do.
            name = next(
                signature.names[i] for i in signature.tensors if getattr(arguments[i], "requires_grad", False)
            )
            raise RuntimeError(
                f"the op {signature.name} has no backward, but its {name} requires grad: "
                "call it under torch.no_grad(), or detach that tensor"
            )
        if torch._C._are_functorch_transforms_active():
            raise NotImplementedError(
                f"{signature.name} is differentiable by torch.autograd, but not under torch.func"
            )
        return (self._record if self.is_possible else self._below_autograd)(*arguments)

    def _below_autograd(self, *arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return self.overload(*arguments)

    def recording(self, compute: Callable[..., Any]) -> Callable[..., Any]:
        """`compute`, with the op's backward in the graph."""
        function = cache(lambda: self._function(compute))  # made on first use, since that slows an import
        return lambda *arguments: function().apply(*arguments)

    def _function(self, compute: Callable[..., Any]) -> type[torch.autograd.Function]:
        def forward(context: Any, *arguments: Any) -> Any:
            results = compute(*arguments)
            if self._setup_context:
                self._setup_context(context, arguments, results)
            return results

        def backward(context: Any, *gradients: torch.Tensor) -> Any:
            if self._backward is None:
                raise NotImplementedError(
                    f"{self._signature.name} has no backward: see its register_autograd()"
                )
            return self._backward(context, *gradients)

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        return type(self._signature.name, (torch.autograd.Function,), methods)
