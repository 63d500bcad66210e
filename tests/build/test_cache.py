"""What is a hit, what is a miss, and what a damaged or borrowed cache does."""

import json
import os
import shutil
import sys

import pytest

import jitops
from jitops.build import entry

from support import (
    CALL,
    GPU_ARCHS,
    NO_TOOLS,
    SOURCE,
    Project,
    compile_shared,
    make_read_only,
    obey_permissions,
    snapshot,
)


@pytest.mark.parametrize(("name", "old", "new"), [("answer.h", " 1", " 7"), ("op.cpp", "ANSWER;", "000007;")])
def test_an_edit_that_keeps_size_and_mtime_runs_the_new_code(project, name, old, new):
    first = project.module()
    assert first.answer() == 1
    path = project.root / name
    before = path.stat()
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert project.run().outcome == (7, "built")
    assert (project.module().answer(), first.answer()) == (7, 1)


def test_flags_and_compilers_each_have_their_own_entry(project):
    assert project.run().compiled
    for version, compiled in [("cc 1.0", True), ("cc 1.1", True), ("cc 1.0", False)]:
        assert project.run(env=project.compiler(version=version)).compiled == compiled
    assert project.run(env={"CXX": "g++ -fwrapv"}).compiled
    assert not project.run().compiled
    project.declare("flags=['-O1']")
    assert project.run().compiled


@pytest.mark.toolchain("cuda")
def test_the_host_compiler_is_part_of_nvccs_identity(project, monkeypatch):
    first = project.module().build("sm_90")
    monkeypatch.setenv("CXX", str(project.compiler(version="g++ 12.99")["CXX"]))
    second = project.module().build("sm_90")
    assert first != second and first.parents[1] == second.parents[1]


def test_moving_or_touching_the_tree_rebuilds_nothing(project, tmp_path):
    assert project.run().compiled
    project.root = project.root.rename(tmp_path / "elsewhere")
    project.cache = project.cache.rename(tmp_path / "other cache")
    for path in [*project.root.iterdir(), *project.cache.rglob("*")]:
        path.touch()
    assert project.run().outcome == (1, "hit")


DAMAGE = {
    "cut short": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 3]),
    "emptied": lambda path: path.write_bytes(b""),
    "one byte": lambda path: path.write_bytes(path.read_bytes().replace(b"answer", b"answeR", 1)),
    "garbled": lambda path: path.write_bytes(b"\xff\xfe" * 100),
    "deleted": lambda path: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("victim", ["demo.so", "manifest.json"])
def test_a_damaged_entry_is_rebuilt_with_a_warning(project, victim, damage):
    library = project.module().build("cpu")
    DAMAGE[damage](library.with_name(victim))
    result = project.run()
    assert result.outcome == (1, "built") and result.stderr.count("is damaged") == 1
    assert project.run().stderr == "" and project.libraries() == [library]


def test_an_entry_of_an_unknown_format_is_left_alone(project):
    directory = project.module().build("cpu").parent
    (directory / "manifest.json").write_text(json.dumps({"format": entry.FORMAT + 1}))
    before = snapshot(directory)
    assert project.run().outcome == (1, "built")
    assert project.run().outcome == (1, "hit")
    assert len(project.listing()) == 1
    assert "left alone: 1 entry" in project.cli("clean").stderr
    assert snapshot(directory) == before


def test_a_warm_cache_serves_another_user_read_only(project):
    project.run(umask=0o022)
    project.commit()  # which the hit would like to record
    assert all(path.stat().st_mode & 0o004 for path in project.cache.rglob("*") if path.suffix != ".lock")
    make_read_only(project.cache)
    if os.geteuid() == 0:
        for path in [project.cache, *project.cache.rglob("*")]:
            os.chown(path, 65534, 65534)
    before = snapshot(project.cache)
    result = project.run(preexec_fn=obey_permissions)
    assert (result.answer, result.stderr) == (1, "") and snapshot(project.cache) == before


def test_a_hit_needs_no_compiler_ninja_lock_or_torch(project):
    project.run()
    blocked = "import sys; sys.modules.update(ninja=None, torch=None)\n"
    assert project.run(blocked + CALL, env=NO_TOOLS).outcome == (1, "hit")


@pytest.mark.parametrize(
    ("environment", "cause"), [(NO_TOOLS, "no C++ compiler"), ({"JITOPS_NO_BUILD": "yes"}, "JITOPS_NO_BUILD")]
)
def test_a_miss_that_cannot_build_names_the_command_that_cures_it(project, environment, cause):
    code = "import jitops, ops\ntry: ops.kernels.answer()\nexcept jitops.NotBuiltError as error: print(error)"
    message = project.run(code, env=environment).stdout
    assert "demo for cpu is not built" in message and cause in message
    project.cli(*message.split("`jitops ")[1].split("`")[0].split(), env={"JITOPS_NO_BUILD": 1})
    assert project.run(env=environment).outcome == (1, "hit")


