from jitops.base.paths import CSRC
from jitops.families.variants import FLOAT_DTYPES
from jitops.loader.module import Module

ROUNDINGS = ("fp32", "fma")

# One module to the user, in parts that have variants and files of their own.
epilogue_kernels = Module(
    "proj_rope",
    sources=[f"{CSRC}/ops/proj_rope/portable.cpp"],
    code_objects=[f"{CSRC}/ops/proj_rope/portable.cu"],
    variants={"KERNELS": ["portable"], "ROUNDING": ROUNDINGS},
)

hopper_kernels = Module(
    "proj_rope",
    sources=[f"{CSRC}/ops/proj_rope/hopper.cpp"],
    code_objects=[f"{CSRC}/ops/proj_rope/hopper.cu"],
    archs=["sm_90"],
    variants={"KERNELS": ["hopper"], "ROUNDING": ROUNDINGS},
)

mxfp8_kernels = Module(
    "proj_rope",
    sources=[f"{CSRC}/ops/proj_rope/mxfp8/mxfp8.cpp"],
    code_objects=[f"{CSRC}/ops/proj_rope/mxfp8/kernels.cu"],
    variants={"DTYPE": FLOAT_DTYPES},
)
