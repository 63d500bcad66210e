"""What the released version stored still opens. That version itself writes it, out of git."""

import pickle
import subprocess
import sys

import pytest

from support import REPOSITORY

RELEASE = "4c7085d"


@pytest.fixture
def released(tmp_path, missing):
    """The environment in which a project's processes import it. Building needs no launcher."""
    (tree := tmp_path / "released").mkdir()
    command = f"git archive {RELEASE} jitops csrc | tar -x -C '{tree}'"
    if subprocess.run(command, shell=True, cwd=REPOSITORY, capture_output=True).returncode:
        missing(f"this is not a clone that has commit {RELEASE}")
    return {"PYTHONPATH": tree}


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
