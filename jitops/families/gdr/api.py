"""The gated delta rule's decode step."""

from torch import Tensor

from jitops.families.arguments import given
from jitops.families.gdr import reference
from jitops.families.gdr.modules import kernels
from jitops.loader.table import Table, Value
from jitops.pytorch.op import op

__all__ = ["fused_split_gdr_update"]


@op(
    Table({"HEAD_DIM": Value("head_dim")}, [kernels]),
    name="fused_split_gdr_update",
    export="fused_split_gdr_update",
    mutates=("initial_state_source", "output"),
    fallback=reference.fused_split_gdr_update,
)
def fused_split_gdr_update_out(
    mixed_qkv: Tensor,
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    b_gate: Tensor,
    initial_state_source: Tensor | None,
    initial_state_indices: Tensor | None,
    key_dim: int,
    value_dim: int,
    num_heads_qk: int,
    num_heads_v: int,
    head_dim: int,
    softplus_beta: float,
    softplus_threshold: float,
    scale: float,
    use_qk_l2norm_in_kernel: bool,
    output: Tensor,
) -> None:
    """A torch op cannot return its argument, so this one always takes its output."""


def _new_output(mixed_qkv: Tensor, num_heads_v: int, head_dim: int) -> Tensor:
    shape = given("mixed_qkv", mixed_qkv).shape
    if len(shape) != 3:
        raise ValueError(f"mixed_qkv must have 3 dimensions, but has shape {list(shape)}")
    if num_heads_v <= 0 or head_dim <= 0:
        raise ValueError(f"num_heads_v and head_dim must be positive, and are {num_heads_v} and {head_dim}")
    return mixed_qkv.new_empty((shape[0], shape[2], num_heads_v, head_dim))


def fused_split_gdr_update(
    mixed_qkv: Tensor,
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    b_gate: Tensor,
    initial_state_source: Tensor | None,
    initial_state_indices: Tensor | None,
    key_dim: int,
    value_dim: int,
    num_heads_qk: int,
    num_heads_v: int,
    head_dim: int,
    softplus_beta: float = 1.0,
    softplus_threshold: float = 20.0,
    scale: float = -1.0,
    use_qk_l2norm_in_kernel: bool = True,
    output: Tensor | None = None,
) -> Tensor:
    """Advances each row's state in place by the T steps of mixed_qkv, and returns the [B, T, HV, V] output.

    mixed_qkv is [B, 2 * key_dim + value_dim, T], and the state [N, HV, K / 4, V, 4]. A row whose index is
    negative, past the last slot or the same as an earlier row's starts from zero and stores nothing.
    scale <= 0 means head_dim ** -0.5.
    """
    if output is None:
        output = _new_output(mixed_qkv, num_heads_v, head_dim)
    fused_split_gdr_update_out(
        mixed_qkv,
        A_log,
        a,
        dt_bias,
        b_gate,
        initial_state_source,
        initial_state_indices,
        key_dim,
        value_dim,
        num_heads_qk,
        num_heads_v,
        head_dim,
        softplus_beta,
        softplus_threshold,
        scale,
        use_qk_l2norm_in_kernel,
        output,
    )
    return output
