"""What was made with the released version still works. That version itself makes it, out of git."""

import json
import pickle
import re
import subprocess
import sys
from importlib import import_module

import pytest
import torch

from jitops.loader.native import launcher

from support import DATA, REPOSITORY, write_guide

RELEASE = "4c7085d"


@pytest.fixture(scope="module")
def tree(tmp_path_factory, request):
    path = tmp_path_factory.mktemp("released")
    archive = subprocess.run(["git", "archive", RELEASE], cwd=REPOSITORY, capture_output=True)
    if archive.returncode:
        lacking = pytest.fail if request.config.getoption("--require-toolchains") else pytest.skip
        lacking(f"this is not a clone that has commit {RELEASE}")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=path, check=True)
    return path


@pytest.fixture
def released(tree):
    """The environment in which a project's processes import it. Building needs no launcher."""
    return {"PYTHONPATH": tree}


@pytest.fixture(scope="module")
def with_launcher(tree):
    subprocess.run(
        [sys.executable, "setup.py", "build_ext", "--inplace"], cwd=tree, check=True, capture_output=True
    )
    return {"PYTHONPATH": tree}


def test_its_module_paths_import(tree):
    files = [path.relative_to(tree).with_suffix("") for path in (tree / "jitops").rglob("*.py")]
    names = {".".join(file.parts).removesuffix(".__init__") for file in files} - {"jitops.__main__"}
    assert len(names) > 80
    for name in sorted(names):
        import_module(name)
    assert import_module("jitops.module").Module is import_module("jitops").Module


def test_the_names_that_its_docs_give_exist(tree):
    text = "".join(page.read_text() for page in [tree / "README.md", *tree.glob("docs/*.md")])
    dotted = set(re.findall(r"(?<![./\w<])jitops((?:\.[A-Za-z_]\w*)+)", text)) - {
        ".modules"
    }  # an entry point group
    assert len(dotted) > 20
    for path in [*dotted, ".ops.attention_table.watching", ".ops.declarations.rmsnorm.kernels.available"]:
        found = import_module("jitops")
        for name in path.split(".")[1:]:
            found = getattr(found, name)


@pytest.mark.slow
def test_its_ops_keep_their_schemas_and_its_exported_graphs_run(project, with_launcher, shared_cache):
    script = [sys.executable, DATA / "exported_graphs.py"]
    then = json.loads(project.run(command=[*script, "save"], env=with_launcher).stdout)
    now = json.loads(project.run(command=[*script, "run"], env=shared_cache).stdout)
    assert len(then) > 15 and then == {name: now.get(name) for name in then}


@pytest.mark.slow
def test_its_guides_examples_run_unchanged(project, tree):
    write_guide(project, tree / "docs/writing-ops.md")
    for example in ("try_export.py", "try_op.py"):
        project.run(command=[sys.executable, example])


def test_a_library_of_its_headers_loads(project, released):
    project.declare(f"code_objects=[{str(DATA / 'fill.cu')!r}]")
    project.write(
        "op.cpp",
        subprocess.check_output(["git", "show", f"{RELEASE}:tests/data/fill_host.cpp"], cwd=REPOSITORY),
    )
    project.cli("build", "ops.py", "--arch", "cpu", env=released)
    library = launcher.open_library(bytes(project.libraries()[0]), "cpu", 0, 0, False)
    fill = launcher.make_export("demo.fill", "fill", (), lambda *device: (library, "cpu", None))
    out = torch.zeros(64, dtype=torch.int32)
    fill(out, 10, 0)
    assert out.tolist() == [11] * 64
    with pytest.raises(TypeError, match="expected a int32 tensor, got float32"):
        fill(out.float(), 10, 0)


def test_its_cache_is_listed_explained_and_cleaned(project, released):
    commit = project.commit()
    project.cli("build", "ops.py", "--arch", "cpu,cpu_wave64", env=released)
    before, old = project.listing(env=released), project.libraries()
    assert [record["current"] for record in before] == [True, True] and before[0]["commits"] == [commit]
    assert project.listing() == project.listing("ops.py") == [{**each, "current": False} for each in before]
    for module in ("ops.py", "demo"):
        assert "jitops 0.1 built it" in project.cli("why", module, "--arch", "cpu").stdout

    assert project.run().outcome == (1, "built") and set(old) < set(project.libraries())
    assert "Removed 1 entry" in project.cli("clean", "--arch", "cpu_wave64", "--commit", commit).stdout
    assert "Removed 1 entry" in project.cli("clean", "--stale").stdout
    # Either version may share a cache with the other.
    assert "left alone: 1 entry" in project.cli("clean", env=released).stderr
    assert project.run().outcome == (1, "hit")
    project.cli("clean")
    assert list(project.cache.iterdir()) == []


def test_its_pickles_of_modules_load(project, released):
    project.write("answer.h", "#define ANSWER N\n")
    project.declare("variants={'N': [1, 2]}")
    code = "import ops, pickle; pickle.dump([ops.kernels, ops.kernels.variant(N=2)], open('saved', 'wb'))"
    project.run(command=[sys.executable, "-c", code], env=released)
    whole, narrowed = pickle.loads((project.root / "saved").read_bytes())
    assert whole.variants == [{"N": "1"}, {"N": "2"}]
    assert whole.variant(N=2).answer() == narrowed.answer() == 2
