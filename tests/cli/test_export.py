import json
import os
import re
import shutil

import pytest

import jitops
from jitops.build import bundle, bundle_export, tuned
from jitops.cli import main, registry
from jitops.cli.export import recipes_of
from jitops.families.attention.aiter import catalogue

from support import SLOW_GPU_ARCHS, Project, finish, snapshot
from support.bundles import contents, library_of

OPTIONS = 'variants={"K": [1, 2]}, prebuilt=here / "lib"'
SOURCE = '#include <jitops/op.h>\n#include "answer.h"\nint f() { return ANSWER * K; }\nJITOPS_EXPORT(f);\n'


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def author(tmp_path, cache, monkeypatch):
    """The tests share a cache, and so build each of their few libraries once."""
    project = Project(tmp_path / "project", cache)
    project.write("op.cpp", SOURCE)
    project.declare(OPTIONS)
    monkeypatch.setenv("JITOPS_CACHE_DIR", str(cache))
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    monkeypatch.chdir(project.root)
    return project


def export(*arguments, arch="cpu"):
    return main(["export", "ops.py", "--arch", arch, "-o", "lib", *arguments])


def held(project):
    return [str(library) for library in contents(project)]


def answers():
    module = jitops.load("lib", "demo")
    return [module.variant(**variant).f() for variant in module.variants]


def files(project):
    return {str(path.relative_to(project.root / "lib")) for path in project.root.glob("lib/**/*")}


def names_the_builder(project):
    return [
        path
        for path in project.root.glob("lib/**/*.json")
        if re.search('"(-I)?/(?!op.cpp")', path.read_text())
    ]


def test_exports_add_up_and_outdated_libraries_go(author, capsys):
    assert export("--variant", "K=2") == export("--variant", "K=1", arch="cpu_wave64") == 0
    assert held(author) == ["demo[K=2] for cpu", "demo[K=1] for cpu_wave64"]
    assert export("--variant", "K=1") == 0 and answers() == [1, 2]
    before = snapshot(author.root / "lib/cpu")
    assert export() == 0 and snapshot(author.root / "lib/cpu") == before
    author.set_answer(5)
    assert export("--variant", "K=1") == 0 and answers() == [5]
    assert "removing demo[K=1] for cpu_wave64" in capsys.readouterr().err
    assert sorted(os.path.splitext(name)[1] for name in files(author)) == ["", ".json", ".json", ".so"]


def test_a_variant_that_is_no_longer_declared_goes_and_other_modules_stay(author):
    assert export() == 0
    author.declare(OPTIONS.replace("1, 2", "1"), name="other")
    assert export() == 0
    author.declare(OPTIONS.replace("1, 2", "2"))
    assert export() == 0 and held(author) == ["demo[K=2] for cpu", "other[K=1] for cpu"]


def test_it_never_deletes_what_it_did_not_make(author):
    names = ["README", "cpu/mine.so", "cpu/demo-0123456789abcdef.so", "cpu/tuned/notes.json", "sm_90/x.json"]
    mine = [author.write(f"lib/{name}", name) for name in names]
    assert export() == 0
    old = library_of(author, 1)
    author.set_answer(5)
    assert export() == 0 and answers() == [5, 10] and not old.exists()
    assert [path.read_text() for path in mine] == names


def test_a_failed_build_leaves_the_bundle_as_it_was(author, capsys):
    assert export() == 0
    before = snapshot(author.root / "lib")
    author.write("broken.cpp", "#error no")
    author.write("more.py", "import jitops; jitops.Module('broken', ['broken.cpp'])")
    author.set_answer(5)
    assert main(["export", "ops.py", "more.py", "--arch=cpu", "-o", "lib"]) == 1
    assert "nothing was exported" in capsys.readouterr().err and snapshot(author.root / "lib") == before


