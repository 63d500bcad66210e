from jitops.base.paths import CSRC
from jitops.families.variants import FLOAT_DTYPES
from jitops.loader.module import Module

ROUNDINGS = ("fp32", "native", "fma")

kernels = Module(
    "rope",
    sources=[f"{CSRC}/ops/rope/rope.cpp"],
    code_objects=[f"{CSRC}/ops/rope/kernels.cu"],
    variants={"DTYPE": FLOAT_DTYPES, "ROUNDING": ROUNDINGS},
)
