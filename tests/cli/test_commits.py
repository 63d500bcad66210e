"""Commits as users meet them, in a real repository with two modules."""

import pytest

from support import SOURCE, Project

BOTH = "import ops; print(ops.kernels.answer() * 10 + ops.other.answer())"


@pytest.fixture
def commits(project):
    """Two commits, both built, of which the second changes only `demo`."""
    project.write("other.cpp", SOURCE.replace('#include "answer.h"', "#define ANSWER 7"))
    with (project.root / "ops.py").open("a") as declarations:
        declarations.write("other = jitops.Module('other', [here / 'other.cpp'])\n")
    first = project.commit()
    assert project.run(BOTH).answer == 17
    project.set_answer(2)
    second = project.commit()
    result = project.run(BOTH)
    assert (result.answer, result.stderr) == (27, "jitops: compiling demo for cpu\n")
    return first, second


def used_by(project):
    return sorted((record["module"], record["current"], record["commits"]) for record in project.listing())


def test_list_shows_each_entrys_commits(project, commits):
    first, second = commits
    assert used_by(project) == [
        ("demo", False, [first]),
        ("demo", True, [second]),
        ("other", True, sorted(commits)),
    ]
    assert first[:8] in project.cli("list").stdout


def test_switching_back_is_a_hit_and_edits_are_never_stale(project, commits):
    project.git("checkout", "-q", commits[0])
    assert project.run(BOTH).outcome == (17, "hit")
    project.set_answer(3)
    assert project.run(BOTH).outcome == (37, "built")


def test_two_commits_run_side_by_side(project, commits, tmp_path):
    project.git("worktree", "add", "-q", tmp_path / "old", commits[0])
    old = Project(tmp_path / "old", project.cache)
    assert (old.module().answer(), project.module().answer()) == (1, 2)
    assert len(project.libraries()) == 3


def test_cleaning_a_commit_keeps_what_another_uses(project, commits):
    first, second = commits
    assert "Kept 1 entry" in project.cli("clean", "--commit", first[:7]).stdout
    assert used_by(project) == [("demo", True, [second]), ("other", True, [second])]
    project.cli("clean", "--commit", "HEAD")
    assert project.libraries() == []


def test_cleaning_the_stale_keeps_what_todays_sources_use(project, commits):
    project.git("checkout", "-q", commits[0])
    assert "Removed 1 entry" in project.cli("clean", "--stale").stdout
    assert project.run(BOTH).outcome == (17, "hit")


def test_an_installed_package_has_its_stamp_not_the_surrounding_repositorys_commit(project):
    project.commit()
    installed = Project(project.root / "venv/site-packages/package", project.cache)
    installed.run()
    assert project.listing()[0]["commits"] == []
    installed.write(".jitops-commit", "a" * 40 + "\n")
    installed.run()
    assert project.listing()[0]["commits"] == ["a" * 40]


def test_a_repository_without_commits_is_no_error(project):
    project.git("init", "-q")
    assert project.run().stderr == "jitops: compiling demo for cpu\n"
