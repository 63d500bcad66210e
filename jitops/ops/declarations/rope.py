from jitops.module import Module
from jitops.ops.declarations import FLOAT_DTYPES
from jitops.paths import CSRC

ROUNDINGS = ("fp32", "native", "fma")

kernels = Module(
    "rope",
    sources=[f"{CSRC}/rope/rope.cpp"],
    code_objects=[f"{CSRC}/rope/kernels.cu"],
    variants={"DTYPE": FLOAT_DTYPES, "ROUNDING": ROUNDINGS},
)
