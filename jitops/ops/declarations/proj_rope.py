from jitops.module import Module
from jitops.ops.declarations import FLOAT_DTYPES
from jitops.paths import CSRC

ROUNDINGS = ("fp32", "fma")

# One module to the user, in parts that have variants and files of their own.
epilogue_kernels = Module(
    "proj_rope",
    sources=[f"{CSRC}/proj_rope/portable.cpp"],
    code_objects=[f"{CSRC}/proj_rope/portable.cu"],
    variants={"KERNELS": ["portable"], "ROUNDING": ROUNDINGS},
)

hopper_kernels = Module(
    "proj_rope",
    sources=[f"{CSRC}/proj_rope/hopper.cpp"],
    code_objects=[f"{CSRC}/proj_rope/hopper.cu"],
    archs=["sm_90"],
    variants={"KERNELS": ["hopper"], "ROUNDING": ROUNDINGS},
)

mxfp8_kernels = Module(
    "proj_rope",
    sources=[f"{CSRC}/mxfp8/mxfp8.cpp"],
    code_objects=[f"{CSRC}/mxfp8/kernels.cu"],
    variants={"DTYPE": FLOAT_DTYPES},
)
