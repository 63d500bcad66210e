from functools import partial
from importlib import import_module, util

import torch
from kernel_timing import Case
from torch import Tensor

from cases import Function, normal, over
from jitops.families.gdr.api import fused_split_gdr_update

KEY_HEADS, HEADS = 16, 32


def decode(batch: int, head_dim: int = 128, steps: int = 1, shuffled: bool = False) -> Case:
    key_dim, value_dim = KEY_HEADS * head_dim, HEADS * head_dim
    a_log, dt_bias = normal(HEADS, dtype=torch.float32), normal(HEADS)

    def make_inputs() -> tuple[Tensor, ...]:
        """fla takes q, k and v already split, and has no indices: its states are always in row order."""
        return (
            normal(batch, HEADS, head_dim, head_dim, dtype=torch.float32),
            normal(batch * steps, HEADS),
            normal(batch * steps, HEADS),
            normal(batch, steps, 2 * key_dim + value_dim).transpose(1, 2),
            (torch.randperm if shuffled else torch.arange)(batch, device="cuda", dtype=torch.int32),
            *(normal(batch, steps, heads, head_dim) for heads in (KEY_HEADS, KEY_HEADS, HEADS)),
        )

    def ours(state: Tensor, a: Tensor, b: Tensor, qkv: Tensor, indices: Tensor, *_: Tensor) -> Tensor:
        state = state.view(batch, HEADS, head_dim // 4, head_dim, 4)
        return fused_split_gdr_update(
            qkv, a_log, a, dt_bias, b, state, indices, key_dim, value_dim, KEY_HEADS, HEADS, head_dim
        )

    def fla(state: Tensor, a: Tensor, b: Tensor, *inputs: Tensor, v_first: bool) -> object:
        return import_module("fla.ops.gated_delta_rule.fused_recurrent").fused_recurrent_gated_delta_rule_fwd(
            *inputs[-3:],
            g=a.view(batch, steps, HEADS),
            beta=b.view(batch, steps, HEADS),
            A_log=a_log,
            dt_bias=dt_bias,
            scale=head_dim**-0.5,
            initial_state=state,
            inplace_final_state=True,
            use_qk_l2norm_in_kernel=True,
            use_beta_sigmoid_in_kernel=True,
            state_v_first=v_first,
        )

    contenders: dict[str, Function] = {"jitops": ours}
    if util.find_spec("fla"):
        contenders |= {"fla": partial(fla, v_first=False), "fla, V first": partial(fla, v_first=True)}
    else:
        contenders["scaling the state alone"] = lambda state, *_: state.mul_(0.5)
    moved = batch * (HEADS * head_dim**2 * 8 + steps * (key_dim + value_dim + HEADS) * 4)
    name = f"gdr B={batch} K={head_dim} T={steps}" + (" shuffled" if shuffled else "")
    return Case(name, moved, make_inputs, contenders)


GROUPS = {
    "gdr": over([(1,), (64,), (256,)], decode),
    "gdr_shapes": over([(8,), (64, 64), (64, 256), (64, 128, 4), (256, 128, 1, True)], decode),
}
