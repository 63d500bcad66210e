from itertools import permutations

from jitops.base.paths import CSRC
from jitops.families.variants import CODE_DTYPES, FLOAT_DTYPES
from jitops.loader.declaration import Variants
from jitops.loader.module import Module


def _plain(variants: Variants) -> Module:
    return Module(
        "rmsnorm",
        sources=[f"{CSRC}/ops/rmsnorm/rmsnorm.cpp"],
        code_objects=[f"{CSRC}/ops/rmsnorm/forward.cu", f"{CSRC}/ops/rmsnorm/unaligned.cu"],
        variants=variants,
    )


def _backward(variants: Variants) -> Module:
    return Module(
        "rmsnorm",
        sources=[f"{CSRC}/ops/rmsnorm/gradients.cpp"],
        code_objects=[f"{CSRC}/ops/rmsnorm/backward.cu"],
        variants=variants,
    )


def _quantising(variants: Variants) -> Module:
    return Module(
        "rmsnorm",
        sources=[f"{CSRC}/ops/rmsnorm/quantised.cpp"],
        code_objects=[f"{CSRC}/ops/rmsnorm/quantised.cu"],
        variants=variants,
    )


_MIXED = [{"DTYPE": rows, "WEIGHT": weight} for rows, weight in permutations(FLOAT_DTYPES, 2)]

# One module to the user, in parts that have variants of their own. Without WEIGHT, the weight is of DTYPE.
kernels = _plain({"DTYPE": FLOAT_DTYPES})
mixed_kernels = _plain(_MIXED)
backward_kernels = _backward({"DTYPE": FLOAT_DTYPES})
mixed_backward_kernels = _backward(_MIXED)
quantising_kernels = _quantising({"DTYPE": FLOAT_DTYPES, "CODE": CODE_DTYPES})
mixed_quantising_kernels = _quantising(
    {"DTYPE": ["bfloat16", "float16"], "CODE": CODE_DTYPES, "WEIGHT": ["float32"]}
)
