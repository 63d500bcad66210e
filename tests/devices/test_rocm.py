"""ROCm as its users have it installed. The layouts are made of the real compiler, headers and runtime."""

import json
import os
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

import jitops
from jitops import devices
from jitops.build import toolchains
from jitops.devices import amd_gpus, hip_runtime

from support import DATA, compile_shared

needs_rocm = pytest.mark.toolchain("hip")
STREAM_OF = """#include <jitops/op.h>
int64_t stream_of(jitops::Tensor) { return reinterpret_cast<int64_t>(jitops::stream()); }
JITOPS_EXPORT(stream_of);
"""
# Needs the device libraries, and links the runtime.
KERNEL = """#include <jitops/gpu.h>
__global__ void sine(float* x) { *x = sinf(*x); }
void run(jitops::MutTensor x) { jitops::launch(sine, {1, 1}, x.data<float>()); }
JITOPS_EXPORT(run);
"""
# Where each kind of install has clang, its device libraries and the runtime.
STOCK = ("lib/llvm/bin", "amdgcn/bitcode", "libamdhip64.so")
WHEEL = ("lib/llvm/bin", "lib/llvm/amdgcn/bitcode", "libamdhip64.so.{major}")


@pytest.fixture
def real():
    return toolchains.find("hip")


def install(real, root, layout=STOCK):
    clang, bitcode, runtime = layout
    real_root = Path(real.root)
    links = {
        "include": real_root / "include",
        "share": real_root / "share",
        f"{clang}/clang++": real.compiler[0],
        bitcode: next(path for _, place, _ in (STOCK, WHEEL) if (path := real_root / place).exists()),
        f"lib/{runtime.format(major=real.identity['runtime_major'])}": toolchains.hip_runtime_library(
            real.root
        ),
    }
    for name, target in links.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).symlink_to(target)
    return str(root)


@pytest.fixture
def bare_machine(real, tmp_path, monkeypatch):
    """One whose /opt, site-packages and first folder on PATH are under the folder returned."""
    for name in ("ROCM_PATH", "ROCM_HOME"):
        monkeypatch.delenv(name, raising=False)
    path = [part for part in os.get_exec_path() if not shutil.which("hipcc", path=part)]
    monkeypatch.setenv("PATH", os.pathsep.join([str(tmp_path / "bin"), *path]))
    monkeypatch.setattr("jitops.base.rocm._STOCK_ROCM", str(tmp_path / "opt/rocm"))
    others = [site for site in sys.path if not list(Path(site).glob("_rocm_sdk_core*"))]
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site"), *others])
    return tmp_path


@needs_rocm
def test_each_install_is_found_and_outranks_those_before_it(real, bare_machine, monkeypatch):
    (bare_machine / "opt/rocm-9.0.0/lib").mkdir(parents=True)  # a runtime alone
    with pytest.raises(jitops.ToolchainError, match="set ROCM_PATH"):
        toolchains.find("hip")
    for place in ("opt/rocm-6.4.3", "opt/rocm-7.2.0", "opt/rocm-7.10.0", "opt/rocm/core", "opt/rocm"):
        assert install(real, bare_machine / place) == toolchains.find("hip").root

    on_path = install(real, bare_machine / "module")
    for directory in ("bin", "module/bin"):
        (bare_machine / directory).mkdir()
    (bare_machine / "module/bin/hipcc").touch(0o755)
    (bare_machine / "bin/hipcc").symlink_to(bare_machine / "module/bin/hipcc")
    assert toolchains.find("hip").root == on_path
    assert install(real, bare_machine / "site/_rocm_sdk_core", WHEEL) == toolchains.find("hip").root
    for variable in ("ROCM_HOME", "ROCM_PATH"):
        monkeypatch.setenv(variable, root := install(real, bare_machine / variable))
        assert toolchains.find("hip").root == root
    assert toolchains.find("hip").identity == real.identity


@needs_rocm
@pytest.mark.parametrize(("place", "layout"), [("opt/rocm", STOCK), ("site/_rocm_sdk_core", WHEEL)])
def test_each_layout_builds_whatever_hip_path_says(real, bare_machine, project, monkeypatch, place, layout):
    install(real, bare_machine / place, layout)
    project.write("other/include/hip/hip_runtime.h", "#error the headers of another ROCm")
    project.write(
        "other/share/hip/version", "HIP_VERSION_MAJOR=3\nHIP_VERSION_MINOR=0\nHIP_VERSION_PATCH=0\n"
    )
    monkeypatch.setenv("HIP_PATH", str(project.root / "other"))
    library = jitops.load_inline("sine", KERNEL).build("gfx942").read_bytes()
    assert b"amdgcn-amd-amdhsa--gfx942" in library
    assert f"libamdhip64.so.{real.identity['runtime_major']}\0".encode() in library


@needs_rocm
def test_the_users_device_libraries_are_used(project, monkeypatch):
    monkeypatch.setenv("HIP_DEVICE_LIB_PATH", str(project.root))
    with pytest.raises(jitops.Error, match="ROCm device library"):
        jitops.load_inline("sine", KERNEL).build("gfx942")


