"""What only the portable attention kernels do: their tilings for each arch, and their numerical shortcuts."""

import subprocess

import pytest
import torch

import jitops
from jitops.base.paths import CSRC
from jitops.build import flags
from jitops.families.attention.modules import HEAD_SIZES, portable_backward, portable_forward

from support import on
from support.attention import Case, Problem, running_on

# The most that a block may have, by the CUDA programming guide and AMD's ISA manuals. sm_75 gives 48 unasked.
SHARED_KIB = {
    "sm_75": 48,
    "sm_80": 163,
    "sm_86": 99,
    "sm_89": 99,
    "sm_90": 227,
    "sm_100": 227,
    "sm_120": 99,
    "gfx90a": 64,
    "gfx942": 64,
    "gfx950": 160,
    "gfx1100": 64,
}


@pytest.mark.parametrize("arch", SHARED_KIB)
def test_every_tiling_fits_shared_memory(arch):
    source = '#include "ops/attention/portable/tiling.h"\nusing namespace attention::portable;\n' + "".join(
        f"static_assert(Tiling<Pass::{name}, {general}>::kSharedBytes <= {SHARED_KIB[arch]} * 1024);\n"
        for name in ("kForward", "kGradQueries", "kGradKeys")
        for general in ("false", "true")
    )
    command = ["c++", "-std=c++17", "-fsyntax-only", f"-I{CSRC}", f"-I{CSRC}/include", "-DDTYPE=float16"]
    for head_qk, head_v in HEAD_SIZES:
        macros = [*flags.target_macros(arch), f"-DHEAD_QK={head_qk}", f"-DHEAD_V={head_v}"]
        subprocess.run([*command, *macros, "-xc++", "-"], input=source, text=True, check=True)


@pytest.mark.slow
@pytest.mark.parametrize("arch", [on("cuda", "sm_75"), on("cuda", "sm_86"), on("hip", "gfx1100")])
def test_older_and_smaller_gpus_build(arch):
    for module, symbol in ((portable_forward, b"forward_fast"), (portable_backward, b"grad_keys_general")):
        variant = module.variant(KERNELS="portable", DTYPE="bfloat16", HEAD_QK=64, HEAD_V=64)
        assert symbol in variant.build(arch).read_bytes()


def verify(problem):
    with running_on("portable"):
        actual = problem.ours()
    problem.verify(actual)


@pytest.mark.parametrize(("dtype", "sizes"), [(torch.bfloat16, (64, 64)), (torch.float16, (192, 128))])
@pytest.mark.parametrize("rise", [-0.4, 0.02, 0.1, 0.4], ids="rise={}".format)
def test_scores_that_keep_rising_or_falling(device, dtype, sizes, rise):
    """A row's peak lags behind its maximum, and is raised at every step, at some or at none."""
    problem = Problem(Case([(20, 160)], sizes=sizes, dtype=dtype, options={"softmax_scale": 0.125}), device)
    problem.q[..., 0] = 8
    # Probabilities stay above 2^-126, below which GPUs make them 0.
    problem.k[..., 0] = rise * torch.arange(-80, 80, device=device)[:, None]
    verify(problem)


@pytest.mark.parametrize("scale", [1e10, -1e10, 1e-30])
def test_extreme_scales_pick_one_value_or_average_all(device, scale):
    problem = Problem(Case([(20, 70)], heads=(1, 1), options={"softmax_scale": scale}), device)
    with running_on("portable"):
        out, _ = problem.forward()
    exact, _ = problem.in_torch(problem.q.double(), problem.k.double(), problem.v.double(), None)
    torch.testing.assert_close(out.double(), exact, rtol=2**-8, atol=2**-20)


def test_the_lowest_float_as_a_bias_is_no_mask(device):
    """Models mask with it, and count on a row that has it throughout to stay finite."""
    problem = Problem(Case([(20, 70)], heads=(1, 1), bias=(20, 70), bias_dtype=torch.float32), device)
    problem.bias[:, :40] = problem.bias[3] = torch.finfo(torch.float32).min
    with running_on("portable"):
        results = problem.ours()
    assert all(values.isfinite().all() for values in results.values())
    torch.testing.assert_close(
        results["out"][0, 3].float(), problem.v[0].float().mean(0), rtol=2**-8, atol=2**-20
    )
    assert not results["dbias"][4:, :40].any()


def test_a_huge_bias_on_the_last_query_does_not_reach_the_rows_after_it(device):
    problem = Problem(Case([(21, 70)], bias=(21, 70), bias_dtype=torch.float32), device)
    problem.bias[-1] = 128
    verify(problem)


@pytest.mark.gpu
def test_more_blocks_than_one_launch_takes():
    q, k, v = torch.randn(3, 4097, 1, 4096, 8, dtype=torch.bfloat16, device="cuda")
    with running_on("portable"):
        out = jitops.flash_attn_func(q, k, v)
    assert torch.equal(out, v)
