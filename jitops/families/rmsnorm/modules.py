from functools import partial
from itertools import permutations

from jitops.base.paths import CSRC
from jitops.families.variants import CODE_DTYPES, FLOAT_DTYPES
from jitops.loader.declaration import Variants
from jitops.loader.module import Module


def _part(source: str, code_objects: list[str], variants: Variants) -> Module:
    folder = f"{CSRC}/ops/rmsnorm"
    return Module(
        "rmsnorm",
        sources=[f"{folder}/{source}"],
        code_objects=[f"{folder}/{name}" for name in code_objects],
        variants=variants,
    )


_plain = partial(_part, "rmsnorm.cpp", ["forward.cu", "unaligned.cu", "unaligned_add.cu", "reread.cu"])
_backward = partial(_part, "gradients.cpp", ["backward.cu"])
_quantising = partial(_part, "quantised.cpp", ["quantised.cu"])
_MIXED = [{"DTYPE": rows, "WEIGHT": weight} for rows, weight in permutations(FLOAT_DTYPES, 2)]

# One module to the user, in parts that have variants of their own. Without WEIGHT, the weight is of DTYPE.
kernels = _plain({"DTYPE": FLOAT_DTYPES})
mixed_kernels = _plain(_MIXED)
# No source reads DIRECTION. Bundles and records know a library only by its module's name and its variant.
backward_kernels = _backward({"DIRECTION": ["backward"], "DTYPE": FLOAT_DTYPES})
mixed_backward_kernels = _backward([{"DIRECTION": "backward", **dtypes} for dtypes in _MIXED])
quantising_kernels = _quantising({"DTYPE": FLOAT_DTYPES, "CODE": CODE_DTYPES})
mixed_quantising_kernels = _quantising(
    {"DTYPE": ["bfloat16", "float16"], "CODE": CODE_DTYPES, "WEIGHT": ["float32"]}
)
