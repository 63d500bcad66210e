"""Writing new tokens' keys and values to the slots of a paged cache."""

from torch import Tensor

from jitops.families.arguments import given
from jitops.families.kv_cache import reference
from jitops.families.kv_cache.modules import kernels
from jitops.loader.table import Dtype, Table
from jitops.pytorch.op import op

__all__ = ["fused_qk_rope_reshape_and_cache", "reshape_and_cache_flash"]


@op(
    Table({"DTYPE": Dtype("key")}, [kernels]),
    mutates=["key_cache", "value_cache"],
    fallback=reference.reshape_and_cache_flash,
)
def reshape_and_cache_flash(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str = "auto",
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    """Stores key and value, [tokens, heads, d], in caches of [blocks, page, heads, d] and any strides.

    A token's slot is block * page + row. One that is outside the cache, such as -1, writes nothing.
    With a kv_cache_dtype of "fp8" or "fp8_e4m3", the caches get value * (1 / scale), and uint8 caches stand
    for the device's fp8. With "auto" the scales are not read.
    """


@op(
    Table({"DTYPE": Dtype("q")}, [kernels]),
    mutates=["key_cache", "value_cache", "q_out", "k_out", "zeros_out"],
    fallback=reference.rope_and_cache,
)
def rope_and_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    pos: Tensor,
    cos: Tensor,
    sin: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    is_neox: bool,
    flash_layout: bool,
    offs: Tensor | None,
    q_out: Tensor,
    k_out: Tensor,
    zeros_out: Tensor | None,
    upcast_operand: bool,
    writes_all_keys: bool,
) -> None:
    """The op behind fused_qk_rope_reshape_and_cache."""


def fused_qk_rope_reshape_and_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    pos: Tensor,
    cos: Tensor,
    sin: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    is_neox: bool,
    flash_layout: bool,
    apply_scale: bool = True,
    offs: Tensor | None = None,
    q_out: Tensor | None = None,
    k_out: Tensor | None = None,
    output_zeros: bool = True,
    zeros_out: Tensor | None = None,
    upcast_operand: bool = False,
) -> tuple[Tensor, ...]:
    """Rotates q and k by the tables' rows at pos + offs, and stores the rotated k, and v, at their slots.

    Returns (q_out, k_out, key_cache, value_cache), and then zeros like q if output_zeros or zeros_out asks.
    q_out and k_out may be q and k. A given k_out keeps its rows of the tokens that have no slot.
    Tables of q's dtype are applied in that dtype, unless upcast_operand is set; any others in fp32.
    """
    writes_all_keys = k_out is None
    if q_out is None:
        q_out = given("q", q).new_empty(q.shape)
    if k_out is None:
        k_out = given("k", k).new_empty(k.shape)
    if zeros_out is None and output_zeros:
        zeros_out = given("q", q).new_empty(q.shape)
    if not apply_scale:
        k_scale = v_scale = None
    inputs = q, k, v, key_cache, value_cache, slot_mapping, pos, cos, sin, k_scale, v_scale
    rope_and_cache(
        *inputs, is_neox, flash_layout, offs, q_out, k_out, zeros_out, upcast_operand, writes_all_keys
    )
    results = q_out, k_out, key_cache, value_cache
    return results if zeros_out is None else (*results, zeros_out)
