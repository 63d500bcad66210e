from jitops.families.rmsnorm.quantised import fused_rms_fp8_group_quant

__all__ = ["fused_rms_fp8_group_quant"]
