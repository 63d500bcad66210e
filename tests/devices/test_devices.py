import pytest
import torch

import jitops
from jitops import devices
from jitops.base import archs, settings

from support import DATA, compile_shared

# Host memory, which DLPack is made to describe as a GPU's.
ON_TWO_GPUS = f"""
import ctypes, numpy, jitops
class OnGpu:
    def __init__(self, index, kind=2): self.device = [kind, index]
    def __dlpack__(self, **_):
        capsule = numpy.zeros(4, "int32").__dlpack__()
        pointer = ctypes.pythonapi.PyCapsule_GetPointer
        pointer.restype, pointer.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
        (ctypes.c_int * 2).from_address(pointer(capsule, b"dltensor") + 8)[:] = self.device
        return capsule
kernels = jitops.Module("fill", [{str(DATA / "fill_host.cpp")!r}], code_objects=[{str(DATA / "fill.ptx")!r}])
"""


def two_gpus(directory, driver_version=99000):
    compile_shared(DATA / "two_gpus.c", directory / "libcuda.so.1", f"-DDRIVER_VERSION={driver_version}")
    return {"LD_LIBRARY_PATH": directory, "ROCR_VISIBLE_DEVICES": ""}


@pytest.mark.toolchain("cuda")
def test_mixed_gpus_each_get_their_own_library_and_code_objects(project, tmp_path):
    code = ON_TWO_GPUS + "for index in (1, 0, 1, 0): kernels.fill(OnGpu(index), 0, 0)"
    said = project.run(code, env=two_gpus(tmp_path)).stdout.splitlines()
    assert [line for line in said if not line.startswith("wait")] == [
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


@pytest.fixture
def on_two_gpus(project, tmp_path, monkeypatch):
    """Runs code there, and gives what the driver was asked to do."""
    monkeypatch.undo()  # back to the shared cache, so that the library is built once
    env = {**two_gpus(tmp_path), "JITOPS_CACHE_DIR": settings.cache_dir()}
    return lambda code: project.run(ON_TWO_GPUS + code, env=env).stdout.splitlines()


@pytest.mark.toolchain("cuda")
def test_an_array_of_an_unknown_stream_is_waited_for_even_if_the_call_fails(on_two_gpus):
    code = """
kernels.fill(OnGpu(1), 0, 0)
try: kernels.fill(OnGpu(1), 0, 2)
except jitops.LaunchError: pass
"""
    wait = "wait for 1"
    assert on_two_gpus(code) == [wait, "load sm_90", "launch sm_90 on 1", wait, wait, wait]


@pytest.mark.toolchain("cuda")
def test_managed_memory_runs_on_the_gpu_that_allocated_it(on_two_gpus):
    assert "launch sm_90 on 1" in on_two_gpus("kernels.fill(OnGpu(0, kind=13), 0, 0)")


@pytest.mark.toolchain("cuda")
def test_kernels_of_one_symbol_share_its_limit_on_shared_memory(on_two_gpus):
    code = "for which, kib in (0, 16), (1, 1), (0, 16): kernels.fill_with_shared(OnGpu(1), which, kib << 10)"
    assert on_two_gpus(code).count("launch sm_90 on 1") == 3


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
