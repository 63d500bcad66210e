"""The shipped ops, by family. Each family needs torch, and is imported when first used."""

from jitops.lazy import submodules_of

# The names that are also attributes of jitops itself.
FAMILIES = {
    "rmsnorm": ("rms_norm", "rmsnorm2d_fwd", "rmsnorm2d_fwd_with_add"),
    "rmsnorm_quant": (
        "fused_rms_fp8_group_quant",
        "rmsnorm2d_fwd_with_add_dynamicquant",
        "rmsnorm2d_fwd_with_dynamicquant",
    ),
    "quant": (
        "QuantType",
        "act_mul_and_fp8_group_quant",
        "dynamic_per_tensor_quant",
        "dynamic_per_token_scaled_quant",
        "fp8_dtype",
        "get_hip_quant",
        "per_group_quant_hip",
        "per_tensor_quant_hip",
        "per_token_quant_hip",
        "static_per_tensor_quant",
    ),
    "rope": (
        "apply_rotary_pos_emb",
        "rope_2c_bwd",
        "rope_2c_fwd",
        "rope_2c_fwd_inplace",
        "rope_bwd",
        "rope_cached_2c_bwd",
        "rope_cached_2c_fwd",
        "rope_cached_2c_fwd_inplace",
        "rope_cached_bwd",
        "rope_cached_fwd",
        "rope_cached_fwd_inplace",
        "rope_cached_positions_2c_fwd",
        "rope_cached_positions_2c_fwd_inplace",
        "rope_cached_positions_fwd",
        "rope_cached_positions_fwd_inplace",
        "rope_cached_positions_offsets_2c_fwd",
        "rope_cached_positions_offsets_2c_fwd_inplace",
        "rope_cached_positions_offsets_fwd",
        "rope_cached_positions_offsets_fwd_inplace",
        "rope_fwd",
        "rope_fwd_inplace",
        "rope_thd_bwd",
        "rope_thd_fwd",
        "rope_thd_fwd_inplace",
    ),
    "gdr": ("fused_split_gdr_update",),
    "attention": (
        "flash_attn_backward",
        "flash_attn_func",
        "flash_attn_varlen_backward",
        "flash_attn_varlen_func",
    ),
    "mxfp8": ("dequantize_mxfp8", "quantize_mxfp8"),
    "proj_rope": ("gemm_proj_rope_mxfp8", "rope_mxfp8"),
}


__getattr__ = submodules_of(__name__)
