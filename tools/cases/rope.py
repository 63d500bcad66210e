from functools import partial

import torch
from kernel_timing import Case
from torch import Tensor

from cases import DENSE, OFF_BY_ONE, Placement, compiled, from_flashinfer, normal, over
from jitops.families.rope import api as rope
from jitops.families.rope.vllm import rope_cached_thd_positions_offsets_2c_fwd_inplace

HEAD_SIZE = 128
QUERY_HEADS, KEY_HEADS = 32, 8
MAX_POSITIONS = 8192


def angles(rows: int, size: int = HEAD_SIZE) -> Tensor:
    frequencies = 10000 ** -(torch.arange(0, size, 2, device="cuda") / size)
    return torch.outer(torch.arange(rows, device="cuda"), frequencies)


def training(
    name: str, steps: int, batch: int, heads: int, size: int = HEAD_SIZE, placement: Placement = DENSE
) -> Case:
    freqs = angles(steps, size).repeat(1, 2)[:, None, None]

    def forward(x: Tensor) -> Tensor:
        a, b = x.float().chunk(2, -1)
        return (x.float() * freqs.cos() + torch.cat([-b, a], -1) * freqs.sin()).to(x.dtype)

    def backward(gradient: Tensor) -> Tensor:
        lo, hi = (gradient.float() * freqs.sin()).chunk(2, -1)
        return (gradient.float() * freqs.cos() + torch.cat([hi, -lo], -1)).to(gradient.dtype)

    ours = getattr(rope, name)
    contenders = {
        "jitops": lambda x: ours(x, freqs, 0, False, False),
        "torch.compile": compiled(forward if name == "rope_fwd" else backward),
    }
    shape = steps, batch, heads, size
    moved = steps * batch * heads * size * 4
    return Case(
        f"{name} {'x'.join(map(str, shape))}{placement}",
        moved,
        partial(placement.activations, 1, *shape),
        contenders,
    )


def serving(tokens: int) -> Case:
    # FlashInfer takes only fp32 tables.
    cache = torch.cat([angles(MAX_POSITIONS).cos(), angles(MAX_POSITIONS).sin()], -1)
    cos, sin = cache.chunk(2, -1)
    positions = torch.randint(MAX_POSITIONS, (tokens,), device="cuda")

    def traced(query: Tensor, key: Tensor) -> None:
        c, s = cos[positions, None], sin[positions, None]
        for x in (query, key):
            a, b = x.float().chunk(2, -1)
            x.copy_(torch.cat([a * c - b * s, b * c + a * s], -1))

    contenders = {
        "jitops": lambda query, key: rope_cached_thd_positions_offsets_2c_fwd_inplace(
            query, key, cos, sin, positions, None, 0, True, False, rounding="fp32"
        ),
        **from_flashinfer(
            "apply_rope_with_cos_sin_cache_inplace",
            lambda f, query, key: f(positions, query.flatten(1), key.flatten(1), HEAD_SIZE, cache),
        ),
        "torch.compile": compiled(traced),
    }
    return Case(
        f"cached rope in place {tokens}x({QUERY_HEADS}+{KEY_HEADS})",
        tokens * (QUERY_HEADS + KEY_HEADS) * HEAD_SIZE * 4,
        lambda: (normal(tokens, QUERY_HEADS, HEAD_SIZE), normal(tokens, KEY_HEADS, HEAD_SIZE)),
        contenders,
    )


GROUPS = {
    "rope": over([("rope_fwd", 4096, 4, 32), ("rope_bwd", 4096, 4, 32)], training),
    "rope_cached": over([(64,), (16384,)], serving),
    "odd_rope": over(
        [("rope_fwd", 2048, 2, 32, *rest) for rest in ((100,), (126,), (128, OFF_BY_ONE))], training
    ),
}
