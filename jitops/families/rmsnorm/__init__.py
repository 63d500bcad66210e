"""RMSNorm, alone and fused with quantisation."""

PUBLIC = {
    "api": ("rms_norm", "rmsnorm2d_fwd", "rmsnorm2d_fwd_with_add"),
    "quantised": (
        "fused_rms_fp8_group_quant",
        "rmsnorm2d_fwd_with_add_dynamicquant",
        "rmsnorm2d_fwd_with_dynamicquant",
    ),
}
