"""The functions with which servers plan AITER's MLA. These kernels need no plan, so the plan is empty."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitops import devices
from jitops.families.attention.paged.arguments import CODES, HALVES

__all__ = ["get_mla_decode_shape_support", "get_mla_metadata_info_v1", "get_mla_metadata_v1"]


def get_mla_metadata_info_v1(
    batch_size: int,
    max_seqlen_qo: int,
    num_head_qo: int,
    q_dtype: torch.dtype,
    kv_dtype: torch.dtype,
    is_sparse: bool,
    fast_mode: bool = True,
    num_kv_splits: int = 32,
    intra_batch_mode: bool = False,
    max_split_per_batch: int = -1,
) -> tuple[tuple[int | tuple[int, int], torch.dtype], ...]:
    """The size and dtype of each of a plan's six tensors. They have AITER's ranks, and little else."""
    return (
        (2, torch.uint64),  # work_meta_data
        (1, torch.int32),  # work_indptr
        ((1, 8), torch.int32),  # work_info_set
        (1, torch.int32),  # reduce_indptr
        ((1, 2), torch.int32),  # reduce_final_map
        (1, torch.int32),  # reduce_partial_map
    )


def get_mla_metadata_v1(
    seqlens_qo_indptr: Tensor,
    seqlens_kv_indptr: Tensor,
    kv_last_page_lens: Tensor,
    num_heads_per_head_k: int,
    num_heads_k: int,
    is_causal: bool,
    work_metadata_ptrs: Tensor,
    work_info_set: Tensor,
    work_indptr: Tensor,
    reduce_indptr: Tensor,
    reduce_final_map: Tensor,
    reduce_partial_map: Tensor,
    page_size: int = 1,
    kv_granularity: int = 16,
    max_seqlen_qo: int = -1,
    uni_seqlen_qo: int = -1,
    fast_mode: bool = True,
    topk: int = -1,
    *tuning: Any,
    **named_tuning: Any,
) -> None:
    """Writes nothing, since mla_decode_fwd reads no plan. It refuses one that would change the result."""
    if topk != -1:
        raise NotImplementedError("MLA attends to all the keys that kv_indptr lists: topk must be -1")


class MlaDecodeShapeSupport(NamedTuple):
    arch: str
    supported: bool
    reasons: tuple[str, ...]  # why not
    native: bool = True  # no count of heads needs padding or folding
    fold_factor: int = 1
    seqlen_fold: int = 1


def get_mla_decode_shape_support(
    num_heads: int,
    max_seqlen_qo: int,
    q_dtype: torch.dtype,
    kv_dtype: torch.dtype,
    *,
    arch: str | None = None,
    cp_round_robin: bool = False,
    cp_world_size: int = 1,
    v_head_dim: int = 512,
    **tuning: Any,
) -> MlaDecodeShapeSupport:
    """Whether mla_decode_fwd takes such calls. It takes any number of heads and queries, causal or not."""
    faults = {
        "there must be at least one head": num_heads < 1,
        f"there are no kernels for a q of {q_dtype} and a cache of {kv_dtype}": not (
            (q_dtype in HALVES and kv_dtype in (q_dtype, *CODES))
            or (q_dtype in CODES and kv_dtype is q_dtype)
        ),
        "there is no round-robin context parallelism": cp_round_robin or cp_world_size != 1,
        "values must have 512 features": v_head_dim != 512,
    }
    reasons = tuple(reason for reason, holds in faults.items() if holds)
    arch = arch or devices.named("cuda" if torch.cuda.is_available() else "cpu").arch
    return MlaDecodeShapeSupport(arch, not reasons, reasons, native=not reasons)
