"""Which of AITER's code objects are embedded, how each is launched, and the modules that hold them."""

import itertools
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from jitops.base.paths import CSRC
from jitops.families.attention.aiter import store
from jitops.loader.module import Module

ARCHS = ("gfx942", "gfx950")
FORWARD, BACKWARD = "attention_aiter", "attention_bwd_aiter"
KIND = "aiter"
CHECKED_COMMIT = "e4048607a535ace3a2b51ded31b1c8c2d45c0879"

# The values of csrc/ops/attention/aiter/objects.h's Mask, which are also those of AITER's tables.
_FULL, _TOP_LEFT, _BOTTOM_RIGHT = range(3)


class CodeObject(NamedTuple):
    family: str  # "fwd" or "bwd"
    chip: str  # gfx942's forward objects have a folder for each chip
    stem: str
    head: int
    mask: int
    packed: bool
    tile: int  # a block's queries in the forward pass, and its keys in the backward
    threads: int
    heads_first: bool = False  # whether a batch's grid has heads along x, and a block only ever one tile

    @property
    def folder(self) -> str:
        return f"fmha_v3_{self.family}"

    @property
    def path(self) -> str:
        """From the arch's folder."""
        return "/".join(filter(None, (self.folder, self.chip, f"{self.stem}.co")))

    @property
    def name(self) -> str:
        return "_".join(filter(None, (self.chip, self.stem)))

    @property
    def symbol(self) -> str:
        return f"_ZN5aiter{len(self.stem) + 5}fmha_{self.stem}E"

    def initialiser(self) -> str:
        """As objects.h's Object."""
        traits = (self.chip == "MI308", self.head, self.mask, self.packed)
        numbers = (*traits, self.tile, self.threads, self.heads_first)
        return f'{{"{self.name}", "{self.symbol}", {", ".join(str(int(number)) for number in numbers)}}}'


class Bundle(NamedTuple):
    """One library, and the objects that it needs."""

    module: Module
    objects: tuple[CodeObject, ...]


def _forward_objects(arch: str) -> list[CodeObject]:
    found, is_cdna3 = [], arch == "gfx942"
    chips = ("MI300", "MI308") if is_cdna3 else ("",)
    for chip, head, causal, packed in itertools.product(chips, (128, 192), (False, True), (False, True)):
        sizes = "128" if head == 128 else "192x128" if is_cdna3 else "192_hd128"
        stem = f"fwd_hd{sizes}_bf16{'_causal' * causal}{'_rtne' * is_cdna3}{'_group' * packed}"
        tile, threads = (256, 512) if head == 128 else (128, 256)
        mask = _BOTTOM_RIGHT if causal else _FULL
        found.append(
            CodeObject("fwd", chip, stem, head, mask, packed, tile, threads, is_cdna3 and head == 192)
        )
    return found


def _backward_objects(arch: str, dtype: str) -> list[CodeObject]:
    """Those that sum grad_q in fp32, and take any lengths."""
    found, is_cdna3 = [], arch == "gfx942"
    element = {"bfloat16": "bf16", "float16": "fp16"}[dtype]
    rounding = "_rtne" * (is_cdna3 and element == "bf16")
    for causal, packed in itertools.product((False, True), repeat=2):
        padding = "pssk" if is_cdna3 and packed else "psskddv"
        stem = f"bwd_hd128_{element}{'_causal' * causal}_a32{rounding}_{padding}{'_group' * packed}"
        mask = _TOP_LEFT if causal else _FULL
        found.append(CodeObject("bwd", "", stem, 128, mask, packed, 192 if is_cdna3 else 256, 256))
    return found


@cache
def bundle(name: str, arch: str, dtype: str, folder: str) -> Bundle:
    is_forward = name == FORWARD
    direction, shared = "forward" if is_forward else "backward", f"{CSRC}/ops/attention"
    objects = _forward_objects(arch) if is_forward else _backward_objects(arch, dtype)
    module = Module(
        name,
        sources=[f"{shared}/{direction}.cpp", f"{shared}/aiter/launch_{direction}.cpp"],
        code_objects=[
            f"{shared}/padding.cu",
            ("glue", f"{shared}/aiter/{direction}_glue.cu"),
            *((found.name, f"{folder}/{found.path}") for found in objects),
        ],
        defines={
            "HEAD_QK": 192 if is_forward else 128,
            "HEAD_V": 128,
            "AITER_OBJECTS": ", ".join(found.initialiser() for found in objects),
        },
        archs=[arch],
        variants={"KERNELS": [KIND], "DTYPE": [dtype]},
    )
    return Bundle(module, tuple(objects))


def bundles(arch: str) -> list[Bundle]:
    """With the objects that `jitops build --aiter-asm` stored last. Without any, they cannot be built."""
    folder = store.newest(arch) or "/the folder of --aiter-asm"
    wanted = ((FORWARD, "bfloat16"), (BACKWARD, "bfloat16"), (BACKWARD, "float16"))
    return [bundle(name, arch, dtype, folder) for name, dtype in wanted]


def require_objects(name: str, arch: str) -> None:
    if name in (FORWARD, BACKWARD) and arch in ARCHS and not store.newest(arch):
        raise ValueError(f"{name} embeds AITER's assembly: pass --aiter-asm DIR to `jitops build`")


def objects_in(manifest: Mapping[str, Any]) -> dict[str, str]:
    """The SHA-256 of each of AITER's files in a cache entry. Most entries have none."""
    if "supplied" in manifest:  # format 1
        return dict(manifest["supplied"])
    if manifest["module"] not in (FORWARD, BACKWARD) or manifest["arch"] not in ARCHS:
        return {}
    paths = {found.name: found.path for each in bundles(manifest["arch"]) for found in each.objects}
    embedded = (text.split("=", 1) for text in manifest["inputs"]["code objects"])
    return {paths[name]: manifest["inputs"]["files"][label] for name, label in embedded if name in paths}
