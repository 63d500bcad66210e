from jitops.module import Module
from jitops.ops.declarations import CODE_DTYPES, FLOAT_DTYPES
from jitops.paths import CSRC

kernels = Module(
    "rmsnorm",
    sources=[f"{CSRC}/rmsnorm/rmsnorm.cpp"],
    code_objects=[f"{CSRC}/rmsnorm/forward.cu", f"{CSRC}/rmsnorm/backward.cu"],
    variants={"DTYPE": FLOAT_DTYPES},
)

# The same module to the user, but with variants and files of its own.
quantising_kernels = Module(
    "rmsnorm",
    sources=[f"{CSRC}/rmsnorm/quantised.cpp"],
    code_objects=[f"{CSRC}/rmsnorm/quantised.cu"],
    variants={"DTYPE": FLOAT_DTYPES, "CODE": CODE_DTYPES},
)
