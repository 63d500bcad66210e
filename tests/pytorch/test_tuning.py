"""jitops.tune. A candidate's macro says how long it sleeps, so the fastest is known."""

import json
import random
import re
import runpy
import shutil
import sys
from collections import Counter

import pytest
import torch
from torch import Tensor

import jitops
from jitops import tune
from jitops.build import tuned
from jitops.cli import main
from jitops.pytorch import timing

from support import NO_TOOLS, REPOSITORY, Project
from support.numerics import assert_rounded, normal

SOURCE = """
#include <jitops/op.h>
#include <unistd.h>
#include "answer.h"
#if PACE == 3
#error this pace is not written yet
#endif
// The pace 1 is fast for short inputs, and 2 for long ones. 4 is fastest, but serves nothing.
void step(jitops::MutTensor out, jitops::MutTensor x, int64_t form) {
  JITOPS_CHECK(PACE != 4, "too little shared memory");
  JITOPS_CHECK(form >= 0, "form must not be negative");
  JITOPS_DECLINE_UNLESS(form != PACE, "declined by ", PACE);
  if ((x.size(0) > 4) != (PACE == 2)) usleep(5000);
  x.data<jitops::DTYPE>()[0] += ANSWER;
  out.data<int64_t>()[0] += PACE;
}
int64_t pace(jitops::Tensor) { return usleep(PACE == 2 ? 0 : 5000), PACE; }
JITOPS_EXPORT(step);
JITOPS_EXPORT(pace);
"""
OPS = """
import os, pathlib, torch, jitops
here = pathlib.Path(__file__).parent
kernels = jitops.Module("paced", [here / "op.cpp"], variants={"DTYPE": ["float32"], "PACE": int})
tuning = jitops.tune(kernels, {"PACE": PACES}, key=lambda x, form: (x.shape[0], x.dtype, "text", None))

@jitops.op(tuning, variant=lambda x, form: x.dtype, mutates=["x"], fallback=lambda out, *_: out.fill_(-1))
def step(x: torch.Tensor, form: int = 0) -> torch.Tensor:
    return x.new_zeros(1, dtype=torch.int64)
"""
RANKS = """
from ops import *
os.fork(), os.fork()
os.write(1, b"%d" % step(torch.zeros(8)).item())
"""


