from jitops.families.rmsnorm.quantised_forms import (
    fused_qk_rmsnorm,
    fused_qk_rmsnorm_group_quant,
    fused_qk_rmsnorm_per_token_quant,
)

__all__ = ["fused_qk_rmsnorm", "fused_qk_rmsnorm_group_quant", "fused_qk_rmsnorm_per_token_quant"]
