"""A caller in C++ allocates RoPE's results itself."""

import pytest
import torch

import jitops
from jitops.families.rope.modules import kernels


def rotate_into(out, x, freqs):
    export = kernels.variant(DTYPE="bfloat16", ROUNDING="fp32").rope_1c
    export(out, x, freqs, *[None] * 5, 0, 1, 0, 0, False, False, False, False, 0)


def test_results_are_checked_and_may_be_unaligned(device):
    x, freqs = torch.randn(5, 2, 3, 64, device=device).bfloat16(), torch.randn(5, 1, 1, 64, device=device)
    for wrong, error in [
        (x[:4].clone(), ValueError),
        (x.half(), TypeError),
        (x[:1].expand_as(x), ValueError),
    ]:
        with pytest.raises(error, match="a result"):
            rotate_into(wrong, x, freqs)
    out = x.new_full((5, 2, 3, 129), torch.nan)[..., 1::2]
    rotate_into(out, x, freqs)
    assert torch.equal(out, jitops.rope_fwd(x, freqs, 0, False, False))
