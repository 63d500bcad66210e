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
def test_the_loader_benchmarks_baseline_builds_for_either_vendor(tmp_path, arch):
    runpy.run_path(str(TOOLS / "bench_loader.py"))["build_bare_launcher"](arch, tmp_path)
    library = (tmp_path / "bare_launcher.so").read_bytes()
    assert all(text in library for text in (b"PyInit_bare_launcher", b"scale_kernel", arch.encode()))


def test_a_peer_that_cannot_run_is_left_out_but_jitops_is_not(capsys):
    runs_here = runpy.run_path(str(TOOLS / "kernel_timing.py"))["_runs_here"]
    assert runs_here("peer", int, ("1",)) and not runs_here("peer", int, ("x",))
    assert "peer is left out: ValueError" in capsys.readouterr().err
    with pytest.raises(ValueError, match="invalid literal"):
        runs_here("jitops", int, ("x",))
