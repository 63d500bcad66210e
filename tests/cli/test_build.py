import re
import sys

import pytest

from jitops.cli import main, registry

from support import CALL, NO_GPU, SOURCE, finish, on, wait_until
from support.amd_code_rules import NATIVE_FP8, faults_of


@pytest.mark.slow
@pytest.mark.parametrize("arch", [on("hip", "gfx950")])
def test_all_builds_every_variant_of_every_shipped_module(project, request, arch):
    # Those of float16 take nearly half of the time, and the sample for gfx942 is of them.
    dtypes = ["bfloat16", "float32", *["float16"] * request.config.getoption("--every-variant")]
    arguments = ["build", "--all", "--arch", arch, f"--variant=DTYPE={','.join(dtypes)}"]
    result = finish(project.start(command=[sys.executable, "-m", "jitops", *arguments]), timeout=1500)
    shipped = [declaration for declaration in registry.shipped() if declaration.supports(arch)]
    every = [(d.name, dict(variant)) for d in shipped for variant in d.variants]
    variants = sorted((name, str(each)) for name, each in every if each.get("DTYPE", "float32") in dtypes)
    records = project.listing()
    assert sorted((record["module"], str(record["variant"])) for record in records) == variants
    assert all(record["arch"] == arch and record["current"] for record in records)
    assert f"[{len(variants)}/{len(variants)}] built" in result.stdout and "skipping" not in result.stderr
    again = project.cli(*arguments)
    assert again.stdout.startswith(f"0 built, {len(variants)} up to date") and not again.compiled
    for record in records:
        assert not faults_of(record["path"], record["module"], record["variant"], arch), record


@pytest.mark.slow
@pytest.mark.toolchain("hip")
def test_a_sample_of_each_shipped_module_has_good_machine_code_for_gfx942():
    for module in registry.shipped_modules():
        if module._declaration.supports("gfx942"):
            wanted = {"DTYPE": "float16", "CODE": NATIVE_FP8["gfx942"]}
            variant = next(v for v in module.variants if all(wanted.get(m, v[m]) == v[m] for m in v))
            library = module.variant(**variant).build("gfx942")
            assert not faults_of(library, module._declaration.name, variant, "gfx942"), library


@pytest.mark.slow
@pytest.mark.parametrize("arch", [on("cuda", f"sm_{n}") for n in (80, 90, 100)])
def test_a_sample_of_each_shipped_module_builds_for_other_archs(arch):
    modules = [module for module in registry.shipped_modules() if module._declaration.supports(arch)]
    assert modules
    for module in modules:
        assert b"jitops_object_" in module.variant(**module.variants[0]).build(arch).read_bytes()


def test_files_with_several_modules_and_archs(project):
    project.write(
        "ops.py",
        """
import jitops
def make(): return jitops.load_inline("hidden", "", language="cpp", archs=["cpu_wave64"])
make()
kernels = jitops.Module("demo", ["op.cpp"], variants={"N": [1, 2]})
if __name__ == "__main__": raise SystemExit("ran as a script")
""",
    )
    result = project.cli("build", "ops.py", "--arch", "cpu;CPU", "--arch", "cpu,cpu_wave64", "-j", 2)
    assert [(record["module"], record["arch"]) for record in project.listing()] == [
        *[("demo", "cpu")] * 2,
        *[("demo", "cpu_wave64")] * 2,
        ("hidden", "cpu_wave64"),
    ]
    assert result.stderr.count("compiling") == 1


def test_a_module_is_skipped_only_where_none_of_its_parts_runs(project):
    project.write(
        "ops.py",
        """
import jitops
parts = [jitops.Module("demo", ["op.cpp"], archs=[arch]) for arch in ("cpu_wave64", "sm_90")]
""",
    )
    assert "skipping" not in project.cli("build", "ops.py", "--arch", "cpu_wave64").stderr
    result = project.cli("build", "ops.py", "--arch", "cpu,cpu_wave64")
    assert "skipping demo, which does not support cpu\n" in result.stderr
    assert len(project.libraries()) == 1


def test_a_file_in_a_package_may_import_relatively(project):
    project.write("package/__init__.py", "NAME = 'packaged'")
    project.write(
        "package/ops.py", "import jitops; from . import NAME; kernels = jitops.Module(NAME, ['op.cpp'])"
    )
    project.cli("build", "package/ops.py", "--arch", "cpu")
    assert [record["module"] for record in project.listing()] == ["packaged"]


@pytest.mark.parametrize("shared", ["package", "helper", "helper on its own path"])
def test_files_whose_imports_share_a_name_are_all_built(project, shared):
    declare = "import jitops; kernels = jitops.Module('demo', ['op.cpp'], defines={{'N': {}}})"
    for n in (1, 2):
        if shared == "package":
            project.write(f"{n}/same/__init__.py", "")
            project.write(f"{n}/same/op.py", declare.format(n))
        else:
            place = "same" if shared == "helper" else "lib"
            project.write(f"{n}/{place}/helper.py", declare.format(n))
            on_path = f"import sys; sys.path.append('{n}/lib')\n" * (place == "lib")
            project.write(f"{n}/same/op.py", f"{on_path}from helper import kernels")
    result = project.cli("build", "1/same/op.py", "2/same/op.py", "1/same/op.py", "--arch", "cpu")
    assert "2 built, 0 up to date" in result.stdout


