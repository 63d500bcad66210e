from jitops.families.kv_cache.api import reshape_and_cache_flash

__all__ = ["reshape_and_cache_flash"]
