"""Which library a call takes, and what Hopper's host code then allocates and launches. No kernel runs."""

import sys
from pathlib import Path

import pytest
import torch

from jitops import devices
from jitops.base import settings
from jitops.families.attention import modules
from jitops.families.attention.call import Call
from jitops.families.attention.table import BACKWARD, FORWARD, kinds_on, watching

from support import compile_shared
from support.attention_stand_ins import candidates

HERE = Path(__file__).parent
ON_HOPPER = f"""
import sys, torch
sys.path.insert(0, {str(HERE.parent.parent)!r})
from jitops import devices
from jitops.base.errors import Declined
from jitops.families.attention.call import Call
from jitops.families.attention.table import BACKWARD, FORWARD
from support.attention_stand_ins import candidates, exports_arguments

def rows(*shape): return torch.empty(shape, dtype=torch.bfloat16, device="meta")
x, many, very_many = (rows(1, 9, heads, 64) for heads in (2, 101, 401))
offsets = rows(2).int()

def run(export, q, k=None, **options):
    k = q if k is None else k
    call = Call(q, k, k, **options)
    _, module = candidates(BACKWARD if export == "backward" else FORWARD, call, 0)[0]
    try:
        module[export](*exports_arguments(export, call, devices.CUDA, 0))
    except Declined:
        print("declined", end="")
    print(flush=True)
"""
PACKED = "query_offsets=offsets, key_offsets=offsets"
QUERY_BLOCK = 128 * 64 * 4 + 1152 + 128  # grad_q's sums, the statistics and the counts
ROUND = "attention_prepare attention_backward attention_finish"
# A number is the bytes of an allocation.
HOPPERS_WORK = {
    "'forward', x": "attention_forward",
    "'forward', many": "attention_forward",
    "'forward', many, right=0": "attention_forward",
    "'forward', very_many, right=0": "4 attention_reset attention_forward",
    # Fifty parts of each row, with their sums and masses.
    "'forward', x, rows(1, 12800, 2, 64)": f"{50 * 9 * 2 * (64 + 2) * 4} attention_forward attention_merge",
    "'forward', x[:, :8]": "attention_few_rows",
    "'forward', very_many[:, :1], rows(1, 12800, 401, 64), right=0": "attention_few_rows",
    "'forward', x[:, :1], rows(1, 12800, 2, 64)": f"{200 * (64 + 2) * 4} attention_few_rows attention_merge",
    "'forward', x[:, :5], x[:, :, :1]": "attention_forward",
    "'forward', many, key_offsets=offsets": "4 attention_reset attention_forward",
    f"'forward', x[0], {PACKED}": "attention_forward",
    f"'forward', many[0], {PACKED}": "4 fill_padding attention_forward",
    "'forward_without_lse', x": "attention_forward",
    "'forward_without_lse', very_many, right=0": "4 attention_reset attention_forward",
    "'backward', x": f"{2 * QUERY_BLOCK + 256} {ROUND}",
    "'backward', x, x[:, :, :1]": f"{2 * QUERY_BLOCK + 256 + 2 * 9 * 2 * 64 * 2} {ROUND} sum_parts",
    **{
        f"'{export}', {arguments}": "declined"
        for export in ("forward", "backward")
        for arguments in (
            "x, rows(1, 9, 1, 68)[..., :64]",
            f"rows(9, 2, 72)[..., 4:68], {PACKED}",
            *(f"x, scale={scale}" for scale in (0.0, -1.0, 1e-50, 3e38)),
        )
    },
}


def call_of(head_qk, head_v, **options):
    q, v = (torch.empty(1, 9, 1, head, dtype=torch.bfloat16) for head in (head_qk, head_v))
    return Call(q, q, v, **options)


def offered(table, call, index=-1):
    return [
        (kind, int(module.variants[0]["HEAD_QK"]), int(module.variants[0]["HEAD_V"]))
        for kind, module in candidates(table, call, index)
    ]


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [((8, 64), (64, 64)), ((64, 72), (128, 128)), ((136, 8), (192, 128)), ((8, 136), (256, 256))],
)
def test_the_narrowest_variant_is_taken(sizes, expected):
    assert (
        offered(FORWARD, call_of(*sizes)) == offered(BACKWARD, call_of(*sizes)) == [("portable", *expected)]
    )


