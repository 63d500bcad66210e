"""A further variant compiles its host sources again only if they then read differently."""

import pytest

import jitops

from support import DATA, GPU_ARCHS, SOURCE

HOST = SOURCE.replace("return ANSWER;", "return ANSWER + kernels_part();").replace(
    "int answer", "int kernels_part();\nint answer"
)
CALL = "from ops import kernels; print(kernels.variant(N={}, KIND={}).answer())"


@pytest.fixture
def answer(project):
    """Builds and calls a variant. Returns its answer, and whether its host source was compiled."""
    project.write("op.cpp", HOST)
    project.write("kernels.cu", "int kernels_part() { return N; }")
    project.declare("code_objects=[here / 'kernels.cu'], variants={'N': range(9), 'KIND': [100, 200]}")
    compiler = project.compiler(before='case "$*" in *u0.cpp*) : > "$P/compiled";; esac')

    def run(n, kind=100):
        (project.root / "compiled").unlink(missing_ok=True)
        return project.run(CALL.format(n, kind), env=compiler).answer, (project.root / "compiled").exists()

    return run


def kept(project):
    return sorted(project.cache.glob("*/.jitops/objects-1/*/*.o"))


def test_only_a_macro_that_the_host_uses_compiles_it_again(project, answer):
    # Its name is in no file, so only the preprocessor can tell.
    project.write("answer.h", "#define JOIN(a, b) a##b\n#define ANSWER JOIN(KI, ND)\n")
    assert [answer(1), answer(2), answer(2, 200), answer(3, 200), answer(3)] == [
        (101, True),
        (102, False),
        (202, True),
        (203, False),
        (103, False),
    ]


def test_a_library_of_a_reused_object_still_depends_on_its_headers(project, answer):
    assert [answer(1), answer(2)] == [(2, True), (3, False)]
    project.set_answer(50)
    assert answer(2) == (52, True)


def test_a_damaged_object_is_not_linked(project, answer):
    answer(1)
    [path] = kept(project)
    path.write_bytes(path.read_bytes()[:-64])
    assert [answer(2), answer(3)] == [(3, True), (4, False)]


def test_what_the_assembler_reads_is_read_anew(project, answer):
    value = project.write("value.bin", bytes([10]))
    embed = f'asm(".section .rodata; stored: .incbin \\"{value}\\"; .text");'
    project.write("answer.h", f'{embed}\nextern "C" const char stored;\n#define ANSWER stored\n')
    assert answer(1) == (11, True)
    value.write_bytes(bytes([20]))
    assert answer(2) == (22, True)


def test_an_object_with_line_information_is_reused(project, answer):
    project.write(
        "ops.py", (project.root / "ops.py").read_text().replace("variants=", "flags=['-g'], variants=")
    )
    assert [answer(1), answer(2)] == [(2, True), (3, False)]


def test_a_file_that_the_compiler_missed_is_read_once_it_is_there(project):
    project.write("answer.h", "#define ANSWER (char(-1) < 0)\n")
    project.declare("variants={'N': [1], 'KIND': [2]}")
    compiler = project.compiler(before='set -- "$@" -fsigned-char $(cat "$P/options" 2>/dev/null)')
    assert project.run(CALL.format(1, 2), env=compiler).answer == 1
    project.write("options", "-funsigned-char")
    assert project.run(CALL.format(1, 2), env=compiler).answer == 0


def test_clean_removes_them(project, answer):
    answer(1)
    project.cli("clean", "other")
    assert kept(project)
    project.cli("clean", "demo")
    assert not any(project.cache.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("arch", GPU_ARCHS)
def test_variants_for_a_gpu_share_one_host_object(project, arch):
    module = jitops.Module(
        "shared", [DATA / "fill_host.cpp"], code_objects=[DATA / "fill.cu"], variants={"N": [1, 2]}
    )
    module.variant(N=1).build(arch)
    [path] = kept(project)
    written = path.stat().st_mtime_ns
    assert b"jitops_library" in module.variant(N=2).build(arch).read_bytes()
    assert [each.stat().st_mtime_ns for each in kept(project)] == [written]
