"""The wheel, built from an sdist of a fresh repository, works away from any checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from importlib.util import find_spec

import pytest

from support import CALL, REPOSITORY, Project


@pytest.mark.slow
def test_the_wheel_runs_the_main_job(tmp_path):
    source = Project(tmp_path / "source", tmp_path / "cache")
    for name in ("jitops", "csrc", "docs", "tests", "tools"):
        shutil.copytree(
            REPOSITORY / name, source.root / name, ignore=shutil.ignore_patterns("*.so", "__pycache__")
        )
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md"):
        shutil.copy(REPOSITORY / name, source.root)
    commit = source.commit()

    def build(kind, directory):
        code = f"from setuptools import build_meta; build_meta.build_{kind}({str(tmp_path / kind)!r})"
        subprocess.run([sys.executable, "-c", code], cwd=directory, check=True, capture_output=True)
        return next((tmp_path / kind).iterdir())

    subprocess.run(["tar", "xf", build("sdist", source.root)], cwd=tmp_path, check=True)
    sdist = next(tmp_path.glob("jitops-*"))
    for_tests = source.git("ls-files", "docs", "tests", "tools").splitlines()
    assert not [file for file in for_tests if not (sdist / file).exists()]
    wheel = build("wheel", sdist)
    assert "-cp310-abi3-" in wheel.name
    zipfile.ZipFile(wheel).extractall(site := tmp_path / "site-packages")
    for package in ("jitops", "csrc"):
        files = [path.relative_to(source.root) for path in (source.root / package).rglob("*.*")]
        assert not [
            file for file in files if not (site / file).exists() and not (site / "jitops" / file).exists()
        ]
    # Any bound could make pip replace a user's own build of torch.
    assert "Requires-Dist: torch\n" in next(site.glob("*.dist-info/METADATA")).read_text()

    user = Project(tmp_path / "user", source.cache)
    code = f"""
import torch, jitops, jitops.paths
assert jitops.paths.CSRC.startswith({str(site)!r})
x = torch.randn(4, 8192, dtype=torch.bfloat16)
y = jitops.rms_norm(x, torch.ones_like(x[0]), 1e-6)
torch.testing.assert_close(y, torch.rms_norm(x, [8192], eps=1e-6))
"""
    assert [user.run(code, env={"PYTHONPATH": site}).compiled for _ in range(2)] == [True, False]
    assert [record["commits"] for record in user.listing(env={"PYTHONPATH": site})] == [[commit]]
    user.cli("new", "gain", env={"PYTHONPATH": site})
    assert f"{site}/jitops/_tracer." in user.cli("doctor", env={"PYTHONPATH": site}, succeeds=None).stdout


def test_the_launcher_builds_and_runs_on_free_threaded_python(project, tmp_path):
    if not (python := shutil.which("python3.14t") or shutil.which("python3.13t")):
        pytest.skip("no free-threaded Python on PATH")
    (site := tmp_path / "lib").mkdir()
    for pure in ("setuptools", "_distutils_hack", "ninja", "filelock", "platformdirs"):
        (site / pure).symlink_to(find_spec(pure).submodule_search_locations[0])
    env = {"PYTHONPATH": str(site)}
    build = ["egg_info", "-e", tmp_path, "build", "-b", tmp_path / "build", "--build-lib", site]
    subprocess.run([python, "setup.py", "-q", *build], cwd=REPOSITORY, env=os.environ | env, check=True)
    assert project.run(command=[python, "-c", CALL], env=env).answer == 1
