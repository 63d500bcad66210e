"""What a server does around attention: writing the KV cache, and merging partial results."""

PUBLIC = {
    "api": ("fused_qk_rope_reshape_and_cache", "reshape_and_cache_flash"),
    "merge": ("merge_attn_states",),
}
