"""AITER's mla_decode_fwd: multi-head latent attention, in which a value is the first part of its key."""

import torch
from torch import Tensor

from jitops.families.arguments import given
from jitops.families.attention.paged import arguments
from jitops.families.attention.paged.tables import LATENT
from jitops.pytorch.op import op

__all__ = ["mla_decode_fwd"]

_DEFAULT_SCALE = 576**-0.5


@op(LATENT, mutates=["o", "lse"], fallback=arguments.in_torch("mla_decode_into"))
def mla_decode_into(
    o: Tensor,
    lse: Tensor | None,
    q: Tensor,
    kv_buffer: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_lens: Tensor | None,
    q_scale: Tensor | None,
    kv_scale: Tensor | None,
    max_seqlen_q: int,
    page_size: int,
    sm_scale: float,
    causal: bool,
    num_kv_splits: int,
) -> None:
    """The op behind mla_decode_fwd."""


def mla_decode_fwd(
    q: Tensor,
    kv_buffer: Tensor,
    o: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_lens: Tensor | None,
    max_seqlen_q: int,
    page_size: int = 1,
    nhead_kv: int = 1,
    sm_scale: float | None = None,
    logit_cap: float = 0.0,
    num_kv_splits: int | None = None,
    num_kv_splits_indptr: Tensor | None = None,
    work_meta_data: Tensor | None = None,
    work_indptr: Tensor | None = None,
    work_info_set: Tensor | None = None,
    reduce_indptr: Tensor | None = None,
    reduce_final_map: Tensor | None = None,
    reduce_partial_map: Tensor | None = None,
    q_scale: Tensor | None = None,
    kv_scale: Tensor | None = None,
    intra_batch_mode: bool = False,
    return_logits: bool = False,
    return_lse: bool = False,
    g_kv_indptr: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    causal: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Writes to o [T, H, 512] the attention of q [T, H, 576] over kv_buffer [pages, page_size, 1, 576].

    Sequence s has the pages kv_indices[kv_indptr[s] : kv_indptr[s + 1]]. Returns o, and the float32 [T, H]
    LSE or None. The kernels share out the work themselves, so AITER's plan is not read.
    """
    if nhead_kv != 1 or logit_cap > 0 or return_logits or cp_world_size != 1:
        _refuse(nhead_kv, logit_cap, return_logits)
    lse = given("q", q).new_empty(q.shape[:-1], dtype=torch.float32) if return_lse else None
    try:
        mla_decode_into(
            o, lse, q, kv_buffer, qo_indptr, kv_indptr, kv_indices, kv_last_page_lens, q_scale, kv_scale,
            arguments.most_queries(max_seqlen_q), page_size, _DEFAULT_SCALE if sm_scale is None else sm_scale,
            causal, 0 if num_kv_splits is None else num_kv_splits,
        )  # fmt: skip
    except arguments.REFUSALS:
        arguments.blame(q, ("o", o), kv_buffer=kv_buffer)
        raise
    return o, lse


def _refuse(key_heads: int, cap: float, logits: bool) -> None:
    if key_heads != 1:
        raise NotImplementedError("MLA has one key head: nhead_kv must be 1")
    if cap > 0:
        raise NotImplementedError("MLA has no soft cap: logit_cap must be 0")
    if logits:
        raise NotImplementedError("MLA does not return its parts: return_logits must be False")
    raise NotImplementedError("MLA has no round-robin context parallelism: cp_world_size must be 1")
