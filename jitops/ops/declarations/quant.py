from jitops.module import Module
from jitops.ops.declarations import CODE_DTYPES, FLOAT_DTYPES
from jitops.paths import CSRC

kernels = Module(
    "quant",
    sources=[f"{CSRC}/quant/quant.cpp"],
    code_objects=[f"{CSRC}/quant/dynamic.cu", f"{CSRC}/quant/per_tensor.cu"],
    variants={"DTYPE": FLOAT_DTYPES, "CODE": CODE_DTYPES},
)
