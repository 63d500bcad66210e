import json
import sys

import pytest
import torch

from support import NO_GPU, REPOSITORY

TOOLS = REPOSITORY / "tools"


def test_a_row_compares_with_the_best_peer_and_not_with_our_other_forms(tool):
    bench, case = tool("bench_kernels"), tool("kernel_timing").Case("copy", 8_000_000, tuple, {})
    row = bench.row_of(case, {"jitops": 4, "jitops, other": 1, "a": 8, "b": 5}, after_another=False)
    assert (row["best peer"], row["ratio"], row["TB/s"]) == ("b", 0.8, 2)
    assert bench.line_of(row).split()[:4] == ["copy", "4.00", "2.00", "0.80"]
    alone = bench.row_of(case, {"jitops": 4}, after_another=True)
    assert json.loads(json.dumps(alone, allow_nan=False))["ratio"] is None
    assert "after another" in bench.line_of(alone)


def test_without_a_gpu_it_says_so(project):
    result = project.run(command=[sys.executable, TOOLS / "bench_kernels.py"], env=NO_GPU, succeeds=False)
    assert "finds no GPU" in result.stderr


@pytest.mark.gpu
def test_it_saves_both_timings_of_a_small_case(tool, monkeypatch, tmp_path, capsys):
    bench, cases = tool("bench_kernels"), tool("cases")
    inputs = lambda: cases.Placement(offset=1, gap=2).activations(1, 64, 100)  # noqa: E731
    assert (inputs()[0].storage_offset(), inputs()[0].stride()) == (1, (102, 1))
    case = tool("kernel_timing").Case("negation", 25600, inputs, {"jitops": torch.neg, "peer": torch.abs})
    monkeypatch.setitem(bench.GROUPS, "small", lambda: [case])
    monkeypatch.setattr(sys, "argv", ["bench_kernels.py", "small", "--json", str(tmp_path / "times.json")])
    bench.main()
    rows = json.loads((tmp_path / "times.json").read_text())["rows"]
    assert [(row["after another"], row["best peer"]) for row in rows] == [(False, "peer"), (True, "peer")]
    assert "[1/1] small" in capsys.readouterr().err
