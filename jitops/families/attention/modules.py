import itertools
import os
from collections.abc import Mapping, Sequence

from jitops.base.paths import CSRC
from jitops.loader.module import Module

DTYPES = ("bfloat16", "float16")
# The sizes of q and k's heads and of v's, from narrow to wide.
HEAD_SIZES = ((64, 64), (128, 128), (192, 128), (256, 256))

_MODULE_NAMES = {"forward": "attention", "backward": "attention_bwd"}
# Pairing floats for packed instructions makes clang copy MFMA's sums to other registers and back.
_FLAGS = {"hip": ["-fno-slp-vectorize"]}


def padded_sizes(head_qk: int, head_v: int) -> tuple[int, int]:
    """The narrowest variant's head sizes that hold these."""
    for sizes in HEAD_SIZES:
        if 0 < head_qk <= sizes[0] and 0 < head_v <= sizes[1]:
            return sizes
    raise ValueError(
        f"head sizes must be from 1 to {HEAD_SIZES[-1][0]}, but q's is {head_qk} and v's is {head_v}"
    )


def _variants(
    kind: str, head_sizes: Sequence[tuple[int, int]], choices: Sequence[Mapping[str, object]] = ({},)
) -> list[dict[str, object]]:
    return [
        {"KERNELS": kind, "DTYPE": dtype, "HEAD_QK": head_qk, "HEAD_V": head_v, **choice}
        for dtype in DTYPES
        for head_qk, head_v in head_sizes
        for choice in choices
    ]


def _module(
    kind: str,
    direction: str,
    code_objects: Sequence[str],
    head_sizes: Sequence[tuple[int, int]] = HEAD_SIZES,
    changes: Sequence[Mapping[str, bool]] = ({},),
) -> Module:
    """The shared export, with the launcher and the kernels in one kind's folder."""
    shared = f"{CSRC}/ops/attention"
    single = [choice for choice in changes if sum(choice.values()) <= 1]
    return Module(
        _MODULE_NAMES[direction],
        sources=[f"{shared}/{direction}.cpp", f"{shared}/{kind}/launch_{direction}.cpp"],
        code_objects=[f"{shared}/padding.cu", *(f"{shared}/{kind}/{name}" for name in code_objects)],
        flags=_FLAGS,
        archs=["sm_90" if kind == "hopper" else "all"],
        variants=_variants(kind, head_sizes, changes),
        prebuild=_variants(kind, head_sizes, single) if len(single) < len(changes) else None,
    )


# Hopper's kernels are compiled for each choice of changes to the scores. Those of one change are prebuilt.
_CHANGES = [
    dict(zip(("SOFT_CAP", "BIAS", "ALIBI", "DROPOUT"), choice, strict=True))
    for choice in itertools.product((False, True), repeat=4)
    if any(choice)
]
# Heads of 192 leave them neither the registers nor the shared memory.
_SQUARE_SIZES = [sizes for sizes in HEAD_SIZES if sizes[0] == sizes[1]]
_BETWEEN = (96, 96)  # for the forward
_HOPPER_FORWARD, _HOPPER_BACKWARD = ["forward.cu", "forward_merge.cu"], ["backward.cu", "backward_rows.cu"]

hopper_forward = _module(
    "hopper", "forward", [*_HOPPER_FORWARD, "few_rows.cu"], sorted([*HEAD_SIZES, _BETWEEN])
)
hopper_backward = _module("hopper", "backward", _HOPPER_BACKWARD)
hopper_changed_forward = _module(
    "hopper", "forward", [*_HOPPER_FORWARD, "bias.cu"], sorted([*_SQUARE_SIZES, _BETWEEN]), _CHANGES
)
hopper_changed_backward = _module(
    "hopper", "backward", [*_HOPPER_BACKWARD, "bias.cu"], _SQUARE_SIZES, _CHANGES
)
portable_forward = _module("portable", "forward", ["forward.cu"])
portable_backward = _module("portable", "backward", ["grad_queries.cu", "grad_keys.cu", "fused.cu"])


def _paged_module(
    name: str,
    kind: str,
    sources: Sequence[str],
    code_objects: Sequence[str],
    head_sizes: Sequence[tuple[int, int]],
    more_variants: Sequence[Mapping[str, object]] = ({},),
) -> Module:
    """Attention over a cache. Of the variants for one dtype and head size, a 16-bit cache's come first."""
    paged = f"{CSRC}/ops/attention/paged"
    codes = ["float8_e4m3fn"] if kind == "hopper" else ["float8_e4m3fn", "float8_e4m3fnuz"]
    return Module(
        name,
        sources=[os.path.normpath(f"{paged}/{file}") for file in (*sources, f"{kind}/launch.cpp")],
        code_objects=[
            os.path.normpath(f"{paged}/{file}")
            for file in (*code_objects, "merge.cu", "copy_rows.cu", "../padding.cu")
        ],
        flags=_FLAGS,
        archs=["sm_90" if kind == "hopper" else "all"],
        variants=[
            {"KERNELS": kind, "DTYPE": dtype, "CACHE": cache, "HEAD_QK": head_qk, "HEAD_V": head_v, **more}
            for dtype in DTYPES
            for cache in (dtype, *codes)
            for head_qk, head_v in head_sizes
            for more in more_variants
        ],
    )


_PAGED_EXPORTS = ("exports.cpp", "../forward.cpp", "launch_forward.cpp")
_LATENT_SIZES = ((576, 512),)
hopper_paged = _paged_module(
    "paged_attention",
    "hopper",
    _PAGED_EXPORTS,
    ["hopper/prefill.cu", "decode.cu", "list.cu"],
    HEAD_SIZES,
    [{"EXTRAS": False}, {"EXTRAS": True}],  # a soft cap or ALiBi
)
portable_paged = _paged_module(
    "paged_attention", "portable", _PAGED_EXPORTS, ["portable/prefill.cu", "decode.cu", "list.cu"], HEAD_SIZES
)
hopper_latent = _paged_module("mla", "hopper", ["latent.cpp"], ["hopper/latent.cu"], _LATENT_SIZES)
portable_latent = _paged_module(
    "mla", "portable", ["latent.cpp"], ["portable/wide_decode.cu", "decode.cu"], _LATENT_SIZES
)
