"""RMSNorm, alone and fused with quantisation."""

PUBLIC = {
    "api": ("rms_norm", "rmsnorm2d_fwd", "rmsnorm2d_fwd_with_add"),
    "into": ("add_rmsnorm", "fused_add_rms_norm_cu", "fused_add_rmsnorm_pad", "rms_norm_cu", "rmsnorm"),
    "quantised_forms": (
        "add_rmsnorm_quant",
        "fused_qk_rmsnorm",
        "fused_qk_rmsnorm_group_quant",
        "fused_qk_rmsnorm_per_token_quant",
        "fused_rms_fp8_per_tensor_static_quant",
        "rmsnorm_quant",
    ),
    "quantised": (
        "fused_rms_fp8_group_quant",
        "rmsnorm2d_fwd_with_add_dynamicquant",
        "rmsnorm2d_fwd_with_dynamicquant",
    ),
}
