import pytest
import torch

import jitops
from jitops import archs, devices, settings

from support import DATA, compile_shared

# Host memory, which DLPack is made to describe as a GPU's.
ON_TWO_GPUS = f"""
import ctypes, numpy, jitops
class OnGpu:
    def __init__(self, index): self.index = index
    def __dlpack__(self, **_):
        capsule = numpy.zeros(4, "int32").__dlpack__()
        pointer = ctypes.pythonapi.PyCapsule_GetPointer
        pointer.restype, pointer.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
        (ctypes.c_int * 2).from_address(pointer(capsule, b"dltensor") + 8)[:] = [2, self.index]
        return capsule
kernels = jitops.Module("fill", [{str(DATA / "fill_host.cpp")!r}], code_objects=[{str(DATA / "fill.ptx")!r}])
"""


def two_gpus(directory, driver_version=99000):
    compile_shared(DATA / "two_gpus.c", directory / "libcuda.so.1", f"-DDRIVER_VERSION={driver_version}")
    return {"LD_LIBRARY_PATH": directory, "ROCR_VISIBLE_DEVICES": ""}


@pytest.mark.toolchain("cuda")
def test_mixed_gpus_each_get_their_own_library_and_code_objects(project, tmp_path):
    code = ON_TWO_GPUS + "for index in (1, 0, 1, 0): kernels.fill(OnGpu(index), 0, 0)"
    assert project.run(code, env=two_gpus(tmp_path)).stdout.splitlines() == [
        *("load sm_90", "launch sm_90 on 1", "load sm_80", "launch sm_80 on 0"),
        *("launch sm_90 on 1", "launch sm_80 on 0"),
    ]
    result = project.run(
        ON_TWO_GPUS + "kernels.fill(OnGpu(0), OnGpu(1))", env=two_gpus(tmp_path), succeeds=False
    )
    assert (
        "ValueError: fill.fill: argument 2 is on cuda:1, but the tensors before it are on cuda:0"
        in result.stderr
    )
    project.cli("build", "ops.py", env=two_gpus(tmp_path))
    assert [record["arch"] for record in project.listing("demo")] == ["sm_80", "sm_90"]


@pytest.mark.toolchain("cuda")
def test_a_driver_older_than_the_toolkit_is_named(project, tmp_path):
    code = ON_TWO_GPUS + "kernels.fill(OnGpu(0), 0, 0)"
    assert "this machine runs 11" in project.run(code, env=two_gpus(tmp_path, 11080), succeeds=False).stderr


@pytest.mark.emulated
def test_two_amd_devices(request, project):
    arch = request.config.getoption("--host-arch")
    try:
        devices.send_host_tensors_to(arch, 1)
    except jitops.Error:
        arch = "cpu"
    if archs.backend_of(arch) != "hip":
        pytest.skip("needs an emulator of two AMD GPUs")
    source = (DATA / "fill_host.cpp").read_text() + "#include <hip/hip_runtime_api.h>\n"
    source += (
        "int current() { int device; (void)hipGetDevice(&device); return device; }\nJITOPS_EXPORT(current);"
    )
    for ordinal in (1, 0):
        devices.send_host_tensors_to(arch, ordinal)
        module = jitops.load_inline("fill", source, language="cpp", code_objects=[DATA / "fill.s"])
        module.fill(out := torch.zeros(64, dtype=torch.int32), ordinal, 0)
        assert (out.tolist(), module.current()) == ([ordinal + 3] * 64, ordinal)
    assert len(project.libraries()) == 1


@pytest.mark.parametrize(
    ("text", "arch"),
    [
        *(
            (text, "sm_90")
            for text in ["9.0", "9.0+PTX", "9.0a", "SM_90", "sm90", "sm_90a", "compute_90", " 90 "]
        ),
        *((text, "sm_100") for text in ["10.0", "sm_100", "100"]),
        ("gfx942:sramecc+:xnack-", "gfx942"),
        ("GFX950", "gfx950"),
        ("gfx90a", "gfx90a"),
        ("gfx1201", "gfx1201"),
    ],
)
def test_arch_spellings(text, arch):
    assert archs.canonical(text) == arch


@pytest.mark.parametrize("text", ["gxf950", "gfx95", "sm_9", "h100", "../cpu", "sm_90/x", "sm_٩٠"])
def test_a_misspelt_arch_is_refused(text):
    with pytest.raises(ValueError, match="is not an arch: pass one like sm_80"):
        devices.expand_archs([text])


def test_arch_lists():
    assert devices.expand_archs(["8.0;9.0+PTX, gfx950", "sm_90 cpu"]) == ["sm_80", "sm_90", "gfx950", "cpu"]


def test_switches(monkeypatch):
    for value, meaning in {
        "1": True,
        "TRUE": True,
        " On": True,
        "yes": True,
        "0": False,
        "Off": False,
        "": False,
    }.items():
        monkeypatch.setenv("JITOPS_NO_BUILD", value)
        assert settings.no_build() is meaning
    monkeypatch.setenv("JITOPS_NO_BUILD", "maybe")
    with pytest.warns(UserWarning, match="JITOPS_NO_BUILD='maybe' is ignored"):
        assert not settings.no_build()
