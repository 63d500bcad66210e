"""What callers of attention's functions call the arguments of its ops, whose schemas have other names."""

import re

_PACKED = {
    "query_offsets": "cu_seqlens_q",
    "key_offsets": "cu_seqlens_k",
    "query_starts": "cu_seqlens_q_padded",
    "key_starts": "cu_seqlens_k_padded",
    "slopes": "alibi_slopes",
    "seed": "dropout_seed",
    "scale": "softmax_scale",
    "left": "window_size",
    "right": "window_size",
    "soft_cap": "logits_soft_cap",
    "dropout": "dropout_p",
    "lse": "softmax_lse",
    "grad_out": "dout",
    "grad_lse": "dlse",
    "grad_q": "dq",
    "grad_k": "dk",
    "grad_v": "dv",
    "grad_bias": "dbias",
}
_BY_NDIM = {3: _PACKED, 4: {**_PACKED, "key_offsets": "cu_seqlens_kv"}}
# Where an op's own checks, or the launcher's, say which argument they mean.
_CULPRIT = re.compile(r"^((?:the op )?attention[\w.]*(?:: cannot write|:|[^:]*, but its) )(\w+)")


def spelled(name: str, ndim: int) -> str:
    """For a call whose q has so many dimensions."""
    return _BY_NDIM[ndim].get(name, name)


def respell(error: Exception, ndim: int) -> None:
    if len(error.args) == 1 and isinstance(message := error.args[0], str):
        error.args = (_CULPRIT.sub(lambda found: found[1] + spelled(found[2], ndim), message),)