def bundle_in_torch(real, project, name, rename):
    """A package laid out as torch's ROCm wheels are, with a copy of the runtime that it links as `name`."""
    runtime = Path(toolchains.hip_runtime_library(real.root)).read_bytes()
    soname = f"libamdhip64.so.{real.identity['runtime_major']}".encode()
    if rename:
        runtime = runtime.replace(soname + b"\0", name.encode().ljust(len(soname) + 1, b"\0"), 1)
    # With no soname, this leaves its file name in what links it.
    bundled = compile_shared(project.write("empty.c", ""), project.write(f"torch/lib/{name}", ""))
    options = [
        f"-L{bundled.parent}",
        "-Wl,--no-as-needed,--disable-new-dtags,-rpath,$ORIGIN/lib",
        f"-l:{name}",
    ]
    extension = project.write(
        "extension.c",
        '#include <Python.h>\nstatic PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C"};\n'
        "PyMODINIT_FUNC PyInit__C() { return PyModule_Create(&definition); }\n",
    )
    include = sysconfig.get_paths()["include"]
    compile_shared(extension, project.root / "torch/_C.so", f"-I{include}", *options)
    bundled.write_bytes(runtime)
    project.write("torch/__init__.py", "from . import _C, version")
    project.write("torch/version.py", "hip: str | None = '7.2.0'")
    return str(bundled)


def run_with_runtime(real, project, code):
    """The HIP runtimes that are mapped after `code`, and its stderr."""
    code += "\nmapped = {line.split()[-1] for line in open('/proc/self/maps') if 'libamdhip' in line}"
    code += "\nprint(json.dumps(sorted(mapped)))"
    # tools/rocm-from-debian.sh makes this wrapper, for a runtime that needs a newer glibc.
    wrapper = [path for path in [f"{real.root}/bin/rocm-run"] if os.path.exists(path)]
    prelude = "import ctypes, json\nfrom jitops import hip_runtime\n"
    libraries = os.pathsep.join(filter(None, [f"{real.root}/lib", os.environ.get("LD_LIBRARY_PATH")]))
    command = [*wrapper, sys.executable, "-c", prelude + code]
    result = project.run(command=command, env={"LD_LIBRARY_PATH": libraries})
    return json.loads(result.stdout.splitlines()[-1]), result.stderr


@needs_rocm
def test_one_runtime_is_mapped_however_torch_bundles_its_own(real, project):
    op = jitops.load_inline("sine", KERNEL).build("gfx942")
    load = f"hip_runtime.library(); ctypes.CDLL({str(op)!r})"
    for name, rename in [("libamdhip64.so", False), ("libamdhip64.so", True), ("libamdhip64-a.so", True)]:
        bundled = bundle_in_torch(real, project, name, rename)
        for code in (f"import torch; {load}", f"{load}; import torch"):
            assert run_with_runtime(real, project, code)[0] == [bundled], (name, rename, code)

    project.write("torch/__init__.py", "raise SystemExit('a torch without ROCm was imported')")
    project.write("torch/version.py", "hip: str | None = None")
    stock = os.path.realpath(toolchains.hip_runtime_library(real.root))
    assert run_with_runtime(real, project, load)[0] == [stock]


@needs_rocm
def test_of_two_runtimes_that_others_mapped_torchs_is_used(real, project):
    bundled = bundle_in_torch(real, project, "libamdhip64.so", rename=False)
    other = project.write("another/libamdhip64.so", Path(bundled).read_bytes())
    code = f"ctypes.CDLL({str(other)!r}); import torch; hip_runtime.library()"
    mapped, stderr = run_with_runtime(real, project, code)
    assert mapped == [str(other), bundled] and f"and uses {bundled}." in stderr


def on_a_stand_in(project, major, code, **options):
    runtime = project.root / f"libamdhip64.so.{major}"
    compile_shared(DATA / "one_amd_gpu.c", runtime, f"-DRUNTIME_VERSION={major}0200000")
    shutil.copy(DATA / "rocm_arrays.py", project.root)
    prelude = f"""
import ctypes, torch, jitops, rocm_arrays
from jitops import hip_runtime
hip_runtime.library = lambda: ctypes.CDLL({str(runtime)!r})
torch._C._cuda_getCurrentRawStream = lambda ordinal: 222
stream_of = jitops.load_inline("streams", {STREAM_OF!r}, language="cpp").stream_of
"""
    return project.run(prelude + code, **options)


has_exchange = pytest.mark.skipif(
    not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"), reason="needs DLPack's exchange API"
)


@needs_rocm
@has_exchange
def test_torchs_tensors_run_on_its_current_stream_and_other_arrays_on_their_own(real, project):
    code = "x = torch.ones(4).as_subclass(rocm_arrays.Torchs)\n"
    code += "print(stream_of(rocm_arrays.AnotherLibrarys()), stream_of(x))"
    assert on_a_stand_in(project, real.identity["runtime_major"], code).stdout == "111 222\n"


