"""The shipped modules, a file to a family. They are apart from their ops so that building needs no torch.

Their kernels are code objects: nvcc compiles device code alone in a third of the time, beside the host code.
"""

FLOAT_DTYPES = ("bfloat16", "float16", "float32")
CODE_DTYPES = ("float8_e4m3fn", "float8_e4m3fnuz", "int8")