INTERRUPTED = """
import itertools, os, shutil, sys, jitops
from jitops.cli import export, main

def listing():
    return sorted((top, name) for top, folders, files in os.walk("lib") for name in folders + files)

def run(step=None):
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    changes = itertools.count()
    def interrupt(event, arguments):
        is_change = event in ("os.rename", "os.remove") and "/lib/" in str(arguments[0])
        if is_change and next(changes) == step:
            {fault}
    sys.addaudithook(interrupt)
    sys.stdout = None
    main(["export", "ops.py", "--arch=cpu", "-o", "lib"])
    os._exit(int(step is not None and next(changes) > step))

shutil.copytree("lib", "old")
before = listing()
assert run() == 0
whole = listing()
for step in itertools.count():
    shutil.rmtree("lib")
    shutil.copytree("old", "lib")
    if not run(step):
        break
    print(*(jitops.load("lib", "demo").variant(K=k).f() for k in (1, 2)))
    {check}
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "check"),
    [
        ("os._exit(9)", "assert run() == 0 and listing() == whole, listing()"),
        ("raise OSError(28, 'full')", "assert step > 4 or listing() == before, listing()"),
    ],
    ids=["killed", "disk full"],
)
def test_an_export_that_stops_at_any_step_leaves_the_old_bundle_or_the_new(author, fault, check):
    assert export() == 0
    author.set_answer(5)
    seen = author.run(INTERRUPTED.format(fault=fault, check=check)).stdout.splitlines()
    assert seen[:5] == ["1 2"] * 5 and set(seen[5:]) == {"5 10"}


def test_exports_at_the_same_time_lose_nothing(author):
    choices = [("cpu", 1), ("cpu", 2), ("cpu_wave64", 1)]
    code = """
