"""jitops check"""

import argparse
import os
import time

import torch

import jitops
from jitops import devices
from jitops.base import settings
from jitops.build import inventory
from jitops.cli import registry
from jitops.families import sampling as samples

# Of the largest magnitude: two roundings in the narrow types, a sum in another order in fp32, and one code of
# the quantised types.
_TOLERANCES = {
    torch.float32: 1e-5,
    torch.float16: 2**-9,
    torch.bfloat16: 2**-6,
    torch.int8: 0.008,
    torch.uint8: 0,
    torch.float8_e4m3fn: 0.072,
    torch.float8_e4m3fnuz: 0.072,
}
_ROW = "{:<46}{:<10}{:<7}{:>11}{:>10}  {}"


def _outputs(
    sample: samples.Sample, implementation: samples.Function, device: torch.device
) -> list[torch.Tensor]:
    return sample.run(implementation, samples.Random(device, sample.dtype))


def _cached_entries() -> set[str]:
    return {item.directory for item in inventory.items(settings.cache_dir())}


def _check(suite: samples.Suite, sample: samples.Sample, device: torch.device) -> bool:
    op, reference = suite.implementations(sample)
    expected = _outputs(sample, reference, device)
    before, started = _cached_entries(), time.monotonic()
    dtype = str(sample.dtype).removeprefix("torch.")
    try:
        actual = [tensor.cpu() for tensor in _outputs(sample, op, device)]
    except jitops.Error as error:
        print(_ROW.format(sample.op, dtype, "-", "-", "-", f"FAILED: {error}"), flush=True)
        return False
    seconds = time.monotonic() - started
    errors = [
        float((got.double() - want.cpu().double()).abs().max() / want.cpu().double().abs().max())
        for got, want in zip(actual, expected, strict=True)
    ]
    passed = all(error <= _TOLERANCES[got.dtype] for error, got in zip(errors, actual, strict=True))
    cache = "miss" if _cached_entries() - before else "hit"
    worst = f"{torch.tensor(errors).max():.1e}"
    print(
        _ROW.format(sample.op, dtype, cache, f"{seconds:.2f} s", worst, "ok" if passed else "FAILED"),
        flush=True,
    )
    return passed


def run(arguments: argparse.Namespace) -> int:
    shipped = sorted({declaration.name for declaration in registry.shipped()})
    if unknown := [name for name in arguments.modules if name not in shipped]:
        raise ValueError(f"{unknown[0]!r} is not a shipped module: pass some of {', '.join(shipped)}")
    name = arguments.device or ("cuda" if torch.cuda.is_available() else "cpu")
    arch, device = devices.named(name).arch, torch.device(name)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise jitops.Error(f"torch {torch.__version__} cannot use the GPU")
    print(
        f"Checking on {torch.cuda.get_device_name(device) if device.type == 'cuda' else 'the CPU'} ({arch})"
    )
    print("A library that is not in the cache yet takes seconds to compile.")
    print(_ROW.format("OP", "DTYPE", "CACHE", "BUILD + RUN", "ERROR", "").rstrip(), flush=True)
    os.environ.pop("JITOPS_FALLBACK", None)  # it would have the reference checked against itself
    suites = list(samples.suites())
    results = [
        _check(suite, sample, device)
        for module in arguments.modules or shipped
        for suite in suites
        if suite.module == module
        for sample in suite.samples
    ]
    print(f"{sum(results)} passed, {len(results) - sum(results)} failed")
    return 0 if all(results) else 1