def test_hopper_comes_first_where_the_table_sees_nothing_against_it(monkeypatch):
    monkeypatch.setattr(devices, "named", lambda name: devices.Device("cpu" if name == "cpu" else "sm_90"))
    both, q = [("hopper", 64, 64), ("portable", 64, 64)], torch.empty(1)
    assert kinds_on("cuda") == ["paged", "hopper", "portable"]
    for table in (FORWARD, BACKWARD):
        assert offered(table, call_of(64, 64, deterministic=True), 0) == both
        for extra in ({"bias": q}, {"slopes": q}, {"soft_cap": 1}, {"dropout": 0.1}):
            assert offered(table, call_of(64, 64, **extra), 0) == both
        with watching("portable"):
            assert offered(table, call_of(64, 64), 0) == both[::-1]
        assert offered(table, call_of(256, 8), 0)[0] == ("hopper", 256, 256)
        assert offered(table, call_of(192, 128, dropout=0.1), 0)[0] == ("hopper", 256, 256)
    assert [offered(table, call_of(80, 80), 0)[0][1] for table in (FORWARD, BACKWARD)] == [96, 128]
    with pytest.raises(ValueError, match="no kernels of the kind 'other'"), watching("other"):
        pass


@pytest.mark.parametrize(
    ("queries", "keys", "options", "splits", "first"),
    [
        (1, 128, {}, 0, "paged"),
        (1, 127, {}, 0, "portable"),
        (100, 800, {"soft_cap": 1.0}, 4, "paged"),
        (101, 800, {}, 0, "portable"),
        (1, 800, {}, 1, "portable"),
        (1, 800, {"dropout": 0.1}, 0, "portable"),
    ],
)
def test_short_queries_over_long_keys_take_the_paged_kernels(queries, keys, options, splits, first):
    q, k = (torch.empty(1, rows, 1, 64, dtype=torch.bfloat16) for rows in (queries, keys))
    kind, module = candidates(FORWARD, Call(q, k, k, **options), -1, splits)[0]
    assert (kind, module.variants[0].get("CACHE", "bfloat16")) == (first, "bfloat16")


def test_hopper_leaves_long_keys_to_the_paged_kernels_only_with_offsets(monkeypatch):
    monkeypatch.setattr(devices, "named", lambda name: devices.Device("sm_90"))
    q, k = (torch.empty(1, rows, 1, 64, dtype=torch.bfloat16) for rows in (1, 800))
    for offsets, expected in ((None, ["hopper", "paged"]), (torch.empty(2), ["paged", "hopper"])):
        (first, one), (second, other), *_ = candidates(FORWARD, Call(q, k, k, key_offsets=offsets), 0)
        assert [first, second] == expected
        assert one.variants[0]["KERNELS"] == other.variants[0]["KERNELS"] == "hopper"


@pytest.mark.skipif(bool(torch.version.hip), reason="an AMD GPU needs them")
def test_other_devices_do_not_declare_aiters_modules(project, monkeypatch):
    monkeypatch.undo()  # back to the shared cache
    code = """
import sys, torch, jitops
q = torch.zeros(1, 1, 1, 64, dtype=torch.bfloat16)
jitops.flash_attn_func(q, q, q)
assert not [name for name in sys.modules if "aiter" in name]
"""
    project.run(command=[sys.executable, "-c", code], env={"JITOPS_CACHE_DIR": settings.cache_dir()})


@pytest.mark.slow
@pytest.mark.toolchain("cuda")
def test_hoppers_host_code_declines_first_and_launches_no_more_than_it_needs(project, tmp_path, monkeypatch):
    monkeypatch.undo()
    compile_shared(HERE / "hopper_driver.c", tmp_path / "libcuda.so.1")
    code = ON_HOPPER + "\n".join(f"run({arguments})" for arguments in HOPPERS_WORK)
    env = {"LD_LIBRARY_PATH": tmp_path, "JITOPS_CACHE_DIR": settings.cache_dir()}
    said = project.run(command=[sys.executable, "-c", code], env=env).stdout.splitlines()
    assert dict(zip(HOPPERS_WORK, map(str.strip, said), strict=True)) == HOPPERS_WORK


@pytest.mark.slow
@pytest.mark.toolchain("cuda")
@pytest.mark.parametrize("head", [128, 256])
def test_all_changes_to_the_scores_fit_hoppers_shared_memory(head):
    """No prebuild compiles these, and the kernels assert their sizes."""
    macros = {"KERNELS": "hopper", "DTYPE": "bfloat16", "HEAD_QK": head, "HEAD_V": head}
    for module in (modules.hopper_changed_forward, modules.hopper_changed_backward):
        library = module.variant(**macros, SOFT_CAP=True, BIAS=True, ALIBI=True, DROPOUT=True).build("sm_90")
        assert b"jitops_object_bias" in library.read_bytes()
