import pytest
import torch

import jitops
from jitops import devices

from support import DATA, GPU_ARCHS
from support.numerics import dtype_id

kernels = jitops.Module("portable", [DATA / "portable.cu"])
NARROW = [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.int8]
UNSATURATED = [getattr(torch, name) for name in ("float8_e5m2", "float8_e8m0fnu") if hasattr(torch, name)]


def convert(values, dtype, device):
    padded = torch.cat([values, values.new_zeros(-len(values) % 256)]).to(device)
    out = torch.empty(len(padded), dtype=dtype, device=device)
    assert kernels.convert(out, padded)
    return out[: len(values)].cpu()


def every_value(dtype):
    bits = torch.int16 if dtype.itemsize == 2 else torch.int8
    return torch.arange(2 ** (8 * dtype.itemsize)).to(bits).view(dtype)


@pytest.mark.parametrize("dtype", NARROW + UNSATURATED, ids=dtype_id)
def test_every_value_widens_exactly(device, dtype):
    values = every_value(dtype)
    torch.testing.assert_close(
        convert(values, torch.float32, device), values.float(), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("dtype", UNSATURATED, ids=dtype_id)
def test_narrowing_gives_torchs_bits(device, dtype):
    """Every value and every tie of these types is a bfloat16."""
    bits = every_value(torch.bfloat16).view(torch.int16).int() << 16
    values = torch.cat([bits, bits + 1, bits | 0xFFFF]).view(torch.float32)
    assert torch.equal(convert(values, dtype, device).view(torch.uint8), values.to(dtype).view(torch.uint8))


@pytest.mark.parametrize("dtype", NARROW, ids=dtype_id)
def test_narrowing_at_and_around_every_tie(device, dtype):
    exact = every_value(dtype).float()
    exact = exact[exact.isfinite()].unique()
    ties = ((exact[1:].double() + exact[:-1].double()) / 2).float()
    extremes = torch.tensor([float("inf"), float("nan"), 3.4e38, 65520, 464, 248, 1e-45, 0])
    values = torch.cat(
        [exact, ties, ties.nextafter(exact[1:]), ties.nextafter(exact[:-1]), extremes, -extremes]
    )
    expected = values.clamp(exact[0], exact[-1]) if dtype.itemsize == 1 else values
    expected = (expected.round().nan_to_num() if dtype == torch.int8 else expected).to(dtype)
    torch.testing.assert_close(
        convert(values, dtype, device).float(), expected.float(), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("shape", [(64, 1), (16, 8), (2, 32), (3, 64), (2, 192), (1, 1024)])
def test_reductions_and_shuffles(device, shape):
    values = torch.randint(-900, -1, shape, dtype=torch.int32, generator=torch.Generator().manual_seed(0)).to(
        device
    )
    sums, maxima, rotated = (torch.zeros_like(values) for _ in range(3))
    wave = kernels.reduce(sums, maxima, rotated, values)
    assert (sums == values.sum(1, keepdim=True)).all() and (maxima == values.amax(1, keepdim=True)).all()
    assert torch.equal(rotated.view(-1, wave), values.view(-1, wave).roll(-1, 1))


def test_large_dynamic_shared_memory(device):
    data = torch.arange(15000, dtype=torch.int32, device=device)
    kernels.reverse(data)
    assert data.tolist() == list(reversed(range(15000)))


def test_the_cpu_archs_report_a_deadlock():
    if not devices.named("cpu").arch.startswith("cpu"):
        pytest.skip("a GPU would hang")
    with pytest.raises(jitops.LaunchError, match="deadlock"):
        kernels.diverge()


@pytest.mark.slow
@pytest.mark.parametrize("arch", GPU_ARCHS)
def test_it_compiles_for_gpus(arch):
    assert arch.encode() in kernels.build(arch).read_bytes()
