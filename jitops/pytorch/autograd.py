"""An op's autograd kernel. A gradient is either computed or refused, never dropped."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch.autograd import forward_ad

from jitops.base import torch_private
from jitops.base.torch_private import Overload
from jitops.pytorch import unpacking
from jitops.pytorch.stubs import StubSignature


class Autograd:
    def __init__(self, signature: StubSignature) -> None:
        self._signature = signature
        self._backward: Callable[..., Any] | None = None
        self.setup_context: Callable[..., None] | None = None
        self.is_possible = signature.result_count > 0 and not signature.mutated
        self._recorder = cache(lambda: self.function(self._forward))  # on first use, since it slows an import

    def implement(self, library: torch.library.Library, overload: Overload) -> None:
        self.overload, self._call_overload = overload, self._signature.by_position(overload)
        if torch_private.below_autograd():
            library.impl(overload, self.kernel, "Autograd")
        elif self.is_possible:
            torch.library.register_autograd(
                overload, self._differentiate_positional, setup_context=self._save, lib=library
            )

    def register(
        self, backward: Callable[..., Any], *, setup_context: Callable[..., None] | None = None
    ) -> None:
        if not self.is_possible:
            raise TypeError(
                f"{self._signature.name} can have no backward: it must return tensors, and mutate none"
            )
        self._backward, self.setup_context = (
            backward,
            setup_context and unpacking.with_keywords(self._signature, setup_context),
        )

    def kernel(self, *arguments: Any, **keywords: Any) -> Any:
        signature = self._signature
        if len(arguments) < len(signature.names):
            arguments = signature.complete(arguments, keywords)
        if sharded := signature.sharded(self.overload, arguments):
            return sharded()
        tensors = [arguments[i] for i in signature.single_tensors if arguments[i] is not None]
        in_lists = (
            [item for i in signature.tensor_lists for item in arguments[i]] if signature.tensor_lists else ()
        )
        tensors += in_lists
        for tensor in tensors:
            if forward_ad.unpack_dual(tensor).tangent is not None:
                raise NotImplementedError(f"{signature.name} has no forward-mode derivative")
        if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
            return self._below_autograd(*arguments)
        if signature.mutated:
            # As torch's own out= functions do.
            name = next(name for name, tensor in signature.named_tensors(arguments) if tensor.requires_grad)
            raise RuntimeError(
                f"the op {signature.name} has no backward, but its {name} requires grad: "
                "call it under torch.no_grad(), or detach that tensor"
            )
        if torch_private.is_under_torch_func():
            raise NotImplementedError(
                f"{signature.name} is differentiable by torch.autograd, but not under torch.func"
            )
        if not self.is_possible:
            return self._below_autograd(*arguments)
        return self._recorder().apply(*arguments, *in_lists)

    def function(self, forward: Callable[..., Any]) -> type[torch.autograd.Function]:
        """With the op's backward. `forward` takes the context first, and must call setup_context."""
        signature = self._signature
        backward: Callable[..., Any] = self._differentiate
        if signature.tensor_lists or signature.positional_count < len(signature.names):
            backward = partial(unpacking.flat_gradients, signature, backward)
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        return type(self._signature.name, (torch.autograd.Function,), methods)

    def _below_autograd(self, *arguments: Any) -> Any:
        with (torch_private.below_autograd() or torch.no_grad)():
            return self._call_overload(*arguments)

    def _forward(self, context: Any, *arguments: Any) -> Any:
        arguments = arguments[: len(self._signature.names)]
        context.jitops_list_sizes = {i: len(arguments[i]) for i in self._signature.tensor_lists}
        self._save(context, arguments, results := self._below_autograd(*arguments))
        return results

    def _save(
        self,
        ctx: Any,
        inputs: tuple[Any, ...],
        output: Any,
        keyword_only_inputs: dict[str, Any] | None = None,
    ) -> None:
        if self.setup_context:
            self.setup_context(ctx, self._signature.complete(inputs, keyword_only_inputs or {}), output)

    def _differentiate(self, context: Any, *gradients: torch.Tensor) -> Any:
        if self._backward is None:
            raise NotImplementedError(f"{self._signature.name} has no backward: see its register_autograd()")
        return self._backward(context, *gradients)

    def _differentiate_positional(self, context: Any, *gradients: torch.Tensor) -> Any:
        found = self._differentiate(context, *gradients)
        return found[: self._signature.positional_count] if isinstance(found, tuple) else found
