"""Kernels in the style of CUDA's tutorials, on every backend."""

import re

import pytest
import torch

import jitops
from jitops import devices

from support import DATA, REPOSITORY, SLOW_GPU_ARCHS
from support.numerics import assert_rounded, dtype_id, exact_norm, nearest_float64, normal, poisoned

kernels = jitops.Module("textbook", [DATA / "textbook.cu", DATA / "textbook_headers.cu"])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def whole(*shape, dtype, device):
    """Their sums are exact in any order."""
    return torch.randint(-50, 50, shape, device=device).to(dtype)


@pytest.mark.parametrize("count", [1, 33, 5000])
def test_reduction(device, count):
    values, out = (
        whole(count, dtype=torch.float32, device=device),
        poisoned(1, dtype=torch.float32, device=device),
    )
    kernels.reduce(out, values)
    assert out.item() == values.double().sum().item()


@pytest.mark.parametrize("width", [32, 96, 1024])
def test_scan(device, width):
    values = whole(3, width, dtype=torch.int32, device=device)
    expected = values.cumsum(1)
    kernels.scan(values)
    assert torch.equal(values.long(), expected)


def test_tiled_matmul(device):
    a, b = (normal(*shape, dtype=torch.float32, device=device) for shape in [(37, 50), (50, 21)])
    out = poisoned(37, 21, dtype=torch.float32, device=device)
    kernels.matmul(out, a, b)
    assert_rounded(out, a.double() @ b.double(), a.double().abs() @ b.double().abs())


def test_softmax(device):
    values = normal(7, 200, dtype=torch.float32, device=device)
    out = poisoned(7, 200, dtype=torch.float32, device=device)
    kernels.softmax(out, values)
    assert_rounded(out, values.double().softmax(1), fp32_ulps=32)


def test_histogram(device):
    values = torch.randint(0, 256, (4000,), dtype=torch.uint8, device=device)
    bins = torch.zeros(256, dtype=torch.int32, device=device)
    kernels.histogram(bins, values)
    assert torch.equal(bins.long(), values.bincount(minlength=256))


def test_transpose(device):
    values, out = (
        normal(45, 70, dtype=torch.float32, device=device),
        poisoned(70, 45, dtype=torch.float32, device=device),
    )
    kernels.transpose(out, values)
    assert torch.equal(out, values.T)


def test_constants_printf_and_a_swapping_loop(device, capfd):
    values, peak = whole(300, dtype=torch.float32, device=device), torch.tensor([-1e9], device=device)
    kernels.stencil_peak(peak, values)
    assert peak.item() == (values[:-2] - 2 * values[1:-1] + 4 * values[2:]).max().item()
    if device == "cuda":
        torch.cuda.synchronize()
    assert "thread 5 of 300\n" in capfd.readouterr().out


def test_half2_axpy(device):
    x, y = (normal(1001, dtype=torch.float16, device=device) for _ in range(2))
    expected = nearest_float64(1.75 * x.double() + y.double(), torch.float16)
    kernels.axpy(1.75, x, y)
    assert torch.equal(y.double(), expected)


def test_bfloat16_norm_that_uses_warp_size(device):
    values = normal(3, 500, dtype=torch.bfloat16, device=device)
    out = poisoned(3, 500, dtype=torch.bfloat16, device=device)
    kernels.rms_norm(out, values)
    assert_rounded(out, exact_norm(values, torch.ones(1, device=device), 0))


def test_filter_with_one_atomic_to_a_warp(device):
    values, out = (
        normal(300, dtype=torch.float32, device=device),
        poisoned(300, dtype=torch.float32, device=device),
    )
    counts = torch.zeros(2, dtype=torch.int32, device=device)
    kernels.filter(out, counts, values)
    kept, atomics = counts.tolist()
    assert torch.equal(out[:kept].sort().values, values[values > 0].sort().values)
    assert atomics == 10 or device == "cuda"  # which does not promise that lanes come together


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=dtype_id)
def test_atomic_sums_of_16_bits(device, dtype):
    bins = torch.zeros(4, dtype=dtype, device=device)
    kernels.scatter(bins)
    assert bins.tolist() == [64, 32, 48, -192]


def test_the_pages_example(device):
    [source] = re.findall(r"```cpp\n(.*?)```", (REPOSITORY / "docs/cuda.md").read_text(), re.DOTALL)
    values, total = whole(1000, dtype=torch.float16, device=device), torch.zeros(1, device=device)
    jitops.load_inline("add_up", source).add_up(total, values)
    assert total.item() == values.double().sum().item()


@pytest.mark.parametrize(
    ("how", "message"), [*enumerate(["leaves that thread out", "power of two", "deadlock", "__trap"])]
)
def test_the_cpu_archs_report_what_is_undefined_and_go_on(how, message):
    if not devices.named("cpu").arch.startswith("cpu"):
        pytest.skip("undefined on a GPU")
    with pytest.raises(jitops.LaunchError, match=message):
        kernels.misuse(how)
    test_scan("cpu", 64)


@pytest.mark.parametrize("arch", SLOW_GPU_ARCHS)
def test_it_compiles_for_gpus(arch):
    assert b"softmax_kernel" in kernels.build(arch).read_bytes()
