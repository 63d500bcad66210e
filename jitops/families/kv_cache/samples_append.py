import torch
from torch import Tensor

from jitops.families.sampling import Function, Random, Sample

OPS = "append"


def _append(op: Function, random: Random) -> list[Tensor]:
    q_out, q = random.normal(2, 2, 3, 8, 128)
    caches, new, tables = (
        random.normal(2, 4, 5, 2, 128),
        random.normal(2, 2, 3, 2, 128),
        random.normal(2, 10, 32),
    )
    lengths = torch.tensor([4, 1], dtype=torch.int32, device=random.device)
    table = torch.tensor([[3, 0], [1, 2]], dtype=torch.int32, device=random.device)
    op(q_out, q, *caches, *new, *tables, lengths, 0, None, table, None, None, None, True, True, None, None)
    return [q_out, caches]


SAMPLES = [Sample("append_kv", torch.bfloat16, _append)]
