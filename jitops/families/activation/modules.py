from jitops.base.paths import CSRC
from jitops.families.variants import FLOAT_DTYPES
from jitops.loader.module import Module

# As in AITER, only an fp32 input may have a result of another dtype.
_PAIRS = [*((dtype, dtype) for dtype in FLOAT_DTYPES), ("float32", "bfloat16"), ("float32", "float16")]

kernels = Module(
    "activation",
    sources=[f"{CSRC}/ops/activation/activation.cpp"],
    code_objects=[f"{CSRC}/ops/activation/forward.cu", f"{CSRC}/ops/activation/backward.cu"],
    variants=[{"DTYPE": dtype, "RESULT": result} for dtype, result in _PAIRS],
)
