import itertools
import os
import random
import runpy
import zlib
from pathlib import Path

import pytest
import torch

from jitops import cli

from support import DATA, Project, cxx, snapshot

pytestmark = pytest.mark.slow

STATUSES = {ValueError: 1, TypeError: 2}
# Its module, an export and its symbols are named as the first library's are. The runtime has a `say` too.
SECOND = r"""
#include <jitops/op.h>
extern "C" int say();
int64_t which() { return say(); }
JITOPS_EXPORT(which);
double remove_some(int count, const std::string_view text, double most) { return count * text.size() / most; }
JITOPS_EXPORT_AS(delete, remove_some)
    .named({"new", jitops::arg("*/ \"text") = "\"\\\n?\?/", jitops::arg("std") = 2.0});
"""


@pytest.fixture(scope="module")
def second(tmp_path_factory):
    root = tmp_path_factory.mktemp("second")
    project = Project(root / "project", root / "cache")
    project.write("op.cpp", f"#include <string_view>{SECOND}")
    cxx.run("cc", "-fPIC", "-c", project.write("say.c", "int say(void) { return 2; }"), "-o", root / "say.o")
    project.declare(f"link_flags=[{str(root / 'say.o')!r}, '-s']", name="which")
    return project


@pytest.fixture(scope="module")
def prefix(tmp_path_factory, second, shared_cache):
    """Two libraries, and a file of the user's, in one folder."""
    prefix = tmp_path_factory.mktemp("prefix")
    (prefix / "include").mkdir()
    (prefix / "include/mine.h").write_text("// the user's")
    # In a process of its own, since other tests declare ops of one of its modules.
    options = ["--cxx", "--arch=cpu", "--name=first", "-o", prefix]
    second.cli("export", cxx.HERE / "user_ops.py", *options, env=shared_cache)
    cxx.export(second.root / "ops.py", "--arch=cpu", "--name=second", "-o", prefix)
    return prefix


@pytest.fixture(scope="module")
def program(prefix, tmp_path_factory):
    output, dlpack = tmp_path_factory.mktemp("program") / "program", Path(torch.__file__).parent / "include"
    cxx.compile_program(
        cxx.HERE / "user_program.cpp", output, prefix, ["first", "second"], f"-isystem{dlpack}"
    )
    return lambda what, **options: cxx.run(output, what, **options).splitlines()


@pytest.fixture(scope="module")
def in_python():
    return runpy.run_path(str(cxx.HERE / "user_ops.py"))


def as_printed(error):
    return f"status {STATUSES[type(error)]}: {error}"


def pythons_answer(table, arguments):
    """What which.cpp does in the variants that Python's table chooses."""
    try:
        chosen = table.choose(eval(table.key_source(), {}, arguments))
    except (TypeError, ValueError) as error:
        return as_printed(error)
    for _, module in chosen:
        is_quick = dict(module._declaration.defines)["QUICK"]
        if is_quick == "1" and len(arguments["x"]) == 3:
            continue
        if arguments["mode"] == 7:
            return "status 1: which.which: no mode is numbered 7"
        return str(zlib.adler32("".join([is_quick, *module.variants[0].values()]).encode()))
    return "status 1: which.which: three rows are too odd"


def test_cxx_and_python_choose_and_refuse_alike(program, in_python):
    floats, widths = {16: torch.float16, 32: torch.float32, 64: torch.float64}, [0, 8, 9, 16, 17, 32, 33, 101]
    axes = [[16, 16, 32, 64], [16, 32], [1, 3], widths, [3, 4, 6], [0, 1], [0, 0, 1, 7, -1], [0, 0.5]]
    calls = random.Random(0).sample(list(itertools.product(*axes, ["exact", "other"])), 3000)
    expected = []
    for x_bits, y_bits, rows, width, y_rows, has_bias, mode, cap, how in calls:
        x, y = torch.empty(rows, width, dtype=floats[x_bits]), torch.empty(y_rows, dtype=floats[y_bits])
        arguments = {"x": x, "y": y, "bias": y if has_bias else None, "mode": mode, "cap": cap, "how": how}
        expected.append(pythons_answer(in_python["TABLE"], arguments))
    printed = program("table", input="\n".join(" ".join(map(str, call)) for call in calls))
    assert list(zip(calls, printed, strict=True)) == list(zip(calls, expected, strict=True))
    # The sample reaches every variant that answers, and every kind of refusal.
    assert len(set(filter(str.isdigit, expected))) == 5
    for text in ("too odd", "numbered 7", "has no kernels", "x must be", "at most", "mode must be"):
        assert any(text in answer for answer in expected), text


