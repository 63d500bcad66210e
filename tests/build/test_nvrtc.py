"""Building for CUDA with no toolkit: NVRTC for the code objects, and the C++ compiler for the rest."""

import contextlib
import os
import signal
from pathlib import Path

import pytest
import torch

import jitops
from jitops import devices
from jitops.build import nvcc_options, nvrtc, toolchains
from jitops.cli import registry
from jitops.families.gdr.modules import kernels as gdr
from jitops.pytorch.contest import Contest

from support import DATA, NO_GPU, finish, is_running, wait_until

needs_nvrtc = pytest.mark.toolchain(toolchains.NVRTC)
KERNEL = """\
#include <cstdint>
#include <value.h>
extern "C" __global__ void fill(int* out, int value) { out[threadIdx.x] = value + uint32_t(VALUE); }
"""


@pytest.fixture
def two_files(project, monkeypatch):
    """Declares a module of a host source and a code object, on a machine whose toolkit is hidden."""
    monkeypatch.setenv("CUDA_HOME", "/nowhere")
    project.write("fill.cu", KERNEL)
    project.write("late/value.h", "#define VALUE 0x51a7e001\n")

    def declare(**options):
        folders = [project.root / "early", project.root / "late"]
        objects = [project.root / "fill.cu"]
        return jitops.Module(
            "two", [DATA / "fill_host.cpp"], code_objects=objects, include_dirs=folders, **options
        )

    return declare


def holds(library, value):
    return value.to_bytes(4, "little") in library.read_bytes()


@needs_nvrtc
def test_each_header_that_nvrtc_reads_or_misses_is_in_the_key(project, two_files):
    first = two_files().build("sm_90")
    assert holds(first, 0x51A7E001) and two_files().build("sm_90") == first
    assert [entry["toolchain"][:6] for entry in project.listing()] == ["NVRTC "]
    project.write("late/value.h", "#define VALUE 0x51a7e002\n")
    assert holds(two_files().build("sm_90"), 0x51A7E002)
    project.write("early/value.h", "#define VALUE 0x51a7e003\n")
    assert holds(two_files().build("sm_90"), 0x51A7E003)


@needs_nvrtc
def test_an_entry_names_no_file_of_python_or_of_this_tree(project, two_files):
    manifest = two_files().build("sm_90").with_name("manifest.json").read_text()
    footprint = manifest.partition('"footprint"')[2].partition('"roots"')[0]
    assert "value.h" in footprint and "python" not in footprint.lower() and str(project.root) not in footprint


@needs_nvrtc
def test_nvccs_flags_reach_the_compiler_that_they_are_for(project, two_files):
    project.write("late/value.h", "static_assert(__cplusplus > 201703);\n#define VALUE (HIGH + LOW)\n")
    flags = ["-O3", "-std=c++20", "-D", "HIGH=0x51a7e000", "-Xcompiler=-Wall,-DLOW=4", "--use_fast_math"]
    flags += ["-Xptxas", "-O2", "--maxrregcount=64", "-lineinfo", "--expt-relaxed-constexpr"]
    assert holds(two_files(flags=flags).build("sm_90"), 0x51A7E004)


def test_flags_are_divided_as_nvcc_would_pass_them_on():
    flags = [
        "-DA=1,B",
        "-I",
        "/x",
        "--optimize",
        "3",
        "-ftz=true",
        "-Xcompiler",
        "-g -UC",
        "-rdc=true",
        "-w=1",
    ]
    assert nvcc_options.divide(flags) == (
        ["-DA=1", "-DB", "-I/x", "-O3", "-g", "-UC"],
        ["-DA=1", "-DB", "-I/x", "--ftz=true", "-UC"],
        ["-rdc=true", "-w=1"],
    )


@needs_nvrtc
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"sources": [DATA / "fill.cu"]}, "NVRTC compiles no host code, so it cannot build fill.cu"),
        ({"code_objects": [DATA / "fill.ptx"]}, "NVRTC cannot assemble fill.ptx"),
        ({"flags": ["-rdc=true"]}, "NVRTC has nothing like the flag '-rdc=true'"),
    ],
)
def test_what_needs_nvcc_says_why_and_how_to_get_it(two_files, options, cause):
    with pytest.raises(jitops.ToolchainError, match=f"{cause}.*`pip install 'cuda-toolkit"):
        jitops.Module("needy", **{"sources": [DATA / "fill_host.cpp"], **options}).build("sm_90")


