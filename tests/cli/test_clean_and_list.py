import json
import os
from pathlib import Path

from jitops.build import entry

from support import snapshot


def test_list_records(project):
    project.declare("variants={'N': [4]}")
    library = project.module().build("cpu")
    [record] = project.listing()
    assert list(record) == [
        "module",
        "variant",
        "arch",
        "commits",
        "toolchain",
        "path",
        "bytes",
        "built",
        "current",
    ]
    assert (record["module"], record["variant"], record["arch"], record["current"]) == (
        "demo",
        {"N": "4"},
        "cpu",
        True,
    )
    assert Path(record["path"]) == library
    assert record["bytes"] == sum(path.stat().st_size for path in library.parent.iterdir())
    assert project.listing("rmsnorm") == []
    assert not project.listing(env=project.compiler(version="newer"))[0]["current"]


def test_filters_combine_and_a_dry_run_changes_nothing(project):
    for name in ("one", "two"):
        project.declare(name=name)
        project.module().build_all("cpu", "cpu_wave64")
    before = snapshot(project.cache)
    assert "Would remove 4 entries" in project.cli("clean", "--dry-run").stdout
    assert snapshot(project.cache) == before
    assert "Removed 1 entry and freed" in project.cli("clean", "one", "--arch", "cpu").stdout
    assert [(r["module"], r["arch"]) for r in project.listing()] == [
        ("two", "cpu"),
        ("one", "cpu_wave64"),
        ("two", "cpu_wave64"),
    ]
    project.cli("clean")
    assert list(project.cache.iterdir()) == []


def test_older_than(project):
    old, new = project.module().build_all("cpu", "cpu_wave64")
    facts = entry.read(str(old.parent)).manifest
    entry.write(str(old.parent), {**facts, "built": facts["built"] - 3 * 86400}, old.read_bytes())
    project.cli("clean", "--older-than", 3.5)
    assert project.libraries() == [old, new]
    project.cli("clean", "--older-than", 2)
    assert project.libraries() == [new]


def test_stale_sees_changed_flags_when_given_the_declaration(project):
    project.run()
    project.declare("flags=['-O1']")
    kept = project.module().build("cpu")
    project.cli("clean", "ops.py", "--stale")
    assert project.libraries() == [kept]


def test_a_damaged_entry_is_listed_and_stale(project):
    project.module().build("cpu").with_name("manifest.json").write_text(json.dumps([1]))
    assert "damaged" in project.cli("list").stdout
    project.cli("clean", "--stale")
    assert project.libraries() == []


def test_clean_leaves_what_jitops_did_not_make(project, tmp_path):
    library = project.module().build("cpu")
    outside = tmp_path / "outside" / ("0" * 16)
    theirs = [
        project.cache / "notes.txt",
        project.cache / "models/x.so",
        project.cache / "cpu/results/manifest.json",
        project.cache / "gfx950/data.bin",
        library.parents[1] / "README",
        outside / "precious",
    ]
    for path in theirs:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    (project.cache / "sm_90").mkdir()
    os.symlink(outside.parent, project.cache / "cpu" / f"link-{'0' * 32}")
    assert "Removed 1 entry" in project.cli("clean").stdout
    assert (
        not library.exists() and all(path.exists() for path in theirs) and (project.cache / "sm_90").exists()
    )


def test_an_absent_cache_is_empty_and_stays_absent(project):
    assert project.listing() == [] and "Removed 0 entries" in project.cli("clean").stdout
    assert not project.cache.exists()


def test_list_says_when_a_name_matches_nothing(project):
    project.run()
    assert project.cli("list", "demo", "dmeo").stderr == "jitops: no cache has a module called dmeo\n"
