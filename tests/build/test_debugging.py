"""JITOPS_DEBUG: line information with the user's real paths, and checked accesses on the cpu archs."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import torch

import jitops
from jitops.build import toolchains

from support import DATA, on

STRAYS = DATA / "strays.cu"
READ, WRITE, VECTOR, SHARED, DYNAMIC, COPY, CALL = range(7)
THREAD = r"thread \(1, 0, 0\) of block \(2, 0, 0\)"


def at_line(mark):
    [number] = [n for n, line in enumerate(STRAYS.read_text().splitlines(), 1) if line.endswith(f"// {mark}")]
    return f", at {re.escape(str(STRAYS))}:{number}$"


@pytest.fixture(autouse=True)
def _debugging(monkeypatch):
    monkeypatch.setenv("JITOPS_DEBUG", "1")


@pytest.fixture(params=["gcc", pytest.param("clang", marks=[pytest.mark.toolchain("hip"), pytest.mark.slow])])
def strays(request, monkeypatch):
    if request.param == "clang":
        monkeypatch.setenv("CXX", toolchains.find("hip").compiler[0])
    return jitops.Module("strays", [STRAYS])


@pytest.mark.parametrize(
    ("how", "good", "bad", "report", "mark"),
    [
        (READ, 9, 10, "x: {} reads 4 bytes at offset 40 of this tensor, which spans 40 bytes", "read"),
        (WRITE, 0, -1, "x: {} writes 4 bytes at offset -4 of this tensor, which spans 40 bytes", "write"),
        (VECTOR, 4, 12, r"x: {} reads \d+ bytes at offset 48 of this tensor, which spans 40 bytes", "vector"),
        (SHARED, 3, -1, r"{} uses index -1 of an array of type 'float ?\[4\]'", "shared"),
        (DYNAMIC, 3, 4, "{} writes 4 bytes at .*", "dynamic"),
        (COPY, 10, 11, "x: {} writes 44 bytes at offset 0 of this tensor, which spans 40 bytes", "copy"),
        (CALL, 19, 20, "x: {} reads 2 bytes at offset 40 of this tensor, which spans 40 bytes", "call"),
    ],
)
def test_a_stray_access_is_stopped_and_named(strays, how, good, bad, report, mark):
    around, out = torch.full((32,), 7.0), torch.zeros(1)
    with pytest.raises(jitops.Error, match=report.format(THREAD) + at_line(mark)):
        strays.touch(around[8:18], out, how, bad)
    assert (around == 7).all() and out == 0
    strays.touch(around[8:18], out, how, good)


def test_lists_workspaces_null_pointers_and_host_code(strays):
    out, items = torch.zeros(1), [torch.zeros(64), torch.zeros(5)]
    strays.touch_item(items, out, 4), strays.touch_scratch(out, 9), strays.fill_on_host(items[1], 4)
    assert items[1].tolist() == [0, 1, 2, 3, 1]
    with pytest.raises(jitops.Error, match=r"argument 1\[1\]: .* offset 20 of this tensor"):
        strays.touch_item(items, out, 5)
    with pytest.raises(jitops.Error, match="offset 40 of a workspace, which spans 40 bytes"):
        strays.touch_scratch(out, 10)
    with pytest.raises(jitops.Error, match="writes 4 bytes at 0x10, outside every tensor of the call"):
        strays.touch_null(out)
    with pytest.raises(
        jitops.Error, match=f"argument 1: the export writes .* spans 20 bytes{at_line('host')}"
    ):
        strays.fill_on_host(items[1], 6)


def test_it_is_an_entry_of_its_own_for_each_checkout(project, tmp_path):
    assert project.run(env={"JITOPS_DEBUG": None}).outcome == (1, "built")
    assert [project.run().outcome for _ in range(2)] == [(1, "built"), (1, "hit")]
    for setting in ("1", None):  # so that `clean --stale` takes neither
        listed = project.listing("ops.py", env={"JITOPS_DEBUG": setting})
        assert [entry["current"] for entry in listed] == [True, True]
    project.set_answer(2)
    assert project.run().outcome == (2, "built")
    project.set_answer(1)
    project.root = shutil.move(project.root, tmp_path / "moved")
    assert project.run(env={"JITOPS_DEBUG": None}).outcome == (1, "hit")
    assert project.run().outcome == (1, "built")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "is_by_nvrtc"),
    [on("cuda", "sm_90", ""), on(toolchains.NVRTC, "sm_90", "1"), on("hip", "gfx950", "")],
)
def test_device_code_names_the_real_files(project, monkeypatch, arch, is_by_nvrtc):
    monkeypatch.setenv("JITOPS_NVRTC", is_by_nvrtc)
    header = project.write("my headers/twice.h", "__device__ inline int twice(int x) { return x * x; }")
    source = project.write(
        "my kernels/fill.cu",
        '#include <twice.h>\nextern "C" __global__ void fill(int* out, int value) { *out = twice(value); }',
    )
    module = jitops.Module(
        "lines", [DATA / "fill_host.cpp"], code_objects=[source], include_dirs=[header.parent]
    )
    library = module.build(arch).read_bytes()
    image = project.write("image", library[library.index(b"\x7fELF", 1) :])
    table = subprocess.run(["readelf", "--debug-dump=rawline", image], capture_output=True, text=True).stdout
    assert all(path.parent.name in table and path.name in table for path in (header, source)), table


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize(
    "is_by_nvrtc", ["0", pytest.param("1", marks=pytest.mark.toolchain(toolchains.NVRTC))]
)
def test_compute_sanitizer_names_the_line(project, is_by_nvrtc):
    source = project.write(
        "my kernels/fill.cu", 'extern "C" __global__ void fill(int* out, int value) {\n  out[-64] = value;\n}'
    )
    script = (
        f"import jitops, torch; kernels = jitops.Module('lines', [{str(DATA / 'fill_host.cpp')!r}], "
        f"code_objects=[{str(source)!r}]); "
        "kernels.fill(torch.zeros(64, dtype=torch.int32, device='cuda'), 1, 0)"
    )
    variables = {"JITOPS_NVRTC": is_by_nvrtc, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    command = ["compute-sanitizer", "--target-processes=application-only", sys.executable, "-c", script]
    report = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert re.search(r"Invalid __global__ write.*\n.* in .*fill\.cu:2\n", report.stdout), report


@pytest.mark.slow
def test_shipped_ops_stay_inside_their_tensors(project):
    report = project.run(command=[sys.executable, "-m", "jitops", "check", "merge_states", "--device", "cpu"])
    assert "accesses.cpp" in "".join(path.read_text() for path in project.cache.glob("*/*/*/manifest.json"))
    assert "FAIL" not in report.stdout
