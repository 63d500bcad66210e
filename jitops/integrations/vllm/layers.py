"""vLLM's norms, RoPE and gated activations on jitops' kernels.

They share a file because vLLM keys its compiled graphs by the text of the file that has the norms.
"""

from typing import Any

import torch
from torch import Tensor
from vllm import ir
from vllm.model_executor.custom_op import CustomOp, op_registry_oot
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.platforms import current_platform

from jitops.families.activation.api import gated_activation
from jitops.families.rmsnorm import api as norms
from jitops.families.rope import api as rope

_PROVIDER = "jitops"

# vLLM compares the signatures of these four with those of its own norms.


def _serves_norm(x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None) -> bool:
    return weight is not None and weight.ndim == 1 and variance_size is None


def _serves_add_norm(
    x: Tensor, x_residual: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> bool:
    is_alike = x.dtype == x_residual.dtype and x.ndim == x_residual.ndim
    return is_alike and _serves_norm(x, weight, epsilon, variance_size)


def _norm(x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None) -> Tensor:
    assert weight is not None
    return norms.rms_norm(x, weight, epsilon)


def _add_norm(
    x: Tensor, x_residual: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> tuple[Tensor, Tensor]:
    assert weight is not None
    out, total = x.new_empty(x.shape), x.new_empty(x.shape)
    norms.rmsnorm2d_fwd_with_add(out, x, x_residual, total, weight, epsilon)
    return out, total


def _rotate(
    self: Any, positions: Tensor, query: Tensor, key: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """In place, as vLLM's own kernel is, but for a compiled graph, in which that would cost a copy."""
    positions = positions.reshape(-1, 1)
    cos, sin = self._match_cos_sin_cache_dtype(query)[:, None, None].chunk(2, dim=-1)
    lookup = cos, sin, positions, 0 if self.is_neox_style else 1, True, False
    q = query.view(positions.shape[0], 1, -1, self.head_size)
    if key is None:
        if torch.compiler.is_compiling():
            return rope.rope_cached_positions_fwd(q, *lookup).view(query.shape), None
        rope.rope_cached_positions_fwd_inplace(q, *lookup)
        return query, None
    k = key.view(positions.shape[0], 1, -1, self.head_size)
    if torch.compiler.is_compiling():
        q, k = rope.rope_cached_positions_2c_fwd(q, k, *lookup)
        return q.view(query.shape), k.view(key.shape)
    rope.rope_cached_positions_2c_fwd_inplace(q, k, *lookup)
    return query, key


def _silu(self: Any, x: Tensor) -> Tensor:
    return gated_activation(x)


def _gelu(self: Any, x: Tensor) -> Tensor:
    return gated_activation(x, activation="gelu_tanh" if self.approximate == "tanh" else "gelu")


def _replace(layer: Any, forward: Any) -> None:
    """Another plugin's replacement stays."""
    if layer.__name__ not in op_registry_oot:
        ours = type(f"Jitops{layer.__name__}", (layer,), {"forward": forward, "__module__": __name__})
        CustomOp.register_oot(ours, name=layer.__name__)
        ours.name = layer.name  # type: ignore[attr-defined]  # which vLLM's settings know it by
        globals()[ours.__name__] = ours  # for pickle


def register() -> None:
    ir.ops.rms_norm.register_impl(_PROVIDER, supports_args=_serves_norm)(_norm)
    ir.ops.fused_add_rms_norm.register_impl(_PROVIDER, supports_args=_serves_add_norm)(_add_norm)
    stock = current_platform.get_default_ir_op_priority

    # This also gives the compiled graphs another key than stock vLLM's.
    def ours_first(vllm_config: Any) -> Any:
        priority = stock(vllm_config)
        priority.rms_norm = [_PROVIDER, *priority.rms_norm]
        priority.fused_add_rms_norm = [_PROVIDER, *priority.fused_add_rms_norm]
        return priority

    current_platform.get_default_ir_op_priority = ours_first
    _replace(SiluAndMul, _silu)
    _replace(GeluAndMul, _gelu)
    for layer in (RotaryEmbedding, *RotaryEmbedding.__subclasses__()):
        # Llama 3's, YaRN and the like differ only in their tables.
        if all(
            getattr(layer, name) is getattr(RotaryEmbedding, name) for name in ("forward", "forward_native")
        ):
            _replace(layer, _rotate)
