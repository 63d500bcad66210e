import torch
from torch import Tensor

from jitops.families.sampling import Function, Random, Sample

MODULE, OPS = "merge_states", "merge"


def _merge(op: Function, random: Random) -> list[Tensor]:
    output, prefix, suffix = random.normal(3, 9, 8, 128)
    lse, prefix_lse, suffix_lse = random.normal(3, 8, 9, dtype=torch.float32)
    op(output, prefix, prefix_lse, suffix, suffix_lse, lse)
    return [output, lse]


SAMPLES = [Sample("merge_attn_states", torch.bfloat16, _merge)]
