"""The digest changes with every real input, and with nothing else."""

import os
import random
import shutil
import subprocess

import pytest

import jitops
from jitops.build.inputs import Inputs

from support import GPU_ARCHS, SOURCE


def random_tree(root, rng):
    """Headers that include one another in each way that C allows. Returns all files but the source."""
    headers = [
        f"{rng.choice(['src', 'src/sub', 'include', 'include/deep', 'elsewhere'])}/h{i}.h" for i in range(12)
    ]
    for position, name in enumerate(["src/main.cpp", *headers]):
        lines = [f"// {name}"]
        for target in rng.sample(headers, rng.randint(0, 2) if position else 3):
            spelled = f'"{os.path.relpath(target, os.path.dirname(name))}"'
            if target.startswith("include/") and rng.random() < 0.7:
                spelled = rng.choice(['"{}"', "<{}>"]).format(target.removeprefix("include/"))
            lines.append(rng.choice(["#include {}", "  #  include\t{}", "#include{} // why"]).format(spelled))
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join([f"#ifndef G{position}", f"#define G{position}", *lines, "#endif", ""]))
    return headers


def key(root, arch="cpu", **options):
    options = {"sources": [root / "src/main.cpp"], "include_dirs": [root / "include"], **options}
    declaration = jitops.Module("tree", **options)._declaration
    return Inputs(declaration.recipe(declaration.variants[0], arch)).key


@pytest.mark.parametrize("seed", range(25))
def test_an_edit_counts_exactly_when_the_compiler_reads_the_file(tmp_path, seed):
    headers = random_tree(tmp_path, random.Random(seed))
    listed = subprocess.check_output(["c++", "-MM", "-Iinclude", "src/main.cpp"], cwd=tmp_path, text=True)
    reached = {os.path.normpath(word) for word in listed.split()}
    original = key(tmp_path)
    for name in ["src/main.cpp", *headers]:
        content = (tmp_path / name).read_bytes()
        (tmp_path / name).write_bytes(content.replace(b"// ", b"//-", 1))
        assert (key(tmp_path) != original) == (name in reached), name
        (tmp_path / name).write_bytes(content)
    assert key(tmp_path) == original


@pytest.mark.parametrize("seed", range(10))
def test_places_times_modes_and_other_variables_do_not_count(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    random_tree(tmp_path / "here", rng)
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
    random_tree(tmp_path, random.Random(0))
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


def test_a_new_header_that_hides_another_counts(project):
    (project.root / "answer.h").unlink()
    project.write("include/answer.h", "#define ANSWER 5\n")
    project.declare("include_dirs=[here / 'include']")
    assert project.module().answer() == 5
    project.set_answer(6)
    assert project.module().answer() == 6


COMPUTED = SOURCE.replace('#include "answer.h"', '#define HEADER "odd $name é.h"\n#include HEADER')


def test_a_computed_include_counts(project, tmp_path):
    project.write("op.cpp", COMPUTED)
    for value, state in [(1, "built"), (1, "hit"), (2, "built"), (1, "hit")]:
        project.write("odd $name é.h", f"#define ANSWER {value}\n")
        assert project.run().outcome == (value, state)
    project.root = project.root.rename(tmp_path / "moved")
    assert project.run().outcome == (1, "hit")


@pytest.mark.parametrize("arch", GPU_ARCHS)
@pytest.mark.parametrize("role", ["sources", "code_objects"])
def test_a_computed_include_counts_for_gpu_compilers(project, arch, role):
    source = project.write(
        "op.cu", COMPUTED if role == "sources" else COMPUTED.split("int answer")[0].partition("\n")[2]
    )
    files = {"sources": [project.write("empty.cpp", "")], role: [source]}
    libraries = []
    for value in (1, 2, 1):
        project.write("odd $name é.h", f"#define ANSWER {value}\n")
        libraries.append(jitops.Module("computed", **files).build(arch))
    assert libraries[0] == libraries[2] != libraries[1]


def test_a_header_found_through_cpath_counts(project, tmp_path):
    (tmp_path / "extra").mkdir()
    header = (project.root / "answer.h").rename(tmp_path / "extra" / "answer.h")
    assert project.run(env={"CPATH": header.parent}).outcome == (1, "built")
    header.write_text("#define ANSWER 2\n")
    assert project.run(env={"CPATH": header.parent}).outcome == (2, "built")


@pytest.mark.parametrize("arch", GPU_ARCHS)
@pytest.mark.parametrize("condition", ["", "!"], ids=["device", "host"])
def test_a_header_that_one_pass_reaches_counts(project, tmp_path, arch, condition):
    on_device = "(defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__))"
    source = project.write("op.cu", f"#if {condition}{on_device}\n#include <outside.h>\n#endif\n")
    libraries = set()
    for value in (1, 2):
        (tmp_path / "outside.h").write_text(f"#define VALUE {value}\n")
        libraries.add(jitops.Module("passes", [source], flags=[f"-I{tmp_path}"]).build(arch))
    assert len(libraries) == 2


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
