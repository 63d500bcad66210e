"""Between an op's arguments and autograd.Function's, which knows neither keywords nor lists of tensors."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from jitops.pytorch.stubs import StubSignature

Function = Callable[..., Any]


def with_keywords(signature: StubSignature, setup_context: Function) -> Function:
    """torch.library passes keyword-only arguments apart. A function that does not ask for that gets all."""
    if "keyword_only_inputs" not in inspect.signature(setup_context).parameters:
        return setup_context

    def split(context: Any, inputs: Sequence[Any], output: Any) -> None:
        def set_up(*positional: Any, **keywords: Any) -> None:
            setup_context(context, inputs=positional, keyword_only_inputs=keywords, output=output)

        signature.call(set_up, inputs)

    return split


def flat_gradients(
    signature: StubSignature, backward: Function, context: Any, *incoming: Any
) -> tuple[Any, ...]:
    """For a Function that was applied to the arguments, and after them to the tensors of each list."""
    count, flat_needs = len(signature.names), context.needs_input_grad
    needs, items_need = list(flat_needs[:count]), iter(flat_needs[count:])
    for i in signature.tensor_lists:
        needs[i] = [next(items_need) for _ in range(context.jitops_list_sizes[i])]
    context.needs_input_grad = tuple(needs)
    try:
        returned = backward(context, *incoming)
    finally:
        context.needs_input_grad = flat_needs

    gradients = list(returned) if isinstance(returned, tuple) else [returned]
    # As in torch.library, those of keyword-only arguments may be left out, unless they are needed.
    is_needed = [any(need) if isinstance(need, list) else need for need in needs]
    if not signature.positional_count <= len(gradients) <= count or any(is_needed[len(gradients) :]):
        raise RuntimeError(
            f"the backward of {signature.name} must return a gradient for each of {signature.names}"
        )
    gradients += [None] * (count - len(gradients))
    for i in signature.tensor_lists:
        items, gradients[i] = gradients[i], None
        size = len(needs[i])
        if items is not None and not (isinstance(items, list | tuple) and len(items) == size):
            raise RuntimeError(
                f"the backward of {signature.name} must return a list of {size} for {signature.names[i]}"
            )
        gradients += [None] * size if items is None else items
    return tuple(gradients)
