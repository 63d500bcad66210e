"""The declarations of the shipped modules. They are apart from their ops so that building needs no torch.

Their kernels are code objects: nvcc compiles device code alone in a third of the time, beside the host code.
"""

from jitops.module import Module
from jitops.paths import CSRC

FLOAT_DTYPES = ("bfloat16", "float16", "float32")

rmsnorm = Module(
    "rmsnorm",
    sources=[f"{CSRC}/rmsnorm/rmsnorm.cpp"],
    code_objects=[f"{CSRC}/rmsnorm/forward.cu"],
    variants={"DTYPE": FLOAT_DTYPES},
)
