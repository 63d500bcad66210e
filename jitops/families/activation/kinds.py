"""The activation functions, by name and by number. The quant family has them too."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

# As Activation in csrc/ops/activation/kinds.h.
ACTIVATIONS = {"silu": 1, "gelu": 2, "gelu_tanh": 3}
FUNCTIONS: dict[int, Callable[[Tensor], Tensor]] = {
    1: F.silu,
    2: F.gelu,
    3: lambda x: F.gelu(x, approximate="tanh"),
}


def kind_of(activation: str) -> int:
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {activation!r}")
    return ACTIVATIONS[activation]
