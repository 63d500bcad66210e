from jitops.families.rmsnorm.into import fused_add_rmsnorm_pad

__all__ = ["fused_add_rmsnorm_pad"]
