from jitops.base.paths import CSRC
from jitops.loader.module import Module

kernels = Module(
    "gdr",
    sources=[f"{CSRC}/ops/gdr/gdr.cpp"],
    code_objects=[f"{CSRC}/ops/gdr/update.cu"],
    variants={"HEAD_DIM": (64, 128, 256)},
)
