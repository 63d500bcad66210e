"""Fused attention, forward and backward."""

PUBLIC = {
    "api": ("flash_attn_backward", "flash_attn_func", "flash_attn_varlen_backward", "flash_attn_varlen_func"),
    "paged.latent_plans": ("get_mla_decode_shape_support", "get_mla_metadata_info_v1", "get_mla_metadata_v1"),
    "paged.unified": ("unified_attention",),
    "mha": ("mha_fwd",),
    "sdpa": ("scaled_dot_product_attention",),
}