@needs_rocm
@has_exchange
def test_a_compiler_of_another_major_than_the_runtime_is_refused_before_it_builds(real, project):
    major = real.identity["runtime_major"] + 1
    result = on_a_stand_in(project, major, "stream_of(rocm_arrays.AnotherLibrarys())", succeeds=False)
    assert f"but this process runs HIP {major} (set ROCM_PATH" in result.stderr and not result.compiled


@pytest.mark.parametrize(
    "sign", ["WSL2's device file", "a ROCm build of torch", "a mapped runtime", "a name"]
)
def test_without_a_topology_the_runtime_is_asked(project, sign):
    runtime = compile_shared(
        DATA / "one_amd_gpu.c", project.root / "libamdhip64.so.7", "-DRUNTIME_VERSION=70200000"
    )
    give = {
        "WSL2's device file": "amd_gpus._DEVICE_FILES = ['ops.py']",
        "a ROCm build of torch": "import torch; torch.version.hip = '7.2'",
        "a mapped runtime": "hip_runtime.library()",
        "a name": "assert devices.named('cuda:0').arch == 'gfx950'",
    }
    project.write("torch/__init__.py", "from . import cuda, version")
    project.write("torch/cuda.py", "is_initialized = lambda: False")
    project.write("torch/version.py", "hip = None")
    code = f"""
import ctypes, pytest, jitops
from jitops import amd_gpus, devices, hip_runtime
amd_gpus._NODES, amd_gpus._DEVICE_FILES = "absent", []
hip_runtime.library = lambda: ctypes.CDLL({str(runtime)!r})
assert devices.gpu_archs() == [] and devices.named().arch == "cpu" and not hip_runtime._mapped()
{give[sign]}
assert devices.expand_archs(["native"]) == devices.gpu_archs() == ["gfx950"]
assert devices.named().arch == devices.named("cuda").arch == "gfx950"
with pytest.raises(jitops.Error, match="no arch for device 1"):
    devices.named("cuda:1")
"""
    project.run(code, env={"CUDA_VISIBLE_DEVICES": ""})


@pytest.mark.gpu
@pytest.mark.skipif(not torch.version.hip, reason="needs a ROCm build of torch")
def test_torch_and_the_topology_agree():
    names = [torch.cuda.get_device_properties(i).gcnArchName for i in range(torch.cuda.device_count())]
    assert amd_gpus.visible_archs() == [name.partition(":")[0] for name in names]
    assert len(hip_runtime._mapped()) == 1


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, "gfx950 gfx942 gfx90a gfx1201"),
        ({"ROCR_VISIBLE_DEVICES": "3, 0"}, "gfx1201 gfx950"),
        ({"ROCR_VISIBLE_DEVICES": "1,1,0"}, "gfx942"),
        ({"ROCR_VISIBLE_DEVICES": "gpu-00ab09,0,4,1"}, "gfx90a gfx950"),
        ({"ROCR_VISIBLE_DEVICES": "GPU-00AB"}, ""),
        ({"ROCR_VISIBLE_DEVICES": ""}, ""),
        ({"HIP_VISIBLE_DEVICES": "1,1,0,-1,2"}, "gfx942 gfx950"),
        ({"HIP_VISIBLE_DEVICES": "1", "ROCR_VISIBLE_DEVICES": "3,2"}, "gfx90a"),
        ({"HIP_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "0"}, "gfx942"),
        ({"HIP_VISIBLE_DEVICES": "", "CUDA_VISIBLE_DEVICES": "0"}, ""),
        ({"CUDA_VISIBLE_DEVICES": "2"}, "gfx90a"),
        ({"CUDA_VISIBLE_DEVICES": ""}, ""),
        ({"HIP_VISIBLE_DEVICES": "3", "HSA_OVERRIDE_GFX_VERSION": "12.0.0"}, "gfx1200"),
    ],
)
def test_gpus_are_listed_as_hip_would_list_them(tmp_path, monkeypatch, variables, expected):
    # Node 0 is a CPU, and node 8 is a GPU whose device file this container lacks.
    for node, version in {0: 0, 2: 90500, 3: 90402, 8: 110000, 9: 90010, 10: 120001}.items():
        (tmp_path / str(node)).mkdir()
        (tmp_path / str(node) / "properties").write_text(
            f"gfx_target_version {version}\ndrm_render_minor {128 + node}\nunique_id {0xAB00 + node << 40}\n"
        )
        if node != 8:
            (tmp_path / f".renderD{128 + node}").touch()
    monkeypatch.setattr(amd_gpus, "_NODES", str(tmp_path))
    monkeypatch.setattr(amd_gpus, "_RENDER_DEVICE", f"{tmp_path}/.renderD{{}}")
    for name in (
        "ROCR_VISIBLE_DEVICES",
        "HIP_VISIBLE_DEVICES",
        "CUDA_VISIBLE_DEVICES",
        "HSA_OVERRIDE_GFX_VERSION",
    ):
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert [arch for arch in devices.gpu_archs() if arch.startswith("gfx")] == expected.split()