@needs_nvrtc
def test_a_kernel_may_include_what_kernels_usually_do(project, two_files):
    headers = ["cuda_runtime.h", "cuda_fp16.h", "cuda_bf16.h", "cfloat", "cmath", "cstddef", "stdio.h"]
    kernel = """
    static_assert(sizeof(std::exp(1.0f)) == 4 && INFINITY > FLT_MAX && sizeof(std::int64_t) == 8);
    static_assert(offsetof(float4, z) == 8 && LONG_MAX > SHRT_MAX && M_PI_2 == M_PI / 2);
    extern "C" __global__ void fill(half* x, __nv_bfloat16* y) { *x = __float2half(std::sqrt(float(*y))); }"""
    project.write("fill.cu", "".join(f"#include <{name}>\n" for name in headers) + kernel)
    assert b".text.fill" in two_files().build("sm_90").read_bytes()


@needs_nvrtc
def test_what_nvrtc_lacks_is_explained(project, two_files):
    with pytest.raises(jitops.ToolchainError, match=r"NVRTC [\d.]+ does not know sm_990.* sm_90"):
        two_files().build("sm_990")
    for source in ("#include <type_traits>", "#include <cmath>\nint type_traits = std::max(1, 2);"):
        project.write("fill.cu", source)
        with pytest.raises(jitops.BuildError, match=r"(?s)type_traits.*no C\+\+ library.*`pip install"):
            two_files().build("sm_90")


@needs_nvrtc
def test_the_tuner_builds_its_candidates_together(two_files, monkeypatch, capsys):
    module = two_files(variants={"N": [1, 2]})
    gpu = devices.named("cpu")._replace(arch="sm_90")
    monkeypatch.setattr(devices, "of", lambda *place: gpu)
    assert Contest(module, "fill", None, torch.device("cpu"))._build(list(module._variants))
    assert "compiling 2 libraries" in capsys.readouterr().err


@needs_nvrtc
def test_an_error_names_the_users_file_and_line(project, two_files):
    path = project.write("fill.cu", "\ufeff// \u00e9\r\n__global__ void fill() { undeclared(); }")
    with pytest.raises(jitops.BuildError, match=f'sm_90:\n{path}:2: error: identifier "undeclared"'):
        two_files().build("sm_90")


@needs_nvrtc
@pytest.mark.parametrize("name", ["fill.cu", "late/value.h"])
def test_code_that_nvrtc_would_take_for_a_comment_is_refused(project, two_files, name):
    path = project.write(name, (project.root / name).read_text() + "// a remark\r__device__ int lost;")
    with pytest.raises(jitops.BuildError, match=f"sm_90:\n{path}: error: .* end in CR alone"):
        two_files().build("sm_90")


@needs_nvrtc
@pytest.mark.toolchain("cuda")
@pytest.mark.slow
def test_nvcc_comes_first_and_its_entries_serve_a_node_without_it(project, two_files, monkeypatch):
    monkeypatch.delenv("CUDA_HOME")
    monkeypatch.delenv("JITOPS_NVRTC", raising=False)
    by_nvcc = two_files().build("sm_90")
    with monkeypatch.context() as node:
        node.setenv("CUDA_HOME", "/nowhere")
        assert two_files().build("sm_90") == by_nvcc
    monkeypatch.setenv("JITOPS_NVRTC", "1")
    assert two_files().build("sm_90") != by_nvcc
    jitops.Module("single", [DATA / "fill.cu"]).build("sm_90")
    compilers = sorted((entry["module"], entry["toolchain"].split()[0]) for entry in project.listing())
    assert compilers == [("single", "nvcc"), ("two", "NVRTC"), ("two", "nvcc")]


@needs_nvrtc
def test_doctor_names_the_compiler(project, two_files):
    report = project.cli("doctor", env=NO_GPU).stdout
    assert f"at {nvrtc.find().library}. A .cu file with both host and device code needs nvcc" in report


def test_of_several_installs_torchs_is_taken(tmp_path, monkeypatch):
    for folder, major, minor in (("cuda_nvrtc", 12, 8), ("cu13", 13, 0), ("cu11", 11, 8)):
        (lib := tmp_path / "nvidia" / folder / "lib").mkdir(parents=True)
        for name in (f"libnvrtc.so.{major}", f"libnvrtc-builtins.so.{major}.{minor}"):
            (lib / name).touch()
    (tmp_path / "torch").mkdir()
    monkeypatch.setattr("sys.path", [str(tmp_path)])
    for version in ((12, 8), (13, 0)):
        (tmp_path / "torch/version.py").write_text("cuda: Optional[str] = '{}.{}'\n".format(*version))
        assert nvrtc.find().version == version


