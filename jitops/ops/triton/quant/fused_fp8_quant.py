from jitops.families.rmsnorm.quantised import fused_rms_fp8_group_quant
from jitops.families.rmsnorm.quantised_forms import fused_rms_fp8_per_tensor_static_quant

__all__ = ["fused_rms_fp8_group_quant", "fused_rms_fp8_per_tensor_static_quant"]
