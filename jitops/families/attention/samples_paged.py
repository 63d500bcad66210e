from functools import partial

import torch
from torch import Tensor

from jitops.families.attention.paged.kvcache import kvcache_attention_into  # noqa: F401
from jitops.families.attention.paged.unified import unified_attention_into  # noqa: F401
from jitops.families.attention.paged.varlen import paged_varlen_attention_into  # noqa: F401
from jitops.families.sampling import Function, Random, Sample
from jitops.pytorch.dtypes import fp8_dtype

MODULE, OPS, REFERENCE = "paged_attention", "samples_paged", "paged.reference"


def _batch(random: Random, cache_dtype: torch.dtype | None = None) -> tuple[Tensor, ...]:
    """A decode, an extend and a prefill on vLLM's views: out, q, k, v, two running totals and the table."""
    integers = partial(torch.tensor, dtype=torch.int32, device=random.device)
    k, v = random.normal(30, 2, 16, 256, dtype=cache_dtype).transpose(1, 2).split(128, -1)
    table = integers([7 * block % 30 for block in range(30)]).view(3, 10)
    q = random.normal(44, 4, 128)
    return torch.empty_like(q), q, k, v, integers([0, 1, 4, 44]), integers([0, 150, 200, 240]), table


def _unified(op: Function, random: Random) -> list[Tensor]:
    out, q, k, v, queries, keys, table = _batch(random, fp8_dtype(random.device))
    k_descale, v_descale = torch.tensor([[0.5], [2.0]], device=random.device)
    tensors = (queries, keys.diff(), table, None, k_descale, v_descale, None, random.normal(4))
    op(out, q, k, v, *tensors, 40, 0.1, -1, 0, 0.0, False)
    return [out]


def _varlen(op: Function, random: Random) -> list[Tensor]:
    out, *tensors = _batch(random)
    lse = out.new_empty(4, 44, dtype=torch.float32)
    op(out, lse, *tensors, None, None, None, 40, 0.1, 30, 0, False, 0.0, 0)
    return [out, lse]


def _kvcache(op: Function, random: Random) -> list[Tensor]:
    _, _, k, v, _, keys, table = _batch(random)
    out = torch.empty_like(q := random.normal(3, 2, 4, 128))
    op(out, None, q, k, v, keys.diff(), None, None, table, *[None] * 8, 0, 2, 0.1, -1, 0, 0, 20.0, 0)
    return [out]


SAMPLES = [
    Sample("unified_attention_into", torch.bfloat16, _unified),
    Sample("paged_varlen_attention_into", torch.bfloat16, _varlen),
    Sample("kvcache_attention_into", torch.bfloat16, _kvcache),
]