def test_one_that_is_too_old_for_the_headers_is_not_taken(tmp_path, monkeypatch):
    (lib := tmp_path / "nvidia/cuda_nvrtc/lib").mkdir(parents=True)
    for name in ("libnvrtc.so.12", "libnvrtc-builtins.so.12.2"):
        (lib / name).touch()
    monkeypatch.setattr("sys.path", [str(tmp_path)])
    with pytest.raises(jitops.ToolchainError, match=r"NVRTC 12\.3 or later is not installed"):
        nvrtc.find()
    (lib / "libnvrtc-builtins.so.12.2").rename(lib / "libnvrtc-builtins.so.12.3")
    assert nvrtc.find().version == (12, 3)


def compilers_under(directory):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "cwd").resolve().is_relative_to(directory) and "nvrtc" in (
                process / "maps"
            ).read_text():
                found.append(int(process.name))
    return found


@needs_nvrtc
def test_nvrtc_ends_with_the_process_that_waits_for_it(project, two_files, tmp_path):
    project.write("fill.cu", "#define A(x) x x x x x x x x x x\n" + "A(" * 7 + "static_assert(1);" + ")" * 7)
    project.declare("code_objects=[here / 'fill.cu']")
    (scratch := tmp_path / "scratch").mkdir()
    process = project.start("from ops import kernels; kernels.build('sm_90')", env={"TMPDIR": scratch})
    wait_until(lambda: compilers_under(scratch))
    [compiler] = compilers_under(scratch)
    process.send_signal(signal.SIGKILL)
    finish(process, succeeds=False)
    wait_until(lambda: not is_running(compiler) and not any(scratch.iterdir()), seconds=20)


@needs_nvrtc
@pytest.mark.toolchain("cuda")
@pytest.mark.slow
def test_it_comes_first_for_the_shipped_ops_of_hopper(project, monkeypatch):
    monkeypatch.delenv("JITOPS_NVRTC", raising=False)

    def compiler(arch="sm_90", **variables):
        with monkeypatch.context() as changed:
            for name, value in variables.items():
                changed.setenv(name, value)
            return toolchains.for_recipe(gdr._declaration.recipe(gdr._declaration.variants[0], arch))

    assert compiler().nvrtc and compiler("sm_80", JITOPS_NVRTC="1").nvrtc
    assert compiler("sm_80").is_nvcc and compiler(JITOPS_NVRTC="0").is_nvcc
    assert compiler(NVCC_APPEND_FLAGS="-lineinfo").is_nvcc
    older = project.write(
        "bin/nvcc", f'#!/bin/sh\n{toolchains.find("cuda").compiler[0]} "$@" | sed s/13/12/g'
    )
    older.chmod(0o755)
    assert compiler(PATH=f"{older.parent}:{os.environ['PATH']}", CUDA_HOME="").is_nvcc
    with pytest.warns(UserWarning, match="is ignored"):
        assert compiler(JITOPS_NVRTC="auto").nvrtc
    assert "The shipped ops for sm_90 go to NVRTC" in project.cli("doctor", env=NO_GPU).stdout


@needs_nvrtc
@pytest.mark.toolchain("cuda")
@pytest.mark.slow
def test_a_shipped_op_takes_either_compilers_entry(project, monkeypatch):
    first, second = (gdr.variant(**variant) for variant in gdr.variants[:2])
    monkeypatch.setenv("JITOPS_NVRTC", "0")
    by_nvcc = first.build("sm_90")
    monkeypatch.delenv("JITOPS_NVRTC")
    by_nvrtc = second.build("sm_90")
    assert sorted(entry["toolchain"][:4] for entry in project.listing()) == ["NVRT", "nvcc"]
    other_host = project.write("other/g++", '#!/bin/sh\nexec g++ "$@"')
    other_host.chmod(0o755)
    for node in ({}, {"CUDA_HOME": "/nowhere", "CXX": str(other_host)}):
        for name, value in node.items():
            monkeypatch.setenv(name, value)
        assert [first.build("sm_90"), second.build("sm_90")] == [by_nvcc, by_nvrtc]
        assert [entry["current"] for entry in project.listing()] == [True, True]


@needs_nvrtc
@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["NVRTC", pytest.param("nvcc", marks=pytest.mark.toolchain("cuda"))])
def test_every_shipped_module_compiles(monkeypatch, compiler):
    monkeypatch.setenv("JITOPS_NVRTC", str(int(compiler == "NVRTC")))
    for module in registry.shipped_modules():
        if module._declaration.supports("sm_90"):
            library = module.variant(**module.variants[0]).build("sm_90")
            assert f'"{compiler} ' in library.with_name("manifest.json").read_text()


@needs_nvrtc
@pytest.mark.gpu
def test_the_kernel_runs(two_files):
    out = torch.zeros(64, dtype=torch.int32, device="cuda")
    two_files().fill(out, 1, 0)
    assert out.tolist() == [0x51A7E002] * 64
