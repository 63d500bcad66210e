"""The arguments that csrc/ops/attention/aiter/arguments.h passes, held against an object's own metadata."""

import itertools
from typing import Any

from jitops.families.attention.aiter import amd_metadata
from jitops.families.attention.aiter.catalogue import CodeObject

SLOT = 16  # bytes from one argument to the next
# In order. A * marks a pointer, and a | parts the names that different archs' objects use.
ARGUMENTS = {
    "fwd": """*R *Q *K *V *LSE scalar seq_len Seqs Ts Hs Bs gqa k_Seqs k_Hs k_Bs msk_opt lse kv_seq_len
        qk_head_dim v_head_dim q_head_num v_Seqs v_Hs v_Bs r_Seqs r_Hs r_Bs *ptr_qseq *ptr_kseq lse_Hs
        *ptr_qseq_padding *ptr_kseq_padding""",
    "bwd": """*dQ *dK *dV *Q *K *V *dO *Lse *D scalar log2e seqlen_q Ts Hs_q BAs_q Seqs_q ratio Hs_k BAs_k
        Seqs_k Seqs_dk seqlen_k head_dim_q head_dim_v|head_dim_k nhead_q Hs_v BAs_v Seqs_v Hs_do BAs_do
        Seqs_do Hs_dk BAs_dk Hs_dv BAs_dv Seqs_dv Hs_lsed *ptr_qseq|ptr_seqstart_q *ptr_kseq|ptr_seqstart_k
        *ptr_qseq_padded|ptr_seqstart_q_padded *ptr_kseq_padded|ptr_seqstart_k_padded max_seq_len_dq mask_x
        mask_y""",
}


def problem(image: bytes, wanted: CodeObject) -> str | None:
    """Why jitops cannot launch this image as that object, if it cannot."""
    try:
        kernel = amd_metadata.kernels(image).get(wanted.symbol)
    except ValueError as error:
        return str(error)
    if kernel is None:
        return f"it has no kernel {wanted.symbol}"
    if (threads := kernel.get(".max_flat_workgroup_size")) != wanted.threads:
        return f"its blocks have {threads} threads, not {wanted.threads}"
    try:
        difference = _difference(kernel, ARGUMENTS[wanted.family].split())
    except (KeyError, TypeError, AttributeError):
        return "its metadata does not describe its arguments"
    return difference and f"its argument layout is unknown: {difference}"


def _described(argument: dict[str, Any]) -> str:
    return f"{argument.get('.name', 'an unnamed argument')} at byte {argument['.offset']}"


def _difference(kernel: dict[str, Any], expected: list[str]) -> str | None:
    arguments = kernel[".args"]
    sizes = {argument[".offset"]: argument[".size"] for argument in arguments}
    named = [argument for argument in arguments if argument.get(".name") != "pad"]
    for index, (argument, text) in enumerate(itertools.zip_longest(named, expected)):
        if text is None:
            return f"it also takes {_described(argument)}"
        names, offset, size = text.lstrip("*").split("|"), index * SLOT, 8 if text.startswith("*") else 4
        if not argument:
            return f"it lacks {names[0]}"
        if argument.get(".name") not in names or argument[".offset"] != offset:
            return f"it takes {_described(argument)}, where jitops passes {names[0]} at byte {offset}"
        # Some objects call a pointer's upper half padding, which the runtime copies all the same.
        if argument[".size"] != size and (size, argument[".size"], sizes.get(offset + 4)) != (8, 4, 4):
            return f"its {names[0]} has {argument['.size']} bytes, not {size}"
    if (total := kernel[".kernarg_segment_size"]) != len(expected) * SLOT:
        return f"its arguments take {total} bytes, not {len(expected) * SLOT}"
    return None
