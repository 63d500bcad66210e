import os
import tempfile

import pytest

from jitops import ToolchainError, devices
from jitops.build import toolchains

from support import Project


def pytest_addoption(parser):
    parser.addoption(
        "--require-toolchains",
        action="store_true",
        help="fail, not skip, where a compiler or tool is missing",
    )
    parser.addoption(
        "--host-arch", default="cpu", help="run host tensors on this arch: cpu_wave64, or an emulated GPU's"
    )
    parser.addoption(
        "--aiter-asm", metavar="DIR", help="AITER's hsa folder, to test attention on its assembly"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU that torch can use")
    config.addinivalue_line("markers", "toolchain(backend): needs that backend's compiler")
    devices.send_host_tensors_to(config.getoption("--host-arch"))
    for name in ("JITOPS_NO_BUILD", "JITOPS_FALLBACK", "JITOPS_VERBOSE", "JITOPS_PREBUILT"):
        os.environ.pop(name, None)
    # The shipped ops are built once for all tests and workers, and never in the user's own cache by default.
    if "JITOPS_CACHE_DIR" not in os.environ:
        cache = tempfile.TemporaryDirectory(prefix="jitops-tests-")
        config.add_cleanup(cache.cleanup)
        os.environ["JITOPS_CACHE_DIR"] = cache.name


@pytest.fixture
def missing(request):
    """Ends a test for lack of a tool."""
    return pytest.fail if request.config.getoption("--require-toolchains") else pytest.skip


@pytest.fixture(autouse=True)
def _requirements(request, missing):
    if request.node.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("no GPU")
    for marker in request.node.iter_markers("toolchain"):
        try:
            toolchains.find(*marker.args)
        except ToolchainError as error:
            missing(str(error))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu, id="gpu")])
def device(request):
    return request.param


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A user's op in a folder of its own, with an empty cache."""
    monkeypatch.setenv("JITOPS_CACHE_DIR", str(tmp_path / "cache"))
    return Project(tmp_path / "project", tmp_path / "cache")
