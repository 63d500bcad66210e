from jitops.module import Module
from jitops.paths import CSRC

kernels = Module(
    "gdr",
    sources=[f"{CSRC}/gdr/gdr.cpp"],
    code_objects=[f"{CSRC}/gdr/update.cu"],
    variants={"HEAD_DIM": (64, 128, 256)},
)