def test_a_package_is_imported_once_for_all_its_files(project):
    project.write("package/__init__.py", "print('imported')")
    for name in "ab":
        project.write(f"package/{name}.py", f"import jitops; kernels = jitops.Module({name!r}, ['op.cpp'])")
    result = project.cli("build", "package/a.py", "package/b.py", "--arch", "cpu")
    assert result.stdout.count("imported\n") == 1 and "2 built" in result.stdout


def test_a_linked_file_is_built_as_an_import_sees_it(project):
    (project.root / "store").mkdir()
    (project.root / "ops.py").symlink_to((project.root / "ops.py").rename(project.root / "store/blob.py"))
    project.cli("build", "ops.py", "--arch", "cpu")
    assert project.run().outcome == (1, "hit")


def test_what_succeeds_is_published_though_another_fails(project):
    project.write("op.cpp", SOURCE + "static_assert(N != 2);\n")
    project.declare("variants={'N': [1, 2, 3]}")
    result = project.cli("build", "ops.py", "--arch", "cpu", succeeds=False)
    assert "op.cpp:5" in result.stderr and "2 built, 0 up to date, 1 failed" in result.stdout
    assert sorted(record["variant"]["N"] for record in project.listing()) == ["1", "3"]


def test_entry_points_add_other_packages_modules(project):
    project.write("demo-1.0.dist-info/METADATA", "Name: demo\nVersion: 1.0\n")
    project.write(
        "demo-1.0.dist-info/entry_points.txt", "[jitops.modules]\ndemo = ops:kernels\nbroken = absent\n"
    )
    only_installed = "from jitops.cli import main, registry; registry.shipped = list; print(main({}))"
    result = project.run(only_installed.format(["build", "--all", "--arch", "cpu"]))
    assert result.answer == 1 and "cannot load the entry point broken" in result.stderr
    assert project.run(CALL).outcome == (1, "hit")
    assert "0 built, 1 up to date" in project.cli("build", "demo", "--arch", "cpu").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["build", "--arch", "cpu"], "or pass --all"),
        (["build", "--all", "--arch", "gxf950"], "'gxf950' is not an arch"),
        (["build", "nothing", "--arch", "cpu"], "no module is called 'nothing': pass one of .*rmsnorm"),
        (["build", "src/op.cu", "--arch", "cpu"], "or the FILE.py that declares it"),
        (["why", "attention_aiter", "--arch", "cpu"], "does not support cpu: pass its arch"),
        (["build", "absent.py", "--arch", "cpu"], "there is no file absent.py"),
        (["build", "empty.py", "--arch", "cpu"], "declares no jitops.Module"),
        (["build", "raises.py", "--arch", "cpu"], "raises.py:2: ZeroDivisionError"),
        (["build", "exits.py", "--arch", "cpu"], "exits.py:1: SystemExit"),
        (["build", "ops.py", "--arch", "cpu"], "does not support cpu"),
        (["clean", "../x"], "is not a module name"),
        (["clean", "--commit", "nothing"], "is not a commit"),
        (["check", "nothing"], "is not a shipped module"),
    ],
)
def test_bad_requests_are_explained(project, monkeypatch, capsys, arguments, message):
    project.write("empty.py", "")
    project.write("exits.py", "raise SystemExit(0)")
    project.write("raises.py", "\n1 / 0")
    project.declare("archs=['hip']")
    monkeypatch.chdir(project.root)
    assert main(arguments) != 0
    assert re.search(message, capsys.readouterr().err)


def test_a_missing_compiler_is_said_once_for_all_modules(project):
    result = project.cli("build", "--all", "--arch", "gfx950", env={"ROCM_PATH": "/nowhere"}, succeeds=False)
    [summary], [error] = result.stdout.splitlines(), result.stderr.splitlines()
    assert summary.startswith("0 built, 0 up to date") and "set ROCM_PATH" in error


def test_no_gpu_and_no_arch(project):
    result = project.cli("build", "--all", env=NO_GPU, succeeds=False)
    assert "no GPU is visible" in result.stderr and "pass --arch" in result.stderr


def test_each_library_is_published_and_reported_before_the_next_is_compiled(project):
    project.declare("variants={'N': [1, 2, 3]}")
    await_go = 'grep -q "N 1" jitops_defines.h || while [ ! -e "$P/go" ]; do sleep 0.02; done'
    command = [sys.executable, "-m", "jitops", "build", "ops.py", "--arch", "cpu", "-j", "1"]
    process = project.start(command=command, env=project.compiler(before=await_go))
    try:
        wait_until(project.libraries)
        assert process.stdout.readline().startswith("[1/3] built demo[N=1] for cpu")
    finally:
        project.write("go", "")
    finish(process)
    assert len(project.libraries()) == 3
