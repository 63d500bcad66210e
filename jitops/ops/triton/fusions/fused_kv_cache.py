from jitops.families.kv_cache.api import fused_qk_rope_reshape_and_cache

__all__ = ["fused_qk_rope_reshape_and_cache"]
