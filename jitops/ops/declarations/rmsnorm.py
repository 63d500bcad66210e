from jitops.module import Module
from jitops.ops.declarations import FLOAT_DTYPES
from jitops.paths import CSRC

kernels = Module(
    "rmsnorm",
    sources=[f"{CSRC}/rmsnorm/rmsnorm.cpp"],
    code_objects=[f"{CSRC}/rmsnorm/forward.cu"],
    variants={"DTYPE": FLOAT_DTYPES},
)
