"""The Q up-projection, and the MXFP8 quantisers."""

PUBLIC = {"api": ("gemm_proj_rope_mxfp8", "rope_mxfp8"), "mxfp8": ("dequantize_mxfp8", "quantize_mxfp8")}