import os, time
from jitops.cli import main
replace = os.replace
os.replace = lambda *paths: (time.sleep(0.1), replace(*paths))
raise SystemExit(main(["export", "ops.py", "--arch={}", "--variant=K={}", "-o", "lib"]))
"""
    for process in [author.start(code.format(*choice)) for choice in choices]:
        finish(process)
    assert held(author) == [f"demo[K={k}] for {arch}" for arch, k in choices]


@pytest.mark.parametrize(("owner", "step"), [(bundle, "libraries"), (bundle.Library, "verify")])
def test_a_reader_follows_an_export_that_overtakes_it(author, monkeypatch, owner, step):
    assert export() == 0
    original = getattr(owner, step)

    def export_first(*arguments):
        monkeypatch.setattr(owner, step, original)
        author.set_answer(5)
        assert export() == 0
        return original(*arguments)

    monkeypatch.setattr(owner, step, export_first)
    assert answers() == [5, 10]


def test_exporting_again_mends_damage_but_leaves_a_newer_format_alone(author, capsys):
    assert export() == 0
    whole = files(author)
    for name in filter(lambda name: "." in name, sorted(whole)):
        (author.root / "lib" / name).unlink()
        author.write(f"lib/{name}", "{")
        assert export() == 0 and answers() == [1, 2] and files(author) == whole
    author.write(f"lib/{bundle.INDEX}", json.dumps({"format": bundle.FORMAT + 1}))
    before = snapshot(author.root / "lib")
    assert export() == 1 and "upgrade jitops" in capsys.readouterr().err
    assert snapshot(author.root / "lib") == before


def test_a_record_gives_exactly_the_libraries_that_were_used(author):
    author.declare(OPTIONS.replace("[1, 2]", "int"))
    author.run("from ops import kernels; kernels.variant(K=2).f()", env={"JITOPS_RECORD": "used"})
    assert main(["export", "--from", "used", "-o", "lib"]) == 0 and held(author) == ["demo[K=2] for cpu"]
    assert author.module().variant(K=2)._library.path_on(1, 0) == str(library_of(author, 2))
    assert export("--from", "used") == 0
    author.write("used", (author.root / "used").read_text() + "cut o")
    assert main(["export", "--from", "used", "-o", "other"]) == 1 and not (author.root / "other").exists()


def test_variant_gives_an_open_macro_its_values(author, capsys):
    author.declare(OPTIONS.replace("[1, 2]", "int"))
    assert export("--variant=J=1") == 2 and "--variant K=NUMBER" in capsys.readouterr().err
    assert export("--variant=K=two") == 2 and "takes any integer for K" in capsys.readouterr().err
    assert export("--variant=K=1") == export("--variant=K=2,2") == 0 and sorted(answers()) == [1, 2]
    capsys.readouterr()
    assert main(["build", "ops.py", "--arch=cpu", "--variant=K=1,2"]) == 0
    assert "0 built, 2 up to date" in capsys.readouterr().out


def test_a_record_outdates_what_was_exported_from_the_same_sources(author):
    assert export() == 0
    author.set_answer(5)
    author.run("from ops import kernels; kernels.variant(K=1).f()", env={"JITOPS_RECORD": "used"})
    assert main(["export", "--from", "used", "-o", "lib"]) == 0 and answers() == [5]


def test_tuning_results_travel_for_as_long_as_their_code(author, tmp_path, monkeypatch):
    candidates = ((("K", "1"),), (("K", "2"),))
    question = tuned.Question("demo", "cpu", "f", "a card", "a key", candidates)

    def tune(winner, library):
        seconds = {variant: 1.0 + (variant != candidates[winner - 1]) for variant in candidates}
        recipe = author.module()._declaration.recipe(candidates[winner - 1], "cpu")
        tuned.store(str(tmp_path / "tuned"), question, seconds, recipe, str(library), is_partial=False)

    def winners():
        return [result.winner for result in tuned.answers("lib", question)]

    monkeypatch.setenv("JITOPS_PREBUILT", str(tmp_path / "tuned"))
    tune(2, author.module().variant(K=2).build("cpu"))
    assert export() == 0 and winners() == [candidates[1]] and not names_the_builder(author)
    shutil.rmtree(tmp_path / "tuned")
    assert export() == 0 and winners() == [candidates[1]]
    tune(1, library_of(author, 1))
    assert export() == 0 and winners() == [candidates[0]] and not names_the_builder(author)
    author.set_answer(5)
    assert export() == 0 and not (author.root / "lib/cpu/tuned").exists()


@pytest.mark.parametrize(
    "option", ['flags=[f"-I{here}/later", f"-I{here}"]', 'include_dirs=[here / "later", here]']
)
def test_a_folder_that_is_missing_is_not_named_and_counts_once_it_has_a_header(author, option):
    author.write("op.cpp", SOURCE.replace('"answer.h"', "<answer.h>"))
    author.declare(f"{OPTIONS}, {option}")
    assert export("--variant=K=1") == 0 and not names_the_builder(author)
    author.write("later/answer.h", "#define ANSWER 7")
    assert author.module().variant(K=1).f() == 7


def test_a_loaded_module_is_skipped_and_keeps_no_outdated_library(author, capsys):
    assert export() == 0
    author.write("loads.py", "import jitops; kernels = jitops.load('lib', 'demo')")
    assert main(["build", "loads.py", "--arch=cpu"]) == 0 and "skipping demo" in capsys.readouterr().err
    author.set_answer(5)
    assert main(["export", "ops.py", "loads.py", "--arch=cpu", "--variant=K=1", "-o", "lib"]) == 0
    assert answers() == [5]


def test_aiters_libraries_for_one_arch_outlast_an_export_for_another(author):
    [kept, exported] = [catalogue.bundles(arch)[0].module for arch in catalogue.ARCHS]
    library = bundle.Library("lib", kept.name, catalogue.ARCHS[0], {"variant": kept.variants[0]}, {})
    today = kept._declaration.recipe(library.variant, library.arch)
    assert recipes_of([exported._declaration], library) == [today]


def test_a_damaged_journal_does_not_stop_later_exports(author):
    author.write("lib/.jitops-export/journal.json", '["cpu/')
    assert export() == 0 and answers() == [1, 2] and not (author.root / "lib/.jitops-export").exists()


def test_inline_source_is_compared_too(author, monkeypatch):
    declaration = "import jitops; kernels = jitops.load_inline('demo', {!r}, language='cpp', prebuilt='lib')"
    source = "#include <jitops/op.h>\nint f() { return 3; }\nJITOPS_EXPORT(f);"
    author.write("ops.py", declaration.format(source))
    assert export() == 0
    monkeypatch.setenv("JITOPS_NO_BUILD", "1")
    monkeypatch.setenv("JITOPS_CACHE_DIR", "empty")
    assert author.module().f() == jitops.load("lib", "demo").f() == 3
    author.write("ops.py", declaration.format(source.replace("3", "4")))
    assert "sources changed" in author.module().available("cpu").reason


def test_code_for_the_builders_own_processor_is_refused(author, capsys):
    author.write("op.cpp", "")
    author.declare("flags=['-march=native']")
    assert export() == 1 and "could crash on another" in capsys.readouterr().err
    assert not (author.root / "lib").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--variant", "K"], "takes MACRO=VALUE"),
        (["--variant", "J=1"], "those of these modules are: K"),
        (["--variant", "K=1,3"], "no variant has K=3"),
        (["--name", "x"], "--name is for"),
        (["-o", "op.cpp"], "op.cpp is not a folder"),
    ],
)
def test_bad_arguments_are_refused_before_any_build(author, capsys, arguments, message):
    assert export(*arguments) == 2
    output = capsys.readouterr()
    assert message in output.err and not output.out and not (author.root / "lib").exists()


def test_a_cache_cannot_be_the_bundle(author, capsys):
    assert export("-o", str(author.cache)) == 2 and "is a cache" in capsys.readouterr().err


def test_two_modules_that_a_bundle_could_not_tell_apart_are_refused(author, capsys):
    author.write("more.py", "import jitops; jitops.Module('demo', ['other.cpp'], variants={'K': [2]})")
    assert main(["export", "ops.py", "more.py", "--arch=cpu", "-o", "lib"]) == 2
    assert "two different modules give demo[K=2] for cpu" in capsys.readouterr().err


@pytest.mark.parametrize("arch", ["cpu", "sm_90", "gfx950"])
def test_a_bundle_can_tell_all_the_shipped_libraries_apart(arch, tmp_path):
    parts = [part for part in registry.shipped() if part.supports(arch)]
    bundle_export.check(str(tmp_path), [part.recipe(each, arch) for part in parts for each in part.variants])


def test_parts_with_macros_of_their_own_load_as_one_module(author):
    more = "import jitops; jitops.Module('demo', ['op.cpp'], variants={'J': [0], 'K': [7]})"
    author.write("more.py", more)
    assert main(["export", "ops.py", "more.py", "--arch=cpu", "-o", "lib"]) == 0
    module = jitops.load("lib", "demo")
    assert (module.variant(K=2).f(), module.variant(K=7, J=0).f()) == (2, 7)


@pytest.mark.parametrize("arch", SLOW_GPU_ARCHS)
def test_a_gpus_bundle_is_made_without_one_and_holds_after_a_move(author, arch, tmp_path, monkeypatch):
    author.write("op.cpp", '#include "sub/k.h"\n')
    author.write("include/sub/k.h", "")
    author.declare('include_dirs=[here, here / "include"], prebuilt=here / "lib"')
    assert export(arch=arch) == 0
    monkeypatch.chdir(tmp_path)
    author.root = author.root.rename(tmp_path / "moved")
    (author.root / "sub").mkdir()

    def find():
        recipe = author.module()._declaration.recipe((), arch)
        return bundle.find(recipe.prebuilt, recipe, str, misfits := []) or misfits[0]

    assert find() == f"demo for {arch}"
    author.write("sub/k.h", "")
    assert "sub/k.h is new" in find()


@pytest.mark.gpu
def test_a_bundle_runs_on_the_gpu_with_no_compiler(project):
    project.cli("new", "gain")
    project.cli("export", "gain/gain/kernels.py", "-o", "gain/gain/lib")
    shutil.rmtree(project.cache)
    code = "import pytest; raise SystemExit(pytest.main(['-q', 'gain']))"
    assert "2 passed" in project.run(code, env={"JITOPS_NO_BUILD": 1, "PYTEST_ADDOPTS": None}).stdout
