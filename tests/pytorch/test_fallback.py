"""JITOPS_FALLBACK, in processes that can neither find nor build a library."""

SCRIPT = """
import os, warnings, torch, jitops
warnings.simplefilter("always")
x = torch.randn(4, 64, device={device!r}, requires_grad=True)
w = torch.randn(64, device={device!r}, requires_grad=True)
def run(norm):
    y = norm(x, w)
    os.environ.pop("JITOPS_NO_BUILD", None)  # a kernel could be had from here on
    return y, *torch.autograd.grad(y.square().sum(), (x, w))
ours = lambda x, w: jitops.rms_norm(x, w, 1e-6)
for norm in (ours, ours, torch.compile(ours, fullgraph=True, backend="aot_eager")):
    actual, expected = run(norm), run(lambda x, w: torch.rms_norm(x, [64], w, 1e-6))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
"""
ATTENTION = """
import os, torch, jitops
q, k, v = (torch.randn(1, 2, 9, 16, dtype=torch.bfloat16, requires_grad=True) for _ in range(3))
ours = jitops.flash_attn_func(*(x.transpose(1, 2) for x in (q, k, v)), causal=True).transpose(1, 2)
del os.environ["JITOPS_NO_BUILD"]
torchs = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=True)
torch.testing.assert_close(*(torch.autograd.grad(out, (q, k, v), v) for out in (ours, torchs)))
"""
EVERY_SAMPLE = """
import torch
from jitops.families.sampling import Random, suites
for suite in suites():
    for sample in suite.samples:
        ops = suite.implementations(sample)
        ours, reference = (sample.run(op, Random(torch.device("cpu"), sample.dtype)) for op in ops)
        assert all(torch.equal(a.float(), b.float()) for a, b in zip(ours, reference, strict=True)), sample.op
"""


def test_by_default_an_op_that_cannot_be_built_raises(project):
    result = project.run(SCRIPT.format(device="cpu"), env={"JITOPS_NO_BUILD": 1}, succeeds=False)
    assert "NotBuiltError" in result.stderr and "`jitops build rmsnorm --arch cpu`" in result.stderr


def test_it_warns_once_and_backward_takes_the_same_path(project, device):
    result = project.run(SCRIPT.format(device=device), env={"JITOPS_NO_BUILD": 1, "JITOPS_FALLBACK": "on"})
    assert result.stderr.count("RuntimeWarning: jitops: rmsnorm falls back on plain torch") == 1
    assert not result.compiled


def test_attentions_backward_follows_its_forward_from_another_module(project):
    result = project.run(ATTENTION, env={"JITOPS_NO_BUILD": 1, "JITOPS_FALLBACK": 1})
    assert result.stderr.count("falls back") == 1 and not result.compiled


def test_a_working_kernel_is_still_used(project):
    result = project.run(SCRIPT.format(device="cpu"), env={"JITOPS_FALLBACK": 1})
    assert result.compiled and "falls back" not in result.stderr


def test_every_shipped_op_falls_back_when_the_compiler_fails(project):
    result = project.run(EVERY_SAMPLE, env={"JITOPS_FALLBACK": 1, **project.compiler(before="exit 1")})
    assert "falls back" in result.stderr and project.libraries() == []
