"""jitops in a model of Hugging Face's transformers: `use_jitops(model)`.

Importing this registers the name "jitops", so `attn_implementation="jitops"` works too.
"""

from jitops.integrations.transformers.version import transformers

# isort: split
from typing import TypeVar

from torch import nn

from jitops.build import messages
from jitops.integrations.transformers import attention, masking, swaps
from jitops.integrations.transformers.swaps import swaps_in

__all__ = ["swaps_in", "use_jitops"]

NAME = "jitops"
Model = TypeVar("Model", bound=nn.Module)

transformers.AttentionInterface.register(NAME, attention.attend)
transformers.AttentionMaskInterface.register(NAME, masking.describe)


def use_jitops(model: Model, *, quiet: bool = False) -> Model:
    """Puts jitops' attention in the model, and its norm, RoPE and activation where the formulas match.

    It changes the model in place and returns it. Unless `quiet`, it prints what swaps_in(model) then gives.
    """
    parts = list(model.modules()) if isinstance(model, nn.Module) else []
    models = [part for part in parts if isinstance(part, transformers.PreTrainedModel)]
    if not models:
        raise TypeError(f"model must be, or hold, a PreTrainedModel of transformers, but is a {type(model)}")
    whole = models[0]
    # One call reaches neither a wrapper's other models nor, in transformers 5.17, the stacks of a T5.
    for each in models:
        if each is whole or each.config._attn_implementation != NAME:
            each.set_attn_implementation(NAME)
        if whole.config._attn_implementation != NAME:
            raise ValueError(
                f"{type(whole).__name__} does not take its attention from transformers' registry"
            )
    for part in parts:
        swaps.swap(part)
    if not quiet:
        found = [
            f"{what} in {count} {name}"
            for what, counts in swaps_in(model).items()
            for name, count in counts.items()
        ]
        messages.say(f"{type(whole).__name__} now uses jitops for {', '.join(['attention', *found])}")
    return model
