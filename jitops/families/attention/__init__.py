"""Fused attention, forward and backward."""

PUBLIC = {
    "api": ("flash_attn_backward", "flash_attn_func", "flash_attn_varlen_backward", "flash_attn_varlen_func")
}
