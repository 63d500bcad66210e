"""Merging the results of attention over two sets of keys."""

from torch import Tensor

from jitops.families.kv_cache import reference
from jitops.families.kv_cache.modules import merge_kernels
from jitops.loader.table import Dtype, Table
from jitops.pytorch.op import op

__all__ = ["merge_attn_states"]


@op(
    Table({"DTYPE": Dtype("suffix_output")}, [merge_kernels]),
    mutates=["output", "output_lse"],
    fallback=reference.merge_attn_states,
)
def merge_attn_states(
    output: Tensor,
    prefix_output: Tensor,
    prefix_lse: Tensor,
    suffix_output: Tensor,
    suffix_lse: Tensor,
    output_lse: Tensor | None = None,
    prefill_tokens_with_context: int | None = None,
    output_scale: Tensor | None = None,
) -> None:
    """Writes the attention over both parts' keys, [tokens, heads, d], and its LSE, fp32 [heads, tokens].

    A part whose LSE is infinite has no keys, whatever its values are. Tokens from prefill_tokens_with_context
    on take the suffix alone. The result is divided by output_scale, which an fp8 output needs.
    Either output may be one of the inputs.
    """
