"""How DTensors may divide attention: by heads or by batch. Each public function is the rule of its op."""

from collections.abc import Iterator, Mapping
from typing import Any

from jitops.pytorch.sharding import Split

# Where each tensor has its batch and its heads, counted from the end.
_DIMS = {
    **dict.fromkeys(("q", "k", "v", "out", "dout", "dq", "dk", "dv"), (-4, -2)),
    **dict.fromkeys(("softmax_lse", "dlse", "dsink"), (-3, -2)),
    **dict.fromkeys(("bias", "dbias"), (-4, -3)),
    **dict.fromkeys(("alibi_slopes", "sink_ptr"), (-2, -1)),
}
_BATCH, _HEADS = range(2)


def _cuts(arguments: Mapping[str, Any]) -> Iterator[tuple[int, Split]]:
    if arguments["dropout_p"]:
        # The mask depends on a head's index in the whole tensor, which a rank's kernel does not know.
        raise NotImplementedError("attention on DTensors has no dropout: dropout_p must be 0")
    is_ragged = any(value is not None for name, value in arguments.items() if name.startswith("cu_seqlens"))
    # These broadcast. One key head serves every rank's queries, unless its gradient is written in place.
    shared = {_BATCH: ("bias",), _HEADS: ("bias",) if "dk" in arguments else ("bias", "k", "v")}
    for axis in (_HEADS,) if is_ragged else (_HEADS, _BATCH):
        cut = {}
        for name, dims in _DIMS.items():
            tensor, dim = arguments.get(name), dims[axis]
            if (
                tensor is not None
                and tensor.ndim >= -dim
                and (tensor.shape[dim] > 1 or name not in shared[axis])
            ):
                cut[name] = dim
        yield axis, cut


def attention(**arguments: Any) -> Iterator[Split]:
    for axis, cut in _cuts(arguments):
        yield {**cut, "return": _DIMS["out"][axis]}


def attention_with_lse(**arguments: Any) -> Iterator[Split]:
    for axis, cut in _cuts(arguments):
        yield {**cut, "return": (_DIMS["out"][axis], _DIMS["softmax_lse"][axis])}


def attention_into(**arguments: Any) -> Iterator[Split]:
    return (cut for _, cut in _cuts(arguments))


attention_backward_into = attention_into