def test_a_read_only_home_and_package(project, tmp_path):
    (home := tmp_path / "home").mkdir()
    make_read_only(home)
    make_read_only(project.root)
    options = {
        "preexec_fn": obey_permissions,
        "env": {"HOME": home, "XDG_CACHE_HOME": None, "JITOPS_CACHE_DIR": None},
    }
    project.run("import ops", **options)
    result = project.run(succeeds=False, **options)
    assert (
        f"cannot write to {home}/.cache/jitops" in result.stderr and "Set JITOPS_CACHE_DIR" in result.stderr
    )
    assert not result.compiled
    assert project.run(preexec_fn=obey_permissions).answer == 1


def test_a_prebuilt_cache_is_searched_first_and_never_written(project, tmp_path):
    project.commit()
    project.cli("build", "ops.py", "--arch", "cpu", env=project.compiler(version="elsewhere"))
    prebuilt = project.cache.rename(tmp_path / "pre:built")
    before = snapshot(prebuilt)
    project.commit()
    for environment in ({}, NO_TOOLS, {"JITOPS_NO_BUILD": 1}):
        assert project.run(env={"JITOPS_PREBUILT": prebuilt, **environment}).outcome == (1, "hit")
    assert not project.cache.exists()
    project.set_answer(2)
    assert project.run(env={"JITOPS_PREBUILT": prebuilt}).outcome == (2, "built")
    project.cli("clean", env={"JITOPS_PREBUILT": prebuilt})
    assert snapshot(prebuilt) == before


def test_a_prebuilt_library_that_does_not_fit_is_passed_over(project, tmp_path):
    (tmp_path / "future.c").write_text("int future;")
    needed = compile_shared(tmp_path / "future.c", tmp_path / "libfuture.so")
    project.cli("build", "ops.py", "--arch=cpu", env={"CXX": f"g++ -Wl,--no-as-needed -L{tmp_path} -lfuture"})
    needed.unlink()
    environment = {"JITOPS_PREBUILT": f"/absent:{project.cache.rename(tmp_path / 'prebuilt')}"}
    refused = project.run(env={**environment, **NO_TOOLS}, succeeds=False)
    assert "does not fit: libfuture.so" in refused.stderr
    assert project.run(env=environment).outcome == (1, "built")


def test_a_prebuilt_cache_serves_another_python(project):
    others = [
        path
        for minor in range(10, 16)
        if (path := shutil.which(f"python3.{minor}")) and minor != sys.version_info[1]
    ]
    working = [
        path for path in others if project.run(command=[path, "-c", ""], succeeds=None).returncode == 0
    ]
    if not working:
        pytest.skip("no other Python is on PATH")
    project.run()
    environment = {"JITOPS_PREBUILT": project.cache, "JITOPS_NO_BUILD": 1}
    assert project.run(command=[working[0], "-c", CALL], env=environment).answer == 1


def test_two_packages_may_use_one_module_name(project, tmp_path):
    other = Project(tmp_path / "other", project.cache)
    other.set_answer(2)
    assert [project.module().answer(), other.module().answer()] == [1, 2]
    assert [project.run().outcome, other.run().outcome] == [(1, "hit"), (2, "hit")]
    assert [record["current"] for record in project.listing("ops.py")] == [True, True]


@pytest.mark.parametrize("arch", ["cpu", *GPU_ARCHS])
def test_ccache_hits_after_the_cache_is_cleaned(project, tmp_path, missing, arch):
    if not shutil.which("ccache"):
        missing("ccache is not installed")
    project.write("kernel.cu", 'extern "C" __global__ void nothing() {}')
    project.declare("code_objects=[here / 'kernel.cu']")
    log = tmp_path / "ccache.log"
    environment = {
        "JITOPS_COMPILER_LAUNCHER": "ccache",
        "CCACHE_DIR": tmp_path / "ccache",
        "CCACHE_STATSLOG": log,
    }
    for hits in (0, 2):
        project.cli("clean")
        project.cli("build", "ops.py", "--arch", arch, env=environment)
        assert log.read_text().count("_cache_hit") == hits
    assert arch != "cpu" or project.run().outcome == (1, "hit")


def test_inline_sources_are_cached_by_their_text(project):
    def answer(value):
        return jitops.load_inline(
            "inline", SOURCE.replace('#include "answer.h"', f"#define ANSWER {value}")
        ).answer()

    assert [answer(1), answer(2), answer(1)] == [1, 2, 1] and len(project.libraries()) == 2
