import json
import subprocess
import sys

import pytest

from jitops.cli import main

from support import NO_GPU


def test_new_gives_a_passing_test_and_a_working_editor_command(project):
    project.cli("new", "gain")
    assert (
        "2 passed"
        in project.run(
            command=[sys.executable, "-m", "pytest", "-q", "gain"], env={"PYTEST_ADDOPTS": None}
        ).stdout
    )
    [command] = json.loads((project.root / "gain/compile_commands.json").read_text())
    subprocess.run(command["arguments"], cwd=command["directory"], check=True)
    project.write("gain/gain/gain.cu", "edited")
    assert "would be overwritten" in project.cli("new", "gain", succeeds=False).stderr
    assert (project.root / "gain/gain/gain.cu").read_text() == "edited"


@pytest.mark.parametrize("name", ["my-op", "class", "2d", "torch", "random"])
def test_new_refuses_a_name_that_would_not_work(tmp_path, name):
    assert main(["new", str(tmp_path / name)]) == 2 and list(tmp_path.iterdir()) == []


def test_why_names_the_file_flag_or_tool(project):
    def why(module="ops.py", **options):
        return project.cli("why", module, "--arch", "cpu", **options).stdout

    assert "no cache has an earlier build" in why()
    project.run()
    assert "up to date" in why() and "are unchanged" in why("demo")
    assert "the variable CPATH went from unset to '/x'" in why(env={"CPATH": "/x"})
    assert "to 'cc 99'" in why(env=project.compiler(version="cc 99"))
    project.set_answer(2)
    project.declare("flags=['-O1'], defines={'A': 1}")
    assert f"{project.root}/answer.h changed" in why("demo")
    assert why().splitlines()[1:] == [
        f"  {project.root}/answer.h changed",
        "  the macro A went from unset to '1'",
        "  the flags went from [] to ['-O1']",
    ]


def test_doctor_names_the_cure_for_what_is_missing(project):
    healthy = project.cli("doctor", env={"ROCM_PATH": "/nowhere", **NO_GPU}).stdout
    assert "set ROCM_PATH" in healthy and str(project.cache) in healthy and "PROBLEM" not in healthy
    broken = {"CXX": "no-such-compiler", "JITOPS_PREBUILT": project.root, **NO_GPU}
    problems = [
        line
        for line in project.cli("doctor", env=broken, succeeds=False).stdout.splitlines()
        if "PROBLEM" in line
    ]
    assert len(problems) == 2 and "CXX names" in problems[0] and "JITOPS_PREBUILT" in problems[1]


@pytest.mark.slow
def test_check_reports_a_miss_then_a_hit(project, device):
    first, second = (project.cli("check", "merge_states", "--device", device).stdout for _ in range(2))
    assert " miss " in first and " miss " not in second and second.endswith(" 0 failed\n")


def test_check_is_quiet_about_a_missing_numpy(project):
    project.write("numpy.py", "raise ModuleNotFoundError('no numpy')")
    assert "Failed to initialize NumPy" in project.run("import torch").stderr
    assert "NumPy" not in project.cli("check", "nothing", succeeds=False).stderr


def test_check_fails_on_a_wrong_result_and_ignores_the_fallback(project):
    code = """
import jitops.ops.rmsnorm as ops, jitops.reference.rmsnorm as reference
from jitops.cli import main
ops.rms_norm = lambda *arguments: reference.rms_norm(*arguments) * 1.05
print(main(["check", "rmsnorm", "--device", "cpu"]))
"""
    result = project.run(code, env={"JITOPS_NO_BUILD": 1, "JITOPS_FALLBACK": 1})
    assert result.answer == 1 and "\n0 passed" in result.stdout and "is not built" in result.stdout
