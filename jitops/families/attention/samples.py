from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from jitops.families.attention.call import Call
from jitops.families.sampling import Function, Random, Sample

OPS = "released"  # whose ops take a Call, as the reference does


def _causal(random: Random) -> Call:
    q, k, v = random.normal(1, 150, 2, 128), random.normal(1, 200, 1, 128), random.normal(1, 200, 1, 128)
    return Call(q, k, v, scale=128**-0.5, right=0)


def _packed_with_extras(random: Random) -> Call:
    q, k, v = random.normal(90, 3, 2, 64).unbind(1)
    offsets = torch.tensor([0, 17, 17, 90], dtype=torch.int32, device=random.device)
    slopes, seed = random.normal(2, dtype=torch.float32).abs() / 8, torch.tensor([5], device=random.device)
    return Call(q, k, v, offsets, offsets, slopes=slopes, seed=seed, scale=0.125, left=40, dropout=0.25)


CALLS = {torch.bfloat16: _causal, torch.float16: _packed_with_extras}


def _forward(make_call: Callable[[Random], Call], op: Function, random: Random) -> list[Tensor]:
    return list(op(*make_call(random))[:2])


SAMPLES = [Sample("attention_forward", dtype, partial(_forward, call)) for dtype, call in CALLS.items()]
