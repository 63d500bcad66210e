import torch
from torch import Tensor

from jitops.families.sampling import Function, Random, Sample


def _into_out(op: Function, random: Random) -> list[Tensor]:
    op(out := random.normal(9, 3584), random.normal(9, 7168))
    return [out]


def _forward(op: Function, random: Random) -> list[Tensor]:
    return [op(*random.normal(2, 9, 3584), 1, 0.0)]


def _backward(op: Function, random: Random) -> list[Tensor]:
    return list(op(*random.normal(3, 9, 3584), 1, 0.0))


SAMPLES = [
    *(
        Sample(name, torch.bfloat16, _into_out)
        for name in ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul")
    ),
    Sample("gated", torch.bfloat16, _forward),
    Sample("gated_backward", torch.bfloat16, _backward),
]
