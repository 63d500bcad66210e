"""What a declaration says counts, and nothing else about it does."""

import os
import random
import shutil

import pytest

import jitops
from jitops.build.inputs import Inputs

from support import SOURCE


def small_tree(root):
    (root / "src").mkdir(parents=True)
    (root / "src/main.cpp").write_text("int main;")


def key(root, arch="cpu", **options):
    options = {"sources": [root / "src/main.cpp"], "include_dirs": [root / "include"], **options}
    declaration = jitops.Module("tree", **options)._declaration
    return Inputs(declaration.recipe(declaration.variants[0], arch)).key


@pytest.mark.parametrize("seed", range(3))
def test_places_times_modes_and_other_variables_do_not_count(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    small_tree(tmp_path / "here")
    original = key(tmp_path / "here")
    moved = shutil.copytree(tmp_path / "here", tmp_path / "far" / "away $ é")
    for path in moved.rglob("*.*"):
        os.utime(path, (rng.randrange(2**31),) * 2)
        path.chmod(rng.choice([0o444, 0o755]))
    (tmp_path / "link").symlink_to(moved)
    for name in (
        "MAX_JOBS",
        "JITOPS_VERBOSE",
        "NVCC_APPEND_FLAGS",
        "JITOPS_COMPILER_LAUNCHER",
        "LIBRARY_PATH",
    ):
        monkeypatch.setenv(name, "1")
    assert key(moved) == key(tmp_path / "link") == key(moved, flags={"cuda": ["-G"]}) == original


def test_every_option_counts(tmp_path, monkeypatch):
    small_tree(tmp_path)
    (tmp_path / "src/k.cu").touch()
    options = [
        {},
        *({"arch": arch} for arch in ("cpu_wave64", "sm_80", "sm_90", "gfx942", "gfx950")),
        *({"defines": defines} for defines in ({"A": 1}, {"A": 2}, {"B": 1}, {"A": None})),
        *({"flags": flags} for flags in (["-a", "-b"], ["-b", "-a"], ["-a -b"])),
        {"link_flags": ["-a", "-b"]},
        {"variants": {"A": [3]}},
        {"sources": [tmp_path / "src/main.cpp", tmp_path / "src/k.cu"]},
        *({"code_objects": [(name, tmp_path / "src/k.cu")]} for name in ("one", "two")),
    ]
    keys = [key(tmp_path, **option) for option in options]
    for name in ("CPATH", "CPLUS_INCLUDE_PATH", "NVCC_APPEND_FLAGS", "NVCC_PREPEND_FLAGS"):
        monkeypatch.setenv(name, "x")
        keys.append(key(tmp_path, arch="sm_90"))
    assert len(set(keys)) == len(keys)


def test_headers_are_found_as_the_compiler_alone_would_find_them(project, tmp_path, monkeypatch):
    project.write("answer.h", "#include <third.h>\n")
    project.write("a/third.h", '#include "config.h"\n')
    project.write("b/config.h", "#define ANSWER 1\n")
    project.write("config.h", "#define ANSWER 777\n")
    project.declare("include_dirs=[here / 'a', here / 'b']")
    assert project.module().answer() == 1

    deep = project.write("x/y/op.CPP", SOURCE.replace("answer.h", "../../config.h"))
    (tmp_path / "config.h").write_text("#error this is the temporary directory's\n")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert jitops.Module("deep", [deep]).answer() == 777


def test_declared_dependencies_count(project):
    project.declare("depends=[here / 'table.bin']")
    for content, state in [(b"\xff\xfe1", "built"), (b"\xff\xfe2", "built"), (b"\xff\xfe1", "hit")]:
        project.write("table.bin", content)
        assert project.run().outcome == (1, state)


@pytest.mark.parametrize(
    "given", ["-ccbin g++-9", " -ccbin=/env/bin/c++ ", "--compiler-bindir /usr/bin", '-ccbin "/a b/g++"']
)
def test_nvccs_host_compiler_is_no_input_wherever_it_is_named(tmp_path, monkeypatch, given):
    small_tree(tmp_path)
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-G")
    without = key(tmp_path, arch="sm_90")
    monkeypatch.setenv("NVCC_PREPEND_FLAGS", given)
    monkeypatch.setenv("NVCC_APPEND_FLAGS", f"{given} -G")
    assert key(tmp_path, arch="sm_90") == without