def set_up(project, paces=(1, 2)):
    project.write("op.cpp", SOURCE)
    project.write("ops.py", OPS.replace("PACES", repr(paces)))
    return project


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A cache with the libraries of the paces 1 and 2."""
    top = tmp_path_factory.mktemp("built")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JITOPS_CACHE_DIR", str(top / "cache"))
        module = set_up(Project(top / "project", top / "cache")).module()
        for pace in (1, 2):
            module.variant(DTYPE="float32", PACE=pace).build("cpu")
    return top / "cache"


@pytest.fixture
def paced(project, built):
    shutil.copytree(built, project.cache)
    return set_up(project)


def afresh(project, name="step"):
    """As a new process would have it."""
    return runpy.run_path(str(project.root / "ops.py"))[name]


@pytest.fixture
def run(paced, capsys):
    """Gives the pace that a new declaration runs for a long input, and whether it was tuned for that."""

    def call():
        capsys.readouterr()
        return afresh(paced)(torch.zeros(8)).item(), "jitops: tuned step" in capsys.readouterr().err

    return call


def results(cache):
    return sorted(cache.glob("*/tuned/*/*.json"))


def test_each_key_gets_its_fastest_and_the_caller_sees_one_call(paced, capsys):
    names = runpy.run_path(str(paced.root / "ops.py"))
    for size, pace in [(8, 2), (2, 1), (8, 2)]:
        x = torch.zeros(size)
        assert (names["step"](x).item(), x[0].item(), x._version) == (pace, 1, 1)
    assert [(choice.key[0], choice.variant["PACE"]) for choice in names["tuning"].choices] == [(8, 2), (2, 1)]
    said = capsys.readouterr().err.splitlines()
    assert (
        len(said) == 2 and "tuned step for (8, float32, 'text', None): DTYPE=float32,PACE=2 takes" in said[0]
    )


def test_a_tuned_call_adds_only_its_key_to_an_untuned_one(paced):
    kernels, x = paced.module(), torch.zeros(8)

    def key(x):
        return 0

    def pace(x: Tensor) -> int: ...

    def calls_made_by(op):
        op(x)
        made = Counter()

        def note(frame, event, function):
            if event.endswith("call"):
                made[function.__name__ if function else frame.f_code.co_name] += 1

        sys.setprofile(note)
        op(x)
        sys.setprofile(None)
        return made

    plain = jitops.op(kernels, variant=lambda x: ("float32", 2))(pace)
    tuned_op = jitops.op(tune(kernels, {"PACE": [1, 2]}, key), variant=lambda x: "float32")(pace)
    assert calls_made_by(tuned_op) == calls_made_by(plain) + Counter(["key", "get_device"])


def test_candidates_compile_together_and_those_that_fail_are_skipped(project, capsys):
    step = afresh(set_up(project, (3, 4, 1, 2)))
    assert [step(torch.zeros(size)).item() for size in (8, 2)] == [2, 1]
    said = capsys.readouterr().err
    assert said.count("compiling") == 1 and "compiling 4 libraries" in said
    assert "skips DTYPE=float32,PACE=4: " in said and "too little shared memory" in said
    assert "this pace is not written yet" in said


def test_a_winner_is_stored_by_code_card_key_and_candidates(paced, run, monkeypatch):
    assert [run(), run()] == [(2, True), (2, False)]
    paced.set_answer(2)
    assert run() == (2, True)
    paced.set_answer(1)
    assert run() == (2, False)
    set_up(paced, (2, 1))
    assert run() == (2, False)
    set_up(paced, (1, 2, 4))
    assert run() == (2, True)
    monkeypatch.setattr(timing, "card_of", lambda device: "another")
    assert run() == (2, True)


def test_it_travels_with_a_prebuilt_cache_and_a_moved_tree(paced, run, monkeypatch, tmp_path):
    run()
    paced.root = paced.root.rename(tmp_path / "moved")
    monkeypatch.setenv("JITOPS_PREBUILT", str(paced.cache.rename(tmp_path / "prebuilt")))
    monkeypatch.setenv("JITOPS_NO_BUILD", "1")
    assert run() == (2, False) and not paced.cache.exists()


@pytest.mark.parametrize("has_sources", [True, False])
def test_it_travels_with_a_bundle_of_the_winners(paced, run, monkeypatch, capsys, has_sources):
    with monkeypatch.context() as patch:
        patch.setenv("JITOPS_RECORD", used := str(paced.root / "used.jsonl"))
        run()
    assert main(["export", "--from", used, "-o", str(paced.root / "lib")]) == 0
    shutil.rmtree(paced.cache)
    declared = (paced.root / "ops.py").read_text()
    paced.write("ops.py", declared.replace("variants=", "prebuilt=here / 'lib', variants="))
    if has_sources:
        assert run() == (2, False) and not paced.cache.exists()
        paced.set_answer(2)
        assert run() == (2, True)
        return
    (paced.root / "op.cpp").unlink()
    assert run() == (2, False)
    with monkeypatch.context() as patch:  # where there is a compiler, but nothing for it to compile
        patch.setattr(timing, "card_of", lambda device: "another")
        assert [run(), run()] == [(2, True), (2, False)]
    shutil.rmtree(paced.cache)
    paced.write("ops.py", re.sub(r"jitops.Module\(.*", "jitops.load(here / 'lib', 'paced')", declared))
    assert run() == (2, False) and not results(paced.cache)


def test_a_bundles_libraries_are_tuned_once_on_a_new_card(paced, run, capsys):
    declaring = paced.root / "ops.py"
    listed = "prebuilt=here / 'lib', prebuild=[dict(DTYPE='float32', PACE=p) for p in (1, 2)], variants="
    declaring.write_text(declaring.read_text().replace("variants=", listed))
    assert main(["export", str(declaring), "--arch=cpu", "-o", str(paced.root / "lib")]) == 0
    shutil.rmtree(paced.cache)
    assert [run(), run()] == [(2, True), (2, False)] and not paced.libraries()
    assert [path.parent for path in paced.module().build_all("cpu")] == [paced.root / "lib" / "cpu"] * 2
    assert main(["why", str(declaring), "--arch=cpu"]) == main(["clean", str(declaring), "--stale"]) == 0
    assert capsys.readouterr().out.count(f"up to date, {paced.root}/lib/") == 2 and results(paced.cache)


def test_a_bundle_gets_only_the_results_for_its_libraries(paced, run):
    run()
    recipes = [paced.module()._declaration.recipe((("DTYPE", "float32"), ("PACE", p)), "cpu") for p in "12"]
    [result], roots = results(paced.cache), [str(paced.cache)]
    assert tuned.files_for(recipes, roots) == {str(result.relative_to(paced.cache)): str(result)}
    assert not tuned.files_for(recipes[:1], roots)
    paced.set_answer(2)
    assert not tuned.files_for(recipes, roots)


def test_turned_off_it_runs_a_stored_winner_or_else_the_first_that_builds(paced, run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("JITOPS_NO_TUNING", "1")
        set_up(paced, (3, 1, 2))
        assert run() == (1, False) and not results(paced.cache)
    set_up(paced)
    run()
    monkeypatch.setenv("JITOPS_NO_TUNING", "1")
    assert run() == (2, False)


def test_debugging_runs_the_stored_winner_and_times_nothing(paced, run, monkeypatch):
    run()
    monkeypatch.setenv("JITOPS_DEBUG", "1")
    assert run() == (2, False) and len(paced.libraries()) == 3
    set_up(paced, (2, 4))
    assert run() == (2, False) and len(results(paced.cache)) == 1


def test_a_result_among_only_the_prebuilt_holds_until_more_can_be_built(paced, run, monkeypatch, capsys):
    shutil.rmtree(paced.module().variant(DTYPE="float32", PACE=2).build("cpu").parent)
    with monkeypatch.context() as patch:
        patch.setenv("JITOPS_NO_BUILD", "1")
        assert afresh(paced)(torch.zeros(8)).item() == 1
        [said] = capsys.readouterr().err.splitlines()
        assert said.endswith("the best of 1, with 1 more that cannot be built here") and run() == (1, False)
    assert [run(), run()] == [(2, True), (2, False)]


def test_only_the_winner_is_recorded(paced, run, monkeypatch):
    monkeypatch.setenv("JITOPS_RECORD", str(file := paced.root / "used.jsonl"))
    run()
    assert [json.loads(line)["variant"]["PACE"] for line in file.read_text().splitlines()] == ["2"]


def test_a_bad_call_raises_as_if_untuned_and_settles_nothing(paced):
    step = afresh(paced)
    with pytest.raises(ValueError, match="form must not be negative"):
        step(torch.zeros(8), -1)
    with pytest.raises(TypeError, match="paced does not support DTYPE=float64"):
        step(torch.zeros(8).double())
    assert not results(paced.cache) and step(torch.zeros(8)).item() == 2


def test_the_next_fastest_takes_a_call_that_the_winner_declines(paced):
    step = afresh(paced)
    assert [step(torch.zeros(8), form).item() for form in (0, 2, 0)] == [2, 1, 2]


def test_if_none_builds_the_error_is_the_compilers_or_the_op_falls_back(paced, monkeypatch):
    paced.write("answer.h", "#error all are broken")
    step = afresh(paced)
    with pytest.raises(jitops.BuildError, match="all are broken"):
        step(torch.zeros(8))
    paced.set_answer(1)
    assert step(torch.zeros(8)).item() == 2
    paced.set_answer(2)
    monkeypatch.setenv("JITOPS_NO_BUILD", "1")
    monkeypatch.setenv("JITOPS_FALLBACK", "1")
    step = afresh(paced)
    with pytest.warns(RuntimeWarning, match="falls back on plain torch") as caught:
        assert [step(torch.zeros(8)).item() for _ in range(2)] == [-1, -1]
    assert len(caught) == 1


def test_during_capture_it_says_how_to_warm_up_and_tunes_later(paced, monkeypatch):
    step = afresh(paced)
    with (
        monkeypatch.context() as patch,
        pytest.warns(RuntimeWarning, match="once before the capture") as caught,
    ):
        patch.setattr(timing, "is_capturing", lambda device: True)
        assert [step(torch.zeros(8)).item() for _ in range(2)] == [1, 1]
    assert len(caught) == 1 and not results(paced.cache) and step(torch.zeros(8)).item() == 2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
def test_under_torch_compile_and_autograd(paced):
    names = runpy.run_path(str(paced.root / "ops.py"))

    @jitops.op(tune(names["kernels"], [{"DTYPE": "float32", "PACE": p} for p in (1, 2)], key=len))
    def pace(x: Tensor) -> int: ...

    torch.compiler.reset()
    whole = torch.compile(lambda x: names["step"](x) + 10, backend="aot_eager", fullgraph=True, dynamic=True)
    assert [(whole(x).item(), x[0].item()) for x in (torch.zeros(8), torch.zeros(3))] == [(12, 1), (11, 1)]
    broken = torch.compile(lambda x: pace(x + 1), backend="eager")  # a scalar result breaks the graph
    assert [broken(torch.zeros(size)) for size in (8, 8, 5, 6)] == [2] * 4
    with torch.inference_mode():
        assert names["step"](torch.zeros(9)).item() == 2
    assert pace(torch.zeros(9, requires_grad=True)) == 2


@pytest.mark.slow
def test_of_many_processes_one_tunes(paced):
    ranks = paced.run(RANKS, env=NO_TOOLS)
    assert ranks.stdout == "2222" and ranks.stderr.count("jitops: tuned") == len(results(paced.cache)) == 1


def test_results_are_listed_and_cleaned(paced, run, capsys):
    def cli(*arguments):
        assert main(arguments) == 0
        return capsys.readouterr().out

    def states(*arguments):
        return [
            record["current"] for record in json.loads(cli("list", "--json", *arguments)) if "tuned" in record
        ]

    run()
    *_, record = json.loads(cli("list", "--json", "paced"))
    assert [timing["variant"]["PACE"] for timing in record["tuned"]["timings"]] == ["2", "1"]
    assert record["variant"]["PACE"] == "2" and record["tuned"]["timings"][1]["microseconds"] >= 5000
    assert "paced   step  (8, float32, 'text', None)  DTYPE=float32,PACE=2" in cli("list")
    for spares in (
        ["--stale"],
        ["other"],
        ["--arch=sm_90"],
        ["--older-than=1"],
        ["--commit=abcdef"],
        ["--dry-run"],
    ):
        cli("clean", *spares)
        assert states() == [True]
    declaring = paced.root / "ops.py"
    declaring.write_text(declaring.read_text().replace("variants=", "flags=['-g'], variants="))
    assert states(str(declaring)) == [False]
    set_up(paced).set_answer(2)
    assert states() == [False]
    assert " entries and 1 tuning result, and freed" in cli("clean", "--stale")
    cli("clean")
    assert list(paced.cache.iterdir()) == []


def test_a_damaged_result_is_made_again_and_a_later_format_is_left_alone(paced, run, capsys):
    run()
    [file] = results(paced.cache)
    whole = file.read_text()
    for damaged in (whole[:200], whole.replace('"PACE": "2"', '"PACE": "1"'), "[]", ""):
        file.unlink()
        file.write_text(damaged)
        assert main(["list"]) == 0 and "damaged" in capsys.readouterr().out
        assert [run(), run()] == [(2, True), (2, False)]
    (later := file.with_name(f"{'0' * 16}.json")).write_text('{"format": 2}')
    assert main(["clean"]) == 0 and results(paced.cache) == [later]
    assert "left alone: 1 tuning result in another version's format" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("candidates", "key", "error", "message"),
    [
        ({"PACE": int}, len, TypeError, "must list the values of PACE to try"),
        ({"PACE": []}, len, ValueError, "candidates must list at least one value"),
        ({}, len, ValueError, "at least one macro"),
        ({"PACE": range(10**9)}, len, ValueError, "at most 10,000"),
        ({"PACE": [1.5]}, len, ValueError, r"no variant with PACE=1\.5"),
        ({"PAZE": [1]}, len, ValueError, "no variant with PAZE=1"),
        ({"PACE": [1]}, "x", TypeError, "key must be a function"),
        ({"PACE": [1]}, len, TypeError, r"leave out \['DTYPE'\], so pass variant="),
        ({"PACE": [1], "DTYPE": ["float32"]}, lambda x: (x,), TypeError, "its key may hold .* not a Tensor"),
    ],
)
def test_a_bad_declaration_names_its_fault(candidates, key, error, message):
    kernels = jitops.Module("paced", ["op.cpp"], variants={"DTYPE": ["float32"], "PACE": int})
    with pytest.raises(error, match=message):

        @jitops.op(tune(kernels, candidates, key))
        def pace(x: Tensor) -> int: ...

        pace(torch.zeros(1))


def test_copies_keep_values_layout_and_sharing_and_leave_the_originals(device):
    draw = random.Random(0)
    for _ in range(50):
        memory = torch.arange(4096, dtype=torch.int32, device=device)
        before, apart = memory.clone(), torch.ones(3, device=device)

        def view(memory=memory):
            typed = memory.view(draw.choice([torch.uint8, torch.int16, torch.int32, torch.int64]))
            shape, strides = ([draw.randrange(n) for _ in range(2)] for n in (6, 40))
            return typed.as_strided(shape, strides, draw.randrange(1500))

        written, listed, read = view(), view(), view()
        seen = []

        def export(out, others, source, untouched, number, seen=seen):
            seen.append([(t.tolist(), t.stride(), t.data_ptr() % 64) for t in (out, *others, source)])
            out.fill_(7)
            seen.append((source.tolist(), untouched.data_ptr(), number))

        arguments = (written, [listed], read, apart, 5)
        stage = timing.Stage(arguments, [written, [listed]])
        assert stage.seconds(export) > 0 and stage.seconds(export) > 0 and torch.equal(memory, before)
        export(*arguments)
        assert seen == seen[-2:] * 3


@pytest.mark.slow
def test_the_docs_tuned_gemm_is_right_with_every_candidate(project, device, monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY / "tools")
    runpy.run_path(str(REPOSITORY / "tools" / "bench_tuning.py"))["write_example"](project.root)
    example = runpy.run_path(str(project.root / "tuned_gemm.py"))
    torch.manual_seed(0)
    a, b = (normal(rows, 200, dtype=torch.bfloat16, device=device) for rows in (130, 77))
    products = [example["gemm"](a, b)]
    [result] = tuned.results_in(str(project.cache))
    assert len(result.ranking) == 6 and example["tuning"].choices[0].variant == dict(result.winner)
    for variant in result.ranking:
        products.append(torch.full_like(products[0], torch.nan))
        example["kernels"].variant(**dict(variant)).gemm(products[-1], a, b)
    for product in products:
        assert_rounded(product, a.double() @ b.double().T, a.double().abs() @ b.double().abs().T)


@pytest.mark.gpu
def test_on_a_gpu_it_skips_a_refused_launch_and_never_tunes_in_a_capture(project):
    source = """
    #include <jitops/gpu.h>
    __global__ void add_kernel(float* x, int64_t count) {
      for (int64_t i = threadIdx.x; i < count; i += blockDim.x) x[i] += THREADS;
    }
    void add(jitops::MutTensor x) { jitops::launch(add_kernel, {1, THREADS}, x.data<float>(), x.numel()); }
    JITOPS_EXPORT(add);
    """
    kernels = jitops.load_inline("threads", source, variants={"THREADS": int})

    @jitops.op(tune(kernels, {"THREADS": [1, 2048, 1024]}, key=len), mutates=["x"])
    def add(x: Tensor) -> None: ...

    x, cold, warm = torch.zeros(1 << 16, device="cuda"), torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with pytest.warns(RuntimeWarning, match="before the capture"), torch.cuda.graph(cold):
        add(x)
    cold.replay()
    assert x.unique().tolist() == [1] and not results(project.cache)
    add(x)
    with torch.cuda.graph(warm):
        add(x)
    warm.replay()
    assert x.unique().tolist() == [2049]
