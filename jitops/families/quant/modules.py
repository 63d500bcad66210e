from jitops.base.paths import CSRC
from jitops.families.variants import CODE_DTYPES, FLOAT_DTYPES
from jitops.loader.module import Module

kernels = Module(
    "quant",
    sources=[f"{CSRC}/ops/quant/quant.cpp"],
    code_objects=[f"{CSRC}/ops/quant/dynamic.cu", f"{CSRC}/ops/quant/per_tensor.cu"],
    variants={"DTYPE": FLOAT_DTYPES, "CODE": CODE_DTYPES},
)
