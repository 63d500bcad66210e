from functools import partial

import torch
import torch.nn.functional as F
from kernel_timing import Case
from torch import Tensor

import jitops
from cases import DENSE, ODD_SHAPES, ODD_STRIDE, OFF_BY_ONE, Placement, compiled, over

SHAPES = [(1, 8192), (128, 8192), (4096, 4096), (32768, 8192)]


def quantised(values: Tensor, group: int) -> tuple[Tensor, Tensor]:
    dtype = jitops.fp8_dtype()
    largest = torch.finfo(dtype).max
    groups = values.unflatten(-1, (-1, group))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / largest
    return (groups * (1 / scales)).clamp(-largest, largest).to(dtype).flatten(-2), scales.squeeze(-1)


def plain(rows: int, width: int, group: int, placement: Placement = DENSE) -> Case:
    contenders = {
        "jitops": lambda x: jitops.per_group_quant_hip(x, quant_dtype=jitops.fp8_dtype(), group_size=group),
        "torch.compile": compiled(lambda x: quantised(x.float(), group)),
    }
    name = f"{'per-token' if group == width else 'group'} fp8 {rows}x{width}{placement}"
    return Case(
        name,
        rows * (width * 3 + width // group * 4),
        partial(placement.activations, 1, rows, width),
        contenders,
    )


def activated(rows: int, width: int, placement: Placement = DENSE) -> Case:
    contenders = {
        "jitops": lambda x: jitops.act_mul_and_fp8_group_quant(x, "silu", 128),
        "torch.compile": compiled(
            lambda x: quantised(F.silu(x[:, :width].float()) * x[:, width:].float(), 128)
        ),
    }
    moved = rows * (width * 5 + width // 32)
    return Case(
        f"silu-mul + group fp8 {rows}x{width}{placement}",
        moved,
        partial(placement.activations, 1, rows, 2 * width),
        contenders,
    )


GROUPS = {
    "quant": over([(*shape, 128) for shape in SHAPES] + [(4096, 4096, 4096)], plain),
    "act_quant": over(SHAPES, activated),
    "odd_quant": over(
        [(*shape, shape[1]) for shape in ODD_SHAPES]
        + [(4096, 4096, 128, placement) for placement in (OFF_BY_ONE, ODD_STRIDE)],
        plain,
    ),
    "odd_act_quant": over([(4096, 4096, OFF_BY_ONE)], activated),
}
