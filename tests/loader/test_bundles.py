"""Bundles, as the user of one meets them. tests/cli/test_export.py is about writing them."""

import json
import pickle
import random
import re
import shutil
import warnings

import pytest

import jitops
from jitops import devices
from jitops.build import bundle, bundle_folder

from support import NO_TOOLS, REPOSITORY, Project, script
from support.bundles import ANSWERS, CALL_BOTH, copy_of, declare, library_of, write_sources


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    top = tmp_path_factory.mktemp("builder")
    project = write_sources(Project(top / "project", top / "cache"))
    project.cli("export", "ops.py", "--arch", "cpu", "-o", "lib")
    return project


@pytest.fixture
def user(exported, tmp_path, monkeypatch):
    """A moved copy, with an empty cache. This process may not build."""
    monkeypatch.setenv("JITOPS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("JITOPS_NO_BUILD", "1")
    return copy_of(exported, tmp_path / "elsewhere, $HOME", tmp_path / "cache")


def answers(module):
    return [module.variant(K=k).answer() for k in (1, 2)]


def remove_sources(project):
    for name in ("op.cpp", "answer.h"):
        (project.root / name).unlink()
    for name in ("include", "third"):
        shutil.rmtree(project.root / name)


def edit(project, name, old, new):
    text = (project.root / name).read_text()
    assert old in text
    project.write(name, text.replace(old, new))


def rewrite_facts(project, **facts):
    """As if another machine, or another jitops, had exported the libraries."""
    with bundle_folder.changing(folder := str(project.root / "lib")):
        found = bundle_folder.contents(folder, [])
        bundle_folder.replace(folder, [each._replace(facts=each.facts | facts) for each in found], {})


def test_a_bundle_needs_nothing_of_its_builder_and_a_later_jitops_uses_it(exported, user, tmp_path):
    assert not [p for p in user.root.glob("lib/**/*.*") if bytes(exported.root.parent) in p.read_bytes()]
    (later := tmp_path / "later").mkdir()
    (later / "jitops").symlink_to(REPOSITORY / "jitops")
    shutil.copytree(REPOSITORY / "csrc/include", later / "csrc/include")
    for header in later.glob("csrc/include/**/*.h"):
        header.write_text("#error a later version\n")
    code = f"import jitops; jitops.__version__ = '7.0.0'; print(jitops.paths.INCLUDE); {CALL_BOTH}"
    env = {**NO_TOOLS, "JITOPS_NO_BUILD": None, "PYTHONPATH": later, "CPATH": "/somewhere"}
    result = user.run(code, env=env)
    assert result.stdout.splitlines() == [f"{later}/csrc/include", str(ANSWERS)]
    assert not result.stderr and not user.cache.exists()


def test_changed_sources_win_and_are_built(user):
    user.set_answer(2)
    result = user.run(
        "from ops import kernels; print(kernels.variant(K=1).answer())", env={"JITOPS_NO_BUILD": 0}
    )
    assert result.outcome == (ANSWERS[0] + 1, "built") and "Warning" not in result.stderr


def move_and_edit_header(project):
    (project.root / "answer.h").unlink()
    project.write("include/answer.h", "#define ANSWER 2\n")


CHANGES = {
    "op.cpp changed": lambda p: edit(p, "op.cpp", "return", "return 1 +"),
    "answer.h changed": lambda p: p.set_answer(2),
    "include/sub/tens.h changed": lambda p: edit(p, "include/sub/tens.h", "10", "20"),
    "third/hundreds.h changed": lambda p: edit(p, "third/hundreds.h", "100", "200"),
    "include/answer.h changed": move_and_edit_header,
    "sub/tens.h is new": lambda p: p.write("sub/tens.h", "#define TENS 20\n"),
    "include/hundreds.h is new": lambda p: p.write("include/hundreds.h", "#define HUNDREDS 200\n"),
    "notes.bin changed": lambda p: p.write("notes.bin", b"\0\r\n"),
    "defines changed": lambda p: edit(p, "ops.py", "/api/v1", "/api/v2"),
    "flags changed": lambda p: edit(p, "ops.py", "-O1", "-O0"),
    "include_dirs changed": lambda p: edit(p, "ops.py", 'here / "include"', 'here, here / "include"'),
    "sources changed": lambda p: (
        p.write("more.cpp", ""),
        edit(p, "ops.py", '.cpp"', '.cpp", here / "more.cpp"'),
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_each_kind_of_change_is_seen(user, change):
    CHANGES[change](user)
    with pytest.raises(jitops.NotBuiltError, match=f"exported from other sources: .*{change}"):
        answers(user.module())


def as_crlf(project):
    for path in project.root.rglob("*.*"):
        if b"\0" not in (content := path.read_bytes()):
            path.write_bytes(content.replace(b"\n", b"\r\n"))


HARMLESS = {
    "a checkout with CRLF": as_crlf,
    "an index with a BOM": lambda p: edit(p, f"lib/{bundle.INDEX}", '{\n "format"', '\ufeff{"format"'),
    "no sources": remove_sources,
    "no third party's headers": lambda p: shutil.rmtree(p.root / "third"),
    "other files": lambda p: (p.write("include/unused.h", ""), p.write("include/jitops/__init__.py", "")),
    "more variants": lambda p: edit(p, "ops.py", "[1, 2]", "[3, 2, 1]"),
}


@pytest.mark.parametrize("change", HARMLESS)
def test_what_is_no_change_keeps_the_bundle(user, change):
    HARMLESS[change](user)
    assert answers(user.module()) == ANSWERS


def test_without_sources_only_a_macro_rules_the_bundle_out(user):
    remove_sources(user)
    edit(user, "ops.py", "-O1", "-O0")
    assert answers(user.module()) == ANSWERS
    edit(user, "ops.py", "/api/v1", "/api/v2")
    with pytest.raises(jitops.NotBuiltError, match=r"(?s)defines changed.*cannot read .*op\.cpp"):
        answers(user.module())


def test_a_folder_that_does_not_exist_yet_is_no_error(exported, user, monkeypatch):
    shutil.rmtree(user.root / "lib")
    monkeypatch.setenv("JITOPS_PREBUILT", str(exported.cache))
    declare(user, third=exported.root / "third")  # the cache goes by a flag's whole text
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert answers(user.module()) == ANSWERS


def test_load_needs_no_sources(user, monkeypatch):
    remove_sources(user)
    monkeypatch.chdir(user.root)
    module = jitops.load("lib", "demo")
    monkeypatch.chdir("/")
    assert isinstance(module, jitops.Module) and module.variants == [{"K": "1"}, {"K": "2"}]
    assert answers(module) == answers(pickle.loads(pickle.dumps(module))) == ANSWERS
    assert module.available("cpu")
    with pytest.raises(ValueError, match="does not support K=3"):
        module.variant(K=3)
    with pytest.raises(jitops.NotBuiltError, match="has no module 'other', only demo"):
        jitops.load(user.root / "lib", "other")
    with pytest.raises(jitops.NotBuiltError, match="there is no bundle in"):
        jitops.load(user.root / "include", "demo")


def test_building_takes_the_bundles_libraries(user):
    for module in (user.module(), jitops.load(user.root / "lib", "demo")):
        assert module.build_all("cpu") == [library_of(user, k) for k in (1, 2)]
    with pytest.raises(jitops.NotBuiltError, match="only for cpu, not for sm_90"):
        module.variant(K=1).build("sm_90")


def test_a_call_that_a_bundle_serves_starts_no_compiler(user):
    compiler = script(user.root / "cxx", f"touch {user.root.parent}/asked")
    env = {"CXX": compiler, "JITOPS_NO_BUILD": 0}
    result = user.run(f"{CALL_BOTH}; import os; os.wait()", env=env, succeeds=False)
    assert "ChildProcessError" in result.stderr and not (user.root.parent / "asked").exists()


def test_an_open_module_is_available_by_its_bundle(user):
    edit(user, "ops.py", "[1, 2]", "int")
    assert user.module().available("cpu")


def test_debugging_needs_the_sources_and_is_never_exported(user, monkeypatch):
    monkeypatch.setenv("JITOPS_DEBUG", "1")
    assert "JITOPS_DEBUG is set" in user.module().available("cpu").reason
    assert answers(jitops.load(user.root / "lib", "demo")) == ANSWERS
    refused = user.cli("export", "ops.py", "--arch=cpu", "-o", "lib", succeeds=False)
    assert "unset JITOPS_DEBUG" in refused.stderr


def test_a_row_that_must_be_built_may_be_in_a_bundle(user):
    rows = [jitops.table.Row(user.module(), if_built=True)]
    assert jitops.table.Table({"K": jitops.table.Value("k")}, rows).rows_on("cpu") == rows


def test_why_knows_of_the_bundle(user):
    assert f"up to date, {library_of(user, 1)}" in user.cli("why", "ops.py", "--arch=cpu").stdout
    user.set_answer(2)
    assert "exported from other sources" in user.cli("why", "ops.py", "--arch=cpu").stdout


def test_available_says_what_the_bundle_lacks(user, monkeypatch):
    monkeypatch.delenv("JITOPS_NO_BUILD")
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert user.module().available("cpu")
    edit(user, "ops.py", "[1, 2]", "[1, 2, 3]")
    reason = user.module().available("cpu").reason
    assert re.search(r"(?s)demo\[K=3\].*no-such-compiler.*only with K=1; K=2", reason)


def test_a_missing_arch_is_named(user, monkeypatch):
    monkeypatch.setattr(devices, "_host", devices.Device("cpu_wave64"))
    for module in (user.module(), jitops.load(user.root / "lib", "demo")):
        with pytest.raises(jitops.NotBuiltError, match="has demo only for cpu, not for cpu_wave64"):
            answers(module)


@pytest.mark.parametrize(
    ("facts", "message"),
    [
        ({"machine": "riscv64"}, "is for riscv64 processors"),
        ({"runtime_major": 99}, "it needs CPU 99"),
        ({"jitops": "0.100.0"}, "needs jitops 0.100.0.*upgrade jitops"),
    ],
)
def test_a_library_for_something_else_is_refused(user, facts, message):
    rewrite_facts(user, **facts)
    with pytest.raises(jitops.NotBuiltError, match=message):
        answers(jitops.load(user.root / "lib", "demo"))


def test_a_newer_format_is_refused(user):
    user.write(f"lib/{bundle.INDEX}", json.dumps({"format": bundle.FORMAT + 1}))
    message = f"has format {bundle.FORMAT + 1}.*upgrade jitops"
    with pytest.raises(jitops.NotBuiltError, match=message):
        jitops.load(user.root / "lib", "demo")
    with pytest.warns(RuntimeWarning, match=message), pytest.raises(jitops.NotBuiltError, match=message):
        answers(user.module())


def test_no_damage_to_any_file_crashes_or_changes_a_result(user):
    generator, refused = random.Random(0), 0
    files = sorted(user.root.glob("lib/**/*.*"))
    assert len(files) == 4
    for path in files * 25:
        content = path.read_bytes()
        at = generator.randrange(len(content))
        flipped = content[:at] + bytes([content[at] ^ 1 << generator.randrange(8)]) + content[at + 1 :]
        path.unlink()  # since this process may have it mapped
        if (damaged := generator.choice([content[:at], flipped, flipped, b"", b"[]", None])) is not None:
            path.write_bytes(damaged)
        try:
            assert answers(jitops.load(user.root / "lib", "demo")) == ANSWERS and path.suffix == ".json"
        except jitops.NotBuiltError as error:
            assert re.search(f"{path.name} is (damaged|missing)|no bundle in|has format", str(error))
            refused += 1
        path.write_bytes(content)
    assert refused > 90


def test_a_truncated_library_is_built_instead_where_that_can_be_done(user):
    path, call = library_of(user, 1), "from ops import kernels; print(kernels.variant(K=1).answer())"
    path.write_bytes(path.read_bytes()[:5000])
    failed = user.run(call, env={**NO_TOOLS, "JITOPS_NO_BUILD": 0}, succeeds=False)
    assert failed.returncode == 1 and f"{path} is damaged, with 5,000 bytes" in failed.stderr.splitlines()[-1]
    result = user.run(call, env={"JITOPS_NO_BUILD": 0})
    assert result.outcome == (ANSWERS[0], "built") and f"{path} is damaged" in result.stderr
