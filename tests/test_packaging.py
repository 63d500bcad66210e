"""Wheels, built and installed for real: jitops' own, a kernel author's, and that of the prebuilt ops."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import pytest

import jitops

from support import CALL, NO_GPU, NO_TOOLS, REPOSITORY, Project

PIP = [sys.executable, "-m", "pip", "-q"]


class Release(NamedTuple):
    source: Project
    commit: str
    sdist: Path
    wheel: Path


def build(kind, directory, output):
    code = f"from setuptools import build_meta; build_meta.build_{kind}({str(output)!r})"
    subprocess.run([sys.executable, "-c", code], cwd=directory, check=True, capture_output=True)
    return next(output.iterdir())


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """jitops' wheel, from an sdist of a fresh repository."""
    top = tmp_path_factory.mktemp("release")
    source = Project(top / "source", top / "cache")
    ignored = shutil.ignore_patterns("*.so", "__pycache__", "jitops_prebuilt")
    for name in ("jitops", "csrc", "docs", "tests", "tools"):
        shutil.copytree(REPOSITORY / name, source.root / name, ignore=ignored)
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md"):
        shutil.copy(REPOSITORY / name, source.root)
    commit = source.commit()
    subprocess.run(["tar", "xf", build("sdist", source.root, top / "sdist")], cwd=top, check=True)
    sdist = next(top.glob("jitops-*"))
    return Release(source, commit, sdist, build("wheel", sdist, top / "wheel"))


class Environment:
    """A new virtual environment, whose processes have no compiler on their path and an empty cache."""

    def __init__(self, top, *wheels):
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", top / "venv"], check=True)
        self.python, self.site = top / "venv/bin/python", next(top.glob("venv/lib/python*/site-packages"))
        install = ["--python", self.python, "install", "--no-index", "--no-deps", "--no-compile", *wheels]
        subprocess.run([*PIP, *install], check=True, env=os.environ | {"PYTHONPATH": ""})
        self.user = Project(top / "user", top / "user-cache")
        # Its other packages, torch among them, are too large to install again. They come last in the path.
        borrowed = {Path(find_spec(name).origin).parents[1] for name in ("torch", "numpy", "ninja")}
        (self.site / "borrowed.pth").write_text("\n".join(map(str, borrowed)))

    def run(self, code, env=NO_TOOLS, **options):
        check = f"import jitops; assert jitops.__file__.startswith({str(self.site)!r})\n"
        command = [self.python, "-c", check + code]
        return self.user.run(command=command, env={"PYTHONPATH": None, **env}, **options)


@pytest.mark.slow
def test_the_wheel_runs_the_main_job(release, tmp_path):
    source, commit, sdist, wheel = release
    for_tests = source.git("ls-files", "docs", "tests", "tools").splitlines()
    assert not [file for file in for_tests if not (sdist / file).exists()]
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


def newest(family, text):
    return max(list(map(int, version.split("."))) for version in re.findall(rf"{family}_([\d.]*\d)", text))


USE_GAIN = """
import sys, numpy as np
from gain.kernels import kernels
x = np.arange(4, dtype=np.float32)
kernels.gain(x, x, 2.0)
assert x.tolist() == [0, 2, 4, 6] and "torch" not in sys.modules
"""


@pytest.mark.slow
def test_a_new_op_becomes_a_wheel_that_needs_no_compiler(release, project, tmp_path, missing):
    project.cli("new", "gain")
    exported = project.cli("export", "gain/gain/kernels.py", "--arch=cpu", "-o", "gain/gain/lib").stdout
    staged = f"gain/build/lib.{sysconfig.get_platform()}-{sys.implementation.cache_tag}"
    for stale in ("lib/of_an_earlier_export.so", "removed.h"):
        project.write(f"{staged}/gain/{stale}", "")
    wheel = build("wheel", project.root / "gain", tmp_path / "dist")
    assert wheel.name == f"gain-0.1.0-py3-none-linux_{os.uname().machine}.whl"
    assert sum(name.endswith((".so", ".h")) for name in zipfile.ZipFile(wheel).namelist()) == 1
    shutil.rmtree(project.root)
    shutil.rmtree(project.cache)

    fresh = Environment(tmp_path, release.wheel, wheel)
    fresh.run(f"{USE_GAIN}import torch; from gain import gain; assert gain(torch.ones(1), 3.0).item() == 3")
    assert not fresh.user.cache.exists()
    on_another_arch = f"jitops.devices.send_host_tensors_to('cpu_wave64'){USE_GAIN}"
    assert "has gain only for cpu" in fresh.run(on_another_arch, succeeds=False).stderr
    assert fresh.run(on_another_arch, env={}).compiled

    if not find_spec("auditwheel"):
        missing("auditwheel is not installed")
    audit = subprocess.check_output([sys.executable, "-m", "auditwheel", "show", wheel], text=True)
    # It gives such a tag only if the wheel needs no library and no symbol that a system of that age lacks.
    tag = re.search(
        r'consistent with the following platform tag: "manylinux_2_(\d+)_', " ".join(audit.split())
    )
    assert newest("GLIBCXX", exported) == newest("GLIBCXX", audit)
    assert newest("CXXABI", exported) == newest("CXXABI", audit)
    # Its list leaves out what is asked of the dynamic linker.
    assert newest("GLIBC", audit) <= newest("GLIBC", exported) <= [2, int(tag[1])]


@pytest.mark.slow
def test_jitops_finds_the_wheel_of_its_prebuilt_ops_while_their_sources_match(
    release, tmp_path, shared_cache
):
    builder = Project(shutil.copytree(release.sdist / "tools/prebuilt", tmp_path / "builder"), None)
    choice = ["--variant=DTYPE=float32", "--arch=cpu", "-o", "jitops_prebuilt"]
    builder.cli("export", "merge_states", *choice, env=shared_cache)
    wheel = build("wheel", builder.root, tmp_path / "dist")
    assert wheel.name.startswith(f"jitops_prebuilt-{jitops.__version__}-py3-none-linux_")

    fresh = Environment(tmp_path, release.wheel, wheel)
    code = """
from jitops.families.kv_cache.modules import merge_kernels
print(merge_kernels.variant(DTYPE="float32").available("cpu"))
"""
    assert (
        f"from {fresh.site}/jitops_prebuilt/cpu/"
        in fresh.run(code, env={**NO_TOOLS, "JITOPS_VERBOSE": 1}).stderr
    )
    doctor = fresh.run("import jitops.cli; jitops.cli.main(['doctor'])", env=NO_TOOLS | NO_GPU)
    assert f"{fresh.site}/jitops_prebuilt: for cpu" in doctor.stdout and "PROBLEM" not in doctor.stdout
    for name in ("ops/kv_cache/merge_params.h", "include/jitops/convert.h"):
        original = (path := fresh.site / "jitops/csrc" / name).read_text()
        path.write_text(f"{original}// edited\n")
        assert f"{path} changed" in fresh.run(code).stdout
        path.write_text(original)
    assert "ok=True" in fresh.run(code).stdout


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
