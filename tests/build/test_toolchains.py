"""Which compiler is used, how it is told from others, and what is said of an old one."""

import os
import shutil

import pytest

import jitops
from jitops.build import toolchains

from support import NO_GPU, script

TOO_NEW = '-U__GNUC__ -D__GNUC__=99 "$@"'


@pytest.fixture(autouse=True)
def _nothing_chosen(monkeypatch):
    for name in ("CXX", "NVCC_CCBIN", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"):
        monkeypatch.delenv(name, raising=False)


def test_a_warning_or_a_banner_is_not_the_compilers_version(tmp_path, monkeypatch):
    plain = toolchains.find("cpu").identity["compiler"]
    monkeypatch.setenv("LD_PRELOAD", "/nowhere/lib-1.0.so")
    monkeypatch.setenv("CXX", str(script(tmp_path / "c++", 'echo Welcome; echo 9.9 >&2; exec g++ "$@"')))
    assert toolchains.find("cpu").identity["compiler"] == plain


def test_a_script_that_an_interpreter_runs_is_part_of_the_identity(tmp_path, monkeypatch):
    digests = set()
    for value in (1, 2):
        path = script(tmp_path / "wrapper.sh", f'exec g++ -DV={value} "$@"')
        monkeypatch.setenv("CXX", f"sh {path}")
        digests.add(toolchains.find("cpu").digest)
    assert len(digests) == 2


def put_a_gcc_that_nvcc_rejects_first(tmp_path, monkeypatch):
    """Returns the folder of the good one."""
    good = os.path.dirname(shutil.which("g++"))
    for name in ("gcc", "g++"):
        script(tmp_path / "bin" / name, f"exec {good}/{name} {TOO_NEW}")
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    return good


@pytest.mark.slow
@pytest.mark.toolchain("cuda")
@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("NVCC_CCBIN", "{}"),
        ("NVCC_CCBIN", "{}/gcc"),
        ("NVCC_PREPEND_FLAGS", " -ccbin={}/g++"),
        ("NVCC_APPEND_FLAGS", "--compiler-bindir {}"),
    ],
)
def test_nvccs_host_compiler_is_chosen_in_any_way_that_nvcc_knows(
    project, tmp_path, monkeypatch, variable, value
):
    monkeypatch.setenv(variable, value.format(put_a_gcc_that_nvcc_rejects_first(tmp_path, monkeypatch)))
    module = jitops.Module("chosen", [project.root / "op.cpp", project.write("empty.cu", "")])
    library = module.build("sm_90")
    # A node has neither the variable nor the compiler.
    monkeypatch.delenv(variable)
    monkeypatch.setenv("CUDA_HOME", "/nowhere")
    assert module.build("sm_90") == library


@pytest.mark.toolchain("cuda")
def test_a_gcc_too_new_for_nvcc_names_the_setting(project, tmp_path, monkeypatch):
    put_a_gcc_that_nvcc_rejects_first(tmp_path, monkeypatch)
    with pytest.raises(jitops.ToolchainError, match=r"refuses its host compiler \(gcc versions .*NVCC_CCBIN"):
        jitops.load_inline("new", "").build("sm_90")


@pytest.mark.toolchain("cuda")
def test_a_wrapper_of_nvcc_may_choose_the_host_compiler(project, tmp_path, monkeypatch):
    """As Debian's does."""
    real = toolchains.find("cuda").compiler[0]
    good = put_a_gcc_that_nvcc_rejects_first(tmp_path, monkeypatch)
    script(tmp_path / "cuda/bin/nvcc", f'PATH={good}:$PATH exec {real} "$@"')
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    assert jitops.load_inline("wrapped", "").build("sm_90").exists()


def test_an_old_gcc_is_reported_but_not_refused(project):
    old = project.compiler(version="'g++ (GCC) 7.5.0'; echo Free Software Foundation")
    said = "gcc 7.5.0 is older than 8.5, the oldest that jitops supports"
    assert said in project.cli("doctor", env={**old, **NO_GPU}, succeeds=False).stdout
    assert project.run(env=old).stderr == "jitops: compiling demo for cpu\n"
    project.set_answer("undeclared")
    assert said in project.run(env=old, succeeds=False).stderr


def test_doctor_reports_an_old_torch_nvcc_and_rocm(project):
    project.write("torch-2.4.1.dist-info/METADATA", "Name: torch\nVersion: 2.4.1+cu121\n")
    script(project.root / "cuda/bin/nvcc", "echo Cuda compilation tools, release 11.8, V11.8.89")
    script(project.root / "rocm/llvm/bin/clang++", "echo clang version 17.0.0")
    project.write(
        "rocm/include/hip/hip_version.h", "#define HIP_VERSION_MAJOR 6\n#define HIP_VERSION_MINOR 2\n"
    )
    environment = {"CUDA_HOME": project.root / "cuda", "ROCM_PATH": project.root / "rocm", **NO_GPU}
    report = project.cli("doctor", env=environment, succeeds=False).stdout
    for said in (
        "torch 2.4.1+cu121 is older than 2.6",
        "nvcc 11.8.89 is older than 12.0",
        "ROCm 6.2 is older",
    ):
        assert said in report
