"""DTensors on two gloo ranks, against one rank. The cases are in tests/data/sharded_ranks.py."""

import json
import sys

import pytest
import torch

from support import DATA, REPOSITORY, Project, finish, write_guide

CASES = [
    "norms",
    "written_tensors",
    "rope",
    "activations",
    "attention",
    "attention_options",
    "compiled",
    "two_dimensional_mesh",
    "tensor_and_sequence_parallel",
    *(["fsdp2"] if hasattr(torch.cpu.Stream, "record_event") else []),  # or it needs a GPU, as in torch 2.6
    "users_op",
    "results_that_add_up",
]


@pytest.fixture(scope="module")
def failures(tmp_path_factory, shared_cache):
    folder = tmp_path_factory.mktemp("ranks")
    project = Project(folder, shared_cache["JITOPS_CACHE_DIR"])
    for page in ("writing-ops", "distributed"):
        write_guide(project, REPOSITORY / f"docs/{page}.md")
    script = project.write("ranks.py", (DATA / "sharded_ranks.py").read_text())
    env = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1, "CUDA_VISIBLE_DEVICES": ""}
    ranks = [
        project.start(command=[sys.executable, script, str(rank), "2", folder / "store", *CASES], env=env)
        for rank in range(2)
    ]
    try:
        return [json.loads(finish(rank, timeout=600).stdout.splitlines()[-1]) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.slow
def test_two_ranks_agree_with_one(failures):
    assert all(list(of_rank) == CASES for of_rank in failures)
    failed = [trace for of_rank in failures for trace in of_rank.values() if trace]
    assert not failed, "\n".join(failed)


def test_plain_tensors_import_nothing_for_dtensor(project, shared_cache):
    code = (
        "import sys, torch, jitops; x = torch.ones(2, 8); jitops.rms_norm(x, x[0], 1e-6)\n"
        "torch.ops.jitops.rms_norm(x, x[0], 1e-6, 0)\n"
        "print([name for name in sys.modules if name.endswith(('pytorch.sharding', 'distributed.tensor'))])"
    )
    assert project.run(code, env=shared_cache).stdout.strip() == "[]"
