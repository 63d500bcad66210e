"""Prints the kinds of kernels that attention would take on a gfx950.

AITER's host code runs with no driver, so a call that it accepts fails at its first allocation or launch.
The tensors have no memory.
"""

import json
import resource
import sys

import torch

import jitops
from jitops import devices
from jitops.base.errors import Declined
from jitops.families.attention.call import Call
from jitops.families.attention.table import BACKWARD, FORWARD

sys.path.insert(0, sys.path[0] + "/..")
from support.attention_stand_ins import candidates, exports_arguments

devices._host = devices.Device("gfx950", runtime_major=int(sys.argv[1]))
# Or the scratch of the largest calls would be allocated and filled.
with open("/proc/self/statm") as sizes:
    room = int(sizes.read().split()[0]) * resource.getpagesize() + (1 << 29)
resource.setrlimit(resource.RLIMIT_AS, (room, room))


def kind_for(direction, call):
    *others, (last, _) = candidates(FORWARD if direction == "forward" else BACKWARD, call, -1, splits=1)
    for kind, module in others:
        try:
            module[direction](*exports_arguments(direction, call, devices.HOST, 0))
        except Declined:
            continue
        except (jitops.LaunchError, MemoryError):
            return kind
    return last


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
    name: [kind_for(direction, call) for direction in ("forward", "backward")] for name, call in CALLS.items()
}
print(json.dumps(kinds))