MACROS = """
import pathlib, torch, jitops
from jitops.loader.table import Size, Table, Value
source = pathlib.Path(__file__).parent / "op.cpp"
exported = [{"N": 1, "T": 0.5}, {"N": 2, "T": 1.5}, {"N": 2, "T": 0.5}]
kernels = jitops.Module("macros", [source], variants={"N": int, "T": [0.5, 1.5]}, prebuild=exported)
@jitops.op(Table({"N": Size("x", 0)}, [kernels]), export="both")
def first_of_t(x: torch.Tensor, t: float = 0.0) -> float: ...
@jitops.op(Table({"N": Size("x", 0), "T": Value("t")}, [kernels]), export="both")
def by_value(x: torch.Tensor, t: float) -> float: ...
@jitops.op(kernels, variant=lambda x, t: (1, 0.5), export="both")
def by_caller(x: torch.Tensor, t: float = 0.0) -> float: ...
@jitops.op(jitops.tune(kernels, exported, key=lambda x, t: 0), export="both")
def tuned(x: torch.Tensor, t: float = 0.0) -> float: ...
"""


def test_a_macro_comes_from_a_fact_from_the_caller_or_is_the_first_value(project, tmp_path):
    export = "double both(jitops::Tensor, double) { return N * 10 + T; }\nJITOPS_EXPORT(both);"
    project.write("op.cpp", f"#include <jitops/op.h>\n{export}")
    cxx.export(project.write("ops.py", MACROS), "--arch=cpu", "-o", tmp_path)
    main = """#include <macros_ops.h>
    using namespace macros_ops;
    int main() {
      float values[2];
      const Tensor x{values, jitops::cxx::float32, Device::cpu(), {2}};
      std::printf("%g %g %g", first_of_t({}, x), by_value({}, x, 1.5), by_caller({}, 1, "0.5", x));
      std::printf(" %g", tuned({}, 2, "1.5", x));
    }"""
    program = cxx.compile_program(
        project.write("main.cpp", main), tmp_path / "main", tmp_path, ["macros_ops"]
    )
    assert cxx.run(program) == "20.5 21.5 10.5 21.5"


def test_extern_shared_arrays_link_on_the_cpu(project, tmp_path):
    declared = f"import jitops; jitops.Module('arrays', [{str(DATA / 'extern_shared.cu')!r}])"
    cxx.export(project.write("ops.py", declared), "--arch=cpu,cpu_wave64", "-o", tmp_path)
    main = """#include <arrays_ops.h>
    using namespace arrays_ops;
    int main() {
      int values[] = {1, 2, 3, 4, 5};
      reverse({}, Tensor{values, jitops::cxx::int32, Device::cpu(), {5}});
      for (int value : values) std::printf("%d", value);
    }"""
    source = project.write("main.cpp", main)
    assert cxx.run(cxx.compile_program(source, tmp_path / "main", tmp_path, ["arrays_ops"])) == "54321"


def test_an_export_that_is_killed_leaves_no_header_that_misleads(project, tmp_path, monkeypatch):
    source = (
        '#include <jitops/op.h>\nint f(int n) { return n; }\nJITOPS_EXPORT(f).named({jitops::arg("n") = 1});'
    )
    project.write("op.cpp", source)
    project.declare("")
    cxx.export(project.root / "ops.py", "--arch=cpu", "-o", tmp_path)
    project.write("op.cpp", source.replace("= 1", "= 2"))
    replace = os.replace

    def stop_at_the_header(staged, path, **options):
        if Path(path).name == "demo_ops.h":
            raise SystemExit
        replace(staged, path, **options)

    monkeypatch.setattr(os, "replace", stop_at_the_header)
    with pytest.raises(SystemExit):
        cxx.export(project.root / "ops.py", "--arch=cpu", "-o", tmp_path)
    [offered] = cxx.symbols(tmp_path / "lib/libdemo_ops.so", "defined")
    header = (tmp_path / "include/demo_ops.h").read_text()
    assert "n = 1" in header and offered not in header


