"""The shipped modules, each a file's `kernels`. Apart from their ops, so that building needs no torch.

Their kernels are code objects: nvcc compiles device code alone in a third of the time, beside the host code.
"""

FLOAT_DTYPES = ("bfloat16", "float16", "float32")
