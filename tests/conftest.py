import os
import tempfile
from importlib import import_module
from pathlib import Path

import pytest

from jitops import Error, ToolchainError, devices
from jitops.base import archs
from jitops.build import ninja, toolchains

from support import REPOSITORY, Project


def pytest_addoption(parser):
    parser.addoption(
        "--require-toolchains",
        action="store_true",
        help="fail, not skip, where a compiler or tool is missing",
    )
    parser.addoption("--slow", action="store_true", help="also run the long builds, as CI does")
    parser.addoption(
        "--every-variant", action="store_true", help="with --slow, build float16's for gfx950 too"
    )
    parser.addoption(
        "--host-arch", default="cpu", help="run host tensors on this arch: cpu_wave64, or an emulated GPU's"
    )
    parser.addoption(
        "--passed",
        metavar="FILE",
        type=Path,
        help="leave out the tests that it lists, and add those that pass",
    )
    parser.addoption(
        "--aiter-asm", metavar="DIR", help="AITER's hsa folder, to test attention on its assembly"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """The whole suite runs on several cores, unless -n says otherwise."""
    is_default = getattr(config.option, "numprocesses", 0) is None and not hasattr(config, "workerinput")
    if is_default and not (config.option.file_or_dir or config.option.keyword or config.option.usepdb):
        config.option.numprocesses = min(ninja.default_jobs(), 8)
    # A few tests take far longer than the rest, which would leave the other workers idle.
    if getattr(config.option, "numprocesses", 0) and config.option.dist == "no":
        config.option.dist = "worksteal"


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU that torch can use")
    config.addinivalue_line("markers", "toolchain(backend): needs that backend's compiler")
    config.addinivalue_line("markers", "slow: runs only with --slow")
    config.addinivalue_line("markers", "emulated: runs a project's op on --host-arch's emulated GPU")
    try:
        devices.send_host_tensors_to(arch := config.getoption("--host-arch"))
    except Error as error:
        raise pytest.UsageError(f"--host-arch {arch} needs an emulator of that GPU: {error}") from None
    for name in ("NO_BUILD", "FALLBACK", "VERBOSE", "PREBUILT", "RECORD", "NO_TUNING", "DEBUG"):
        os.environ.pop(f"JITOPS_{name}", None)
    # The shipped ops are built once for all tests and workers, and never in the user's own cache by default.
    if "JITOPS_CACHE_DIR" not in os.environ:
        cache = tempfile.TemporaryDirectory(prefix="jitops-tests-")
        config.add_cleanup(cache.cleanup)
        os.environ["JITOPS_CACHE_DIR"] = cache.name


def _runs_kernels(item):
    folder = item.path.relative_to(REPOSITORY / "tests").parts[0]
    return folder in ("families", "csrc") and not item.get_closest_marker("toolchain")


def pytest_terminal_summary(terminalreporter, config):
    if path := config.getoption("--passed"):
        with path.open("a") as listed:
            listed.writelines(f"{report.nodeid}\n" for report in terminalreporter.stats.get("passed", []))


def pytest_collection_modifyitems(config, items):
    if (path := config.getoption("--passed")) and path.exists():
        passed = set(path.read_text().splitlines())
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in passed])
        items[:] = [item for item in items if item.nodeid not in passed]
    if archs.backend_of(config.getoption("--host-arch")) == "cpu":
        return
    for item in items:
        # Such a test builds for archs that it names, mostly in child processes, which the emulator misses.
        of_the_loader = "project" in item.fixturenames and not _runs_kernels(item)
        if of_the_loader and "device" not in item.fixturenames and not item.get_closest_marker("emulated"):
            item.add_marker(pytest.mark.skip(reason="does not use the emulated GPU"))


def _lacking(config):
    return pytest.fail if config.getoption("--require-toolchains") else pytest.skip


@pytest.fixture
def missing(request):
    """Ends a test for lack of a tool."""
    return _lacking(request.config)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Before any fixture, since one of a wider scope may need the tool too."""
    on_gpu = item.get_closest_marker("gpu")
    if on_gpu and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("no GPU")
    for marker in item.iter_markers("toolchain"):
        try:
            toolchains.find(*marker.args)
        except ToolchainError as error:
            _lacking(item.config)(str(error))
    if item.get_closest_marker("slow") and not (on_gpu or item.config.getoption("--slow")):
        pytest.skip("takes long: pass --slow")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu, id="gpu")])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def shared_cache():
    """For a project's process that only needs shipped ops, which other tests have probably built."""
    return {"JITOPS_CACHE_DIR": os.environ["JITOPS_CACHE_DIR"]}


@pytest.fixture
def tool(monkeypatch):
    """Imports a file of tools/."""
    monkeypatch.syspath_prepend(REPOSITORY / "tools")
    return import_module


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A user's op in a folder of its own, with an empty cache."""
    monkeypatch.setenv("JITOPS_CACHE_DIR", str(tmp_path / "cache"))
    return Project(tmp_path / "project", tmp_path / "cache")