def test_every_kind_of_argument_and_result_arrives(program):
    assert program("kinds") == [
        "97 216 -7 -7 1 -7 -7 12 0.75",
        "197 416 5 1.5 0 8 4 345 -7",
        "7 6 21",
        "8 4 24",
        "11 18 33",
        "121 198 363",
        "7",
        "363",
        "2",
    ]


def test_failures_come_as_values_or_exceptions_with_pythons_messages(program, in_python):
    misuse = in_python["general"].variant(DTYPE="float16", WIDTH=32, MODE="max").misuse
    x, expected = torch.zeros(2), []
    for arguments in [(x.half(), x, 1), (x, None, 1), (x, x, 1 << 40), (x, x, -1), (x.half(), x, 1)]:
        with pytest.raises((TypeError, ValueError)) as raised:
            misuse(*arguments)
        expected.append(as_printed(raised.value))
    assert program("misuses") == [
        *expected,
        "ok",
        "status 1: WIDTH must be 8, 16, 32 or 100, not 33: "
        "which does not support DTYPE=float16,WIDTH=33,MODE=max",
        "status 1: which.misuse: x has no memory",
        "status 1: which.misuse: y has a negative size",
        "status 1: which.misuse: y must have a size and a stride for each dimension",
        "status 1: which.misuse: x is not on the CPU, or on a GPU of CUDA or ROCm",
        "status 1: which.which: x has 0 dimensions, and so no dimension -1",
        "status 2: kinds.weighted_sum: terms[1]: expected a float32 tensor, got float16",
        "status 1: kinds.positives: it allocates a tensor, so the context needs `results`",
        "status 4: kinds.returns_its_argument: an export may return only a tensor from jitops::new_tensor",
        "status 6: which.misuse: no workspace of 1 bytes: the allocator gave null",
        "status 1: which.misuse: the allocator's workspace must be aligned to 256 bytes",
        "status 4: which.misuse: pool is dry",
    ]


def test_threads_call_at_once(program):
    for _ in range(5):
        assert program("threads") == ["800"]


def test_two_libraries_with_like_names_share_a_process(program, prefix):
    assert program("both") == [str(zlib.adler32(b"0float3216sum")), "2", "9"]
    for name in ("first", "second"):
        cxx.assert_exports_only_its_own(prefix, name)


def test_the_header_serves_a_program_without_exceptions(prefix, tmp_path):
    source = tmp_path / "main.cpp"
    source.write_text("#include <second.h>\nint main() { return second::nothrow::which({}).value() != 2; }")
    cxx.run(cxx.compile_program(source, tmp_path / "main", prefix, ["second"], "-fno-exceptions"))


def test_an_export_replaces_its_own_files_whole_or_not_at_all(prefix, second, capsys, monkeypatch):
    def contents():
        return {path: path.read_bytes() for path in prefix.rglob("*") if path.is_file()}

    def export(name):
        arguments = ["export", "--cxx", str(second.root / "ops.py"), "--arch=cpu", "-o", str(prefix)]
        return cli.main([*arguments, f"--name={name}"]), capsys.readouterr().err

    def disk_is_full(descriptor):
        if "Config.cmake" in os.readlink(f"/proc/self/fd/{descriptor}"):
            raise OSError(28, "No space left on device")

    before, library = contents(), prefix / "lib/libsecond.so"
    with monkeypatch.context() as patch, library.open("rb") as in_use:
        stamps = snapshot(library)
        patch.setattr(os, "fsync", disk_is_full)
        status, said = export("second")
        assert status and "No space left" in said and contents() == before and snapshot(library) == stamps
        patch.undo()
        assert export("second")[0] == 0 and not os.path.samestat(os.fstat(in_use.fileno()), library.stat())
    for name, refusal in [("mine", "will not replace"), ("new", "cannot name"), ("a;b", "cannot name")]:
        status, said = export(name)
        assert status and refusal in said
    with monkeypatch.context() as patch:
        patch.setenv("JITOPS_DEBUG", "1")
        assert "unset JITOPS_DEBUG" in export("second")[1]
    source = (second.root / "op.cpp").read_text()
    second.write("op.cpp", f"{source}\n#error broken")
    status, said = export("second")
    assert status and "#error broken" in said
    assert contents() == before
