from functools import partial

import torch
import torch.nn.functional as F
from kernel_timing import Case
from torch import Tensor

import jitops
from cases import DENSE, ODD_SHAPES, ODD_STRIDE, OFF_BY_ONE, Placement, compiled, from_flashinfer, over
from jitops.families.activation.api import gated_backward
from jitops.families.activation.kinds import ACTIVATIONS

SHAPES = [(1, 14336), (128, 14336), (16384, 14336)]
FUNCTIONS = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": partial(F.gelu, approximate="tanh")}


def forward(name: str, rows: int, width: int, placement: Placement = DENSE) -> Case:
    contenders = {
        "jitops": lambda x: jitops.gated_activation(x, activation=name),
        "torch.compile": compiled(lambda x: FUNCTIONS[name](x[:, :width]) * x[:, width:]),
        **from_flashinfer(f"{name}_and_mul", lambda function, x: function(x), width, *placement),
    }
    return Case(
        f"{name}_and_mul {rows}x{width}{placement}",
        rows * width * 6,
        partial(placement.activations, 1, rows, 2 * width),
        contenders,
    )


def backward(rows: int, width: int, placement: Placement = DENSE) -> Case:
    def in_torch(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        return torch.ops.aten.silu_backward(grad * up, gate), grad * F.silu(gate)

    contenders = {
        "jitops": lambda *inputs: gated_backward(*inputs, ACTIVATIONS["silu"], 0.0),
        "torch.compile": compiled(in_torch),
    }
    return Case(
        f"silu_and_mul backward {rows}x{width}{placement}",
        rows * width * 10,
        partial(placement.activations, 3, rows, width),
        contenders,
    )


GROUPS = {
    "activation": over(
        [("silu", *shape) for shape in SHAPES] + [("gelu", 4096, 14336), ("gelu_tanh", 4096, 14336)], forward
    ),
    "activation_backward": over([(4096, 14336)], backward),
    "odd_activation": over([("silu", *shape) for shape in [*ODD_SHAPES, (4096, 4096, OFF_BY_ONE)]], forward),
    "odd_activation_backward": over([(4096, 4097), (4096, 4096, ODD_STRIDE)], backward),
}
