from jitops.families.quant.api import act_mul_and_fp8_group_quant

__all__ = ["act_mul_and_fp8_group_quant"]
