from functools import partial

import torch
from torch import Tensor

from jitops.families.sampling import Function, Random, Sample

MODULE, OPS, REFERENCE = "mla", "paged.latent", "paged.reference"


def _decode(op: Function, random: Random) -> list[Tensor]:
    integers = partial(torch.tensor, dtype=torch.int32, device=random.device)
    q, kv = random.normal(3, 16, 576), random.normal(150, 1, 1, 576)
    o, lse = q.new_empty(3, 16, 512), q.new_empty(3, 16, dtype=torch.float32)
    indices = integers([0, 1, 3]), integers([0, 110, 150]), integers([7 * slot % 150 for slot in range(150)])
    op(o, lse, q, kv, *indices, None, None, None, 2, 1, 0.05, True, 0)
    return [o, lse]


SAMPLES = [Sample("mla_decode_into", torch.bfloat16, _decode)]
