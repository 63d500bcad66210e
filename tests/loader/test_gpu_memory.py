"""Workspaces, waits and pinned memory on a stand-in for NVIDIA's driver."""

import pytest

from support import DATA, compile_shared

pytestmark = pytest.mark.toolchain("cuda")

START = f"""
import sys; sys.path.append({str(DATA)!r})
import numpy, jitops, pytest
from cuda_arrays import *
kernels = jitops.Module("memory", [{str(DATA / "memory_host.cpp")!r}])
"""


@pytest.fixture
def run(shared_cache, project, tmp_path):
    """Runs code there, and gives what the driver was asked to do."""
    compile_shared(DATA / "two_gpus.c", tmp_path / "libcuda.so.1", "-DDRIVER_VERSION=99000")
    env = {"LD_LIBRARY_PATH": tmp_path, "ROCR_VISIBLE_DEVICES": "", **shared_cache}
    return lambda code: project.run(START + code, env=env).stdout.splitlines()


def test_the_driver_allocates_for_a_producer_that_cannot_and_frees_after_a_wait(run):
    said = run("""
assert kernels.through_workspace(Plain(), 100, 1) == 7
pytest.raises(MemoryError, kernels.through_workspace, Plain(), 2**60, 1).match("no workspace of")
pytest.raises(TypeError, kernels.one_more, Plain()).match("makes torch's and CuPy's arrays")
""")
    wait = "wait for 1"
    assert said[:6] == [wait, "allocate 100", "copy 4 on 0", "await 0 without the GIL", wait, "free"]
    assert said.count("free") == 1


def test_the_exchange_api_lends_memory_and_gets_it_back(run):
    said = run("assert kernels.through_workspace(Exchanged(), 100, 2) == 14 and not lent")
    assert said == ["copy 4 on 111", "await 111 without the GIL"] * 2


def test_only_pinned_memory_may_stand_beside_a_gpus(run):
    run("""
table, pageable = pinned(), numpy.zeros(4)
assert kernels.stream_beside(table, [table, Exchanged()]) == STREAM
call = lambda *arguments: pytest.raises(ValueError, kernels.stream_beside, *arguments)
call(pageable, [Exchanged()]).match(r"others.0. is on cuda:1, but .* on cpu:0, and table is not in pinned")
call(table, [Exchanged(), pageable]).match(r"others.1. is on cpu:0, but .* on cuda:1, and others.1. is not")
call(Exchanged(), []).match("table must be in the host's memory")
""")
