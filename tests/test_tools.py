import json
import random
import runpy
import shutil
import sys

import pytest
import torch

from support import GPU_ARCHS, NO_GPU, REPOSITORY

TOOLS = REPOSITORY / "tools"


def test_the_report_goes_on_after_a_failure_and_names_it(project):
    shutil.copy(TOOLS / "report.py", project.root)
    project.write("bench_bad.py", "raise SystemExit('no such peer')")
    project.write("bench_good.py", "print('42 us')")
    command = [sys.executable, "report.py", "doctor", "bad", "good"]
    result = project.run(command=command, env=NO_GPU, succeeds=False)
    doctor, bad, good = result.stdout.split("## ")[1:]
    assert "launcher" in doctor and "no such peer\n```\n\nFAILED" in bad and "42 us\n```\n\nFinished" in good
    assert result.stderr == "failed: bad\n"


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"), reason="needs the exchange API")
@pytest.mark.parametrize("arch", GPU_ARCHS)
def test_the_loader_benchmarks_baseline_builds_for_either_vendor(tool, tmp_path, arch):
    tool("bench_loader").build_bare_launcher(arch, tmp_path)
    library = (tmp_path / "bare_launcher.so").read_bytes()
    assert all(text in library for text in (b"PyInit_bare_launcher", b"scale_kernel", arch.encode()))


def test_a_peer_that_cannot_run_is_left_out_but_jitops_is_not(capsys):
    runs_here = runpy.run_path(str(TOOLS / "kernel_timing.py"))["_runs_here"]
    assert runs_here("peer", int, ("1",)) and not runs_here("peer", int, ("x",))
    assert "peer is left out: ValueError" in capsys.readouterr().err
    with pytest.raises(ValueError, match="invalid literal"):
        runs_here("jitops", int, ("x",))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("queries", [1, 3, 24])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"window": 5},
        {"alibi": True},
        {"soft_cap": 1.5},
        {"causal": False, "padded": True, "alibi": True},
        {"biased": True},
    ],
    ids=str,
)
def test_the_sweeps_peers_are_given_the_same_problem(tool, queries, options):
    problems, peers = tool("attention_problems"), tool("attention_peers")
    data = problems.Data(problems.Problem((queries,) * 2, (24,) * 2, 4, 2, 64, **options), "cpu")
    expected = peers.ours(data)(*data.qkv)
    others = [
        peers.sdpa(torch.nn.attention.SDPBackend.MATH, data),
        peers.flex_attention(data, compiled=False),
    ]
    assert any(others)
    for attend in filter(None, others):
        assert (attend(*data.qkv) - expected).float().norm() < 0.01 * expected.float().norm()


def test_the_sweep_is_seeded_covers_each_option_and_ranks_the_slowest_first(tool):
    problems, sweep = tool("attention_problems"), tool("bench_sweep")
    drawn, again = ([problems.draw(chance) for _ in range(100)] for chance in map(random.Random, (0, 0)))
    assert drawn == again
    fixed = {option for option in problems.Problem._fields if len({getattr(p, option) for p in drawn}) == 1}
    assert fixed == {"biased", "value_size"}  # which the corners and the headline's neighbours have
    times = [{"jitops": 4, "a": 8, "b": 6}, {"jitops": 9}, {"jitops": 4, "a": 2, "b": 3}]
    worst = sweep.worst_of([sweep.row_of(problem, each) for problem, each in zip(drawn, times, strict=False)])
    assert [(row["best peer"], row["speed"]) for row in worst] == [("a", 0.5), ("b", 1.5)]


def test_the_sweep_leaves_out_a_peer_whose_result_differs(tool, monkeypatch, capsys):
    problems, peers = tool("attention_problems"), tool("attention_peers")
    data = problems.Data(problems.Problem((9, 5), (9, 5), 2, 2, 64, packed=True, backward=True), "cpu")
    monkeypatch.setattr(peers, "PEERS", {"right": peers.ours, "wrong": lambda _: lambda q, k, v: q + k + v})
    runs = tool("attention_timing").contenders(data)
    assert list(runs) == ["jitops", "right"] and "wrong is left out" in capsys.readouterr().err
    assert [gradient.shape for gradient in runs["jitops"]()] == [tensor.shape for tensor in data.qkv]


def test_figures_are_saved_as_they_come_and_progress_stays_off_the_table(tool, tmp_path, capsys):
    figures = tool("figures")
    saved = figures.Figures(figures.parser_for("").parse_args(["--json", str(tmp_path / "f")]).json, gpu="G")
    for case in figures.with_progress(["a", "b"]):
        saved.add({"case": case})
        assert json.loads((tmp_path / "f").read_text())["rows"][-1] == {"case": case}
    assert json.loads((tmp_path / "f").read_text()) == {"format": 1, "gpu": "G", "rows": saved.rows}
    assert capsys.readouterr() == ("", "[1/2] a\n[2/2] b\n")


def test_the_chart_shows_the_figures_of_the_docs(tool):
    chart = tool("draw_chart")
    table = (
        "| A | us | Speed |\n|---|---|---|\n| `x` < y | 9 | 0.50 |\n| z | 3 | |\n\n| B | us |\n|---|---|\n"
    )
    assert chart.speeds(table) == {"A": [("x < y", 0.5)]}
    drawn = chart.chart((chart.DOCS / "benchmarks.md").read_text())
    assert drawn == (chart.DOCS / "speed.svg").read_text(), "run tools/draw_chart.py"
