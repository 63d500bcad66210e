"""Failed builds, and sources and paths as users really have them."""

import re
import sys
from pathlib import Path

import pytest

import jitops

from support import CALL, SLOW_GPU_ARCHS, SOURCE, Project, on, with_mounts

EVERY_BACKEND = ["cpu", *SLOW_GPU_ARCHS]
SLOW_HIP = [pytest.mark.slow, pytest.mark.toolchain("hip")]
AWKWARD = "a b $HOME $(touch hacked) `touch hacked` 'c' \"d\" e:f,g;h #é\\"


@pytest.mark.parametrize("arch", EVERY_BACKEND)
def test_a_compile_error_names_file_and_line_each_time(project, arch):
    source = project.write("my op.cu", SOURCE)
    project.write("answer.h", "#define ANSWER 1\n\nint broken = undeclared;\n")
    module = jitops.Module("broken", [source])
    for _ in range(2):
        with pytest.raises(jitops.BuildError) as raised:
            module.build(arch)
        lines = str(raised.value).splitlines()
        assert lines[1].startswith(f"{project.root}/answer.h:3:") and "undeclared" in lines[1]
        assert "undeclared" in Path(lines[-1].removeprefix("The whole log is in ")).read_text()
    project.set_answer("undeclared")
    with pytest.raises(jitops.BuildError, match=re.escape(f"{source}:3")):
        module.build(arch)
    project.set_answer(1)
    assert module.build(arch).exists()


def test_a_launch_in_chevrons_on_the_cpu_points_to_the_portable_one(project):
    source = project.write(
        "chevrons.cu", "__global__ void kernel() {}\nvoid start() { kernel<<<1, 1>>>(); }\n"
    )
    with pytest.raises(jitops.BuildError, match="jitops::launch"):
        jitops.Module("chevrons", [source]).build("cpu")


# CUDA that does not work elsewhere, and what the one line about it must say.
UNPORTABLE = {
    "ptx": ('__global__ void f() { asm volatile("bar.sync 0;"); }', "Inline PTX.*JITOPS_CUDA"),
    "operands": ('__global__ void f(float* x) { asm("ex2.approx.f32 %0, %0;" : "+f"(*x)); }', "Inline PTX"),
    "groups": ("#include <cooperative_groups.h>", "cooperative groups.*__syncthreads"),
    "cub": ("#include <cub/block/block_reduce.cuh>", "CUB.*jitops::block_reduce"),
    "wmma": ("#include <mma.h>", "wmma.*jitops/tiles.h"),
    "fp8": ("#include <cuda_fp8.h>", "jitops::float8_e4m3fn"),
    "malloc": ("void f(void* p) { cudaMalloc(&p, 4), cudaFree(p); }", "no cudaMalloc.*jitops::workspace"),
    "error": ("cudaError_t error;", "no cudaError_t.*LaunchError"),
    "rare": ("__global__ void f(float* x) { *x = __fadd_rz(*x, 1); }", "no __fadd_rz.*JITOPS_CUDA"),
    "old": ("__global__ void f(int* x) { *x = __shfl_down(*x, 1); }", "Write __shfl_down_sync"),
    "half": ("__global__ void f(half* x) {}", "include <cuda_fp16.h>"),
}


def advice_for(source, arch):
    with pytest.raises(jitops.BuildError) as raised:
        jitops.load_inline("unportable", source).build(arch)
    return [line for line in str(raised.value).splitlines()[1:-1] if re.match(r"[A-Z][\w']* .*\.$", line)]


@pytest.mark.parametrize(
    ("arch", "case"),
    [*(("cpu", case) for case in UNPORTABLE), pytest.param("gfx950", "operands", marks=SLOW_HIP)],
)
def test_what_only_cuda_has_gets_one_line_with_the_portable_form(project, arch, case):
    source, expected = UNPORTABLE[case]
    [line] = advice_for(source, arch)
    assert re.search(expected, line)


def test_such_words_in_another_error_get_no_advice(project):
    assert not advice_for("int x = absent;  // as cudaMalloc and asm in <cub/cub.cuh>", "cpu")


@pytest.mark.parametrize("arch", ["cpu_wave64", pytest.param("gfx950", marks=SLOW_HIP)])
@pytest.mark.parametrize(
    "body",
    [
        "for (int i = warpSize / 2; i; i /= 2) *x += __shfl_down_sync(0xffffffff, *x, i);",
        "unsigned active = __activemask(); *x = __shfl_sync(active, *x, 0);",
    ],
    ids=["warpSize", "activemask"],
)
def test_32_bit_masks_that_meet_64_lanes_are_refused(project, arch, body):
    [line] = advice_for(f"__global__ void f(int* x) {{ {body} }}", arch)
    assert "#include <cuda_runtime.h>" in line


def test_link_errors_and_missing_headers_are_named(project):
    project.set_answer("({ int absent(); absent(); })")
    with pytest.raises(jitops.BuildError, match=r"undefined (reference|symbol).*absent"):
        project.module().answer()
    (project.root / "answer.h").unlink()
    with pytest.raises(jitops.BuildError, match=r"op\.cpp:2:.*answer\.h"):
        project.module().answer()


@pytest.mark.parametrize("arch", EVERY_BACKEND)
def test_the_linkers_own_complaint_is_shown(project, arch):
    project.declare("link_flags=['-lnope']")
    with pytest.raises(jitops.BuildError, match=r"(cannot|unable to) find (library )?-lnope"):
        project.module().build(arch)


