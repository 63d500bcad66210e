from jitops.families.attention.paged.unified import unified_attention

__all__ = ["unified_attention"]
