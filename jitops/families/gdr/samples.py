from functools import partial

import torch
from torch import Tensor

from jitops.families.sampling import Function, Random, Sample


def _update(head_dim: int, op: Function, random: Random) -> list[Tensor]:
    batch, steps, key_heads, heads = 4, 3, 2, 4
    state = random.normal(5, heads, head_dim // 4, head_dim, 4, dtype=torch.float32)
    output = op(
        random.normal(batch, (2 * key_heads + heads) * head_dim, steps),
        random.normal(heads, dtype=torch.float32),
        random.normal(batch * steps, heads),
        random.normal(heads),
        random.normal(batch * steps, heads),
        state,
        torch.tensor([3, -1, 0, 4], dtype=torch.int32, device=random.device),
        key_heads * head_dim,
        heads * head_dim,
        key_heads,
        heads,
        head_dim,
    )
    return [output, state]


SAMPLES = [
    Sample("fused_split_gdr_update", torch.bfloat16, partial(_update, size)) for size in (64, 128, 256)
]
