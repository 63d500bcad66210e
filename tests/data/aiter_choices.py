"""Prints the kinds of kernels that attention would take on a gfx950. The tensors have no memory."""

import json
import sys

import torch

from jitops import devices
from jitops.families.attention.call import Call
from jitops.families.attention.table import choose

devices.named = lambda _: devices.Device("gfx950", runtime_major=int(sys.argv[1]))


def rows(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def of(q, k=None, v=None, **options):
    k = q if k is None else k
    return Call(q, k, k if v is None else v, **options)


x, packed, offsets = rows(2, 300, 4, 128), rows(600, 4, 128), rows(3, dtype=torch.int32)
two, many = ({"query_offsets": t, "key_offsets": t} for t in (offsets, rows(70_000, dtype=torch.int32)))
CALLS = {
    "plain": of(x),
    "wide heads": of(rows(2, 300, 4, 192), v=x),
    "causal": of(x, right=0),
    "top left": of(x, right=0, top_left=True),
    "packed": of(packed, **two),
    "padded": of(packed, query_starts=offsets, **two),
    "one row": of(x[:, :1], x),
    "sbhd": of(x.transpose(0, 1)),
    "largest": of(rows(1, 2**18 - 1025, 32, 128)),
    "deterministic": of(x, deterministic=True),
    "few queries": of(rows(1, 1, 128), rows(100_000, 1, 128), **two),
    "float16": of(x.half()),
    "too large": of(rows(1, 2**18 - 1024, 32, 128)),
    "too far apart": of(rows(2, 2**22, 4, 128)[:, :9]),
    "rows too far apart": of(rows(1, 9, 4097, 128)[:, :, :4]),
    "rows that share memory": of(x[:, :1].expand_as(x)),
    "interleaved rows": of(x.as_strided((1, 9, 3, 128), (0, 384, 256, 1))),
    "interleaved batch entries": of(x.as_strided((3, 9, 1, 128), (256, 384, 0, 1))),
    "too many sequences": of(packed, **many),
    "lengths in a batch": of(x, **two),
    "window": of(x, left=9, right=0),
    "soft cap": of(x, soft_cap=3.0),
    "zero scale": of(x, scale=0.0),
    "narrow heads": of(x[..., :120]),
}
kinds = {
    name: [choose(direction, call).variants[0]["KERNELS"] for direction in ("forward", "backward")]
    for name, call in CALLS.items()
}
print(json.dumps(kinds))