@pytest.mark.parametrize("flag", ["-MP", "-MMD", "-MFother.d"])
def test_the_users_own_depfile_flags_do_no_harm(project, flag):
    project.declare(f"flags=[{flag!r}]")
    for value in (1, 2):
        project.set_answer(value)
        assert project.module().answer() == value


def test_a_compiler_killed_for_memory_names_max_jobs(project):
    result = project.run(env=project.compiler(before="kill -9 $$"), succeeds=False)
    assert "lack of memory" in result.stderr and "MAX_JOBS" in result.stderr


def test_words_in_a_users_error_are_not_taken_for_a_fault_of_the_machine(project):
    project.write(
        "answer.h", '#define ANSWER 1\nint x = "Killed: out of memory";\n#error Killed by mistake\n'
    )
    with pytest.raises(jitops.BuildError, match=r"answer\.h:\d"):
        project.module().answer()


@pytest.mark.parametrize("variable", ["JITOPS_CACHE_DIR", "TMPDIR"])
def test_a_full_disk_is_named_and_nothing_is_published(project, tmp_path, variable):
    (disk := tmp_path / "disk").mkdir()
    script = """
        mount -t tmpfs -o size=12k none "$1"
        "$2" -c "$3" && exit 1
        find "$JITOPS_CACHE_DIR" "$1" -name '*.so' -o -name manifest.json
        mount -o remount,size=64m "$1" && "$2" -c "$3"
    """
    command = [*with_mounts(":"), "sh", "-c", script, "sh", disk, sys.executable, CALL]
    result = project.run(command=command, env={variable: disk})
    assert result.stdout == "1\n"
    assert re.search(rf"BuildError: .*{re.escape(str(disk))}.*{variable}", result.stderr)


@pytest.mark.parametrize(
    ("arch", "cure"), [on("cuda", "sm_990", "CUDA_HOME.*sm_90"), on("hip", "gfx999", "ROCM_PATH")]
)
def test_an_arch_too_new_for_the_compiler(project, arch, cure):
    with pytest.raises(jitops.ToolchainError, match=f"does not know {arch}.*{cure}"):
        jitops.load_inline("future", "").build(arch)


@pytest.mark.parametrize(
    ("variable", "arch"), [("CUDA_HOME", "sm_90"), ("ROCM_PATH", "gfx950"), ("CXX", "cpu")]
)
def test_a_missing_toolchain_names_its_variable(project, monkeypatch, variable, arch):
    monkeypatch.setenv(variable, "/nowhere")
    with pytest.raises(jitops.ToolchainError, match=variable):
        jitops.load_inline("orphan", "").build(arch)


@pytest.mark.parametrize("arch", EVERY_BACKEND)
@pytest.mark.parametrize("name", [AWKWARD, re.sub(r'["\\]', "", AWKWARD)], ids=["copied", "included"])
def test_awkward_paths_and_defines_stay_text(tmp_path, monkeypatch, arch, name):
    project = Project(tmp_path / AWKWARD, tmp_path / f"cache {AWKWARD}")
    monkeypatch.setenv("JITOPS_CACHE_DIR", str(project.cache))
    text = AWKWARD.replace("hacked", str(tmp_path / "hacked"))
    literal = '"{}"'.format(text.replace("\\", "\\\\").replace('"', '\\"'))
    source = project.write(
        f"{name}.cu",
        f"{SOURCE}#include <sub.h>\nvoid say() {{ JITOPS_CHECK(false, TEXT); }}\nJITOPS_EXPORT(say);",
    )
    included = project.write(f"{AWKWARD}/sub.h", "").parent
    module = jitops.Module("awkward", [source], include_dirs=[included], defines={"TEXT": literal})
    assert text.encode() in module.build(arch).read_bytes()
    assert not list(tmp_path.rglob("hacked"))


def test_flags_stay_text_too(project):
    project.write("answer.h", "")
    project.declare("""flags=['-DANSWER=sizeof("$x `y` $(z)")']""")
    assert project.module().answer() == len("$x `y` $(z)") + 1


@pytest.mark.toolchain("cuda")
def test_text_that_nvccs_own_shell_would_run_is_refused(project):
    project.declare("flags=['-DX=$(touch hacked)']")
    with pytest.raises(jitops.BuildError, match="pass macros in `defines`"):
        project.module().build("sm_90")


def as_saved(text):
    """With a BOM, CRLF line ends, a Latin-1 comment, a spaced-out include and no final newline."""
    body = text.replace("#include", " #  include ").replace("\n", " // caf\xe9\r\n").rstrip()
    return b"\xef\xbb\xbf" + body.encode("latin-1")


@pytest.mark.parametrize("arch", EVERY_BACKEND)
def test_sources_as_windows_saves_them(project, arch):
    module = jitops.Module("saved", [project.write("op.cu", as_saved(SOURCE))])
    project.write("answer.h", as_saved('#include "inner.h"\n'))
    libraries = []
    for value in (3, 4):
        project.write("inner.h", as_saved(f"#define ANSWER {value}\n"))
        libraries.append(module.build(arch))
    assert libraries[0].parents[1] != libraries[1].parents[1]
    assert arch != "cpu" or module.answer() == 4


@pytest.mark.parametrize("name", ["op.cpp", "answer.h"])
def test_utf16_is_named_as_the_cause(project, name):
    project.write(name, (project.root / name).read_text().encode("utf-16"))
    with pytest.raises(jitops.BuildError, match=f"{name}.*save it as UTF-8"):
        project.module().answer()
