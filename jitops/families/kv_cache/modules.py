from jitops.base.paths import CSRC
from jitops.families.variants import FLOAT_DTYPES
from jitops.loader.module import Module

kernels = Module(
    "kv_cache",
    sources=[f"{CSRC}/ops/kv_cache/write.cpp"],
    code_objects=[f"{CSRC}/ops/kv_cache/write.cu"],
    variants={"DTYPE": FLOAT_DTYPES},
)
merge_kernels = Module(
    "merge_states",
    sources=[f"{CSRC}/ops/kv_cache/merge.cpp"],
    code_objects=[f"{CSRC}/ops/kv_cache/merge.cu"],
    variants={"DTYPE": FLOAT_DTYPES},
)
