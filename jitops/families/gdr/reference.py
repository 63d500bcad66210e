"""The gated delta rule's decode step in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor


def _owners(indices: Tensor, slots: int) -> Tensor:
    """Which rows are the first to name a slot that exists."""
    repeated = (indices[:, None] == indices).tril(-1).any(1)
    return (indices >= 0) & (indices < slots) & ~repeated


def _store(source: Tensor, slots: Tensor, owners: Tensor, states: Tensor) -> None:
    """Selecting by a mask would wait for the device, so the other rows repeat a write that is harmless."""
    donors = torch.where(owners, torch.arange(len(owners), device=owners.device), owners.int().argmax())
    source[slots[donors]] = torch.where(owners.any(), states[donors], source[:1])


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
    batch, _, steps = mixed_qkv.shape
    if output is None:
        output = mixed_qkv.new_empty(batch, steps, num_heads_v, head_dim)
    if output.numel() == 0:
        return output
    channels = mixed_qkv.float().transpose(1, 2).split([key_dim, key_dim, value_dim], -1)
    q, k, v = (part.unflatten(-1, (-1, head_dim)) for part in channels)
    if use_qk_l2norm_in_kernel:
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    q, k = (x.repeat_interleave(num_heads_v // num_heads_qk, 2) for x in (q, k))
    z = (a.float() + dt_bias.float()).reshape(batch, steps, num_heads_v, 1, 1)
    softplus = torch.where(
        softplus_beta * z > softplus_threshold, z, F.softplus(softplus_beta * z) / softplus_beta
    )
    decay = torch.exp(-A_log.exp()[:, None, None] * softplus)
    strength = b_gate.float().sigmoid().reshape(batch, steps, num_heads_v, 1)

    state = v.new_zeros(batch, num_heads_v, head_dim, head_dim)
    source, indices = initial_state_source, initial_state_indices
    if source is not None and source.numel():
        if indices is None or not indices.numel():
            if batch > 1:
                raise ValueError(
                    f"initial_state_indices is needed to give each of {batch} rows a state of its own"
                )
            indices = source.new_zeros(1, dtype=torch.int32)
        owners = _owners(indices, len(source))
        slots = torch.where(owners, indices, 0)
        state = torch.where(owners[:, None, None, None], source[slots].transpose(3, 4).flatten(2, 3), state)
    for step in range(steps):
        key = k[:, step, :, :, None]
        state = state * decay[:, step]
        correction = strength[:, step] * (v[:, step] - (state * key).sum(2))
        state = state + key * correction[:, :, None]
        output[:, step] = (state * q[:, step, :, :, None]).sum(2) * (scale if scale > 0 else head_dim**-0.5)
    if source is not None and source.numel():
        _store(source, slots, owners, state.unflatten(2, (-1, 4)).transpose(3, 4))
    return output
