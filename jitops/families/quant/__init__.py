"""Quantisation to fp8 and int8."""

PUBLIC = {
    "api": (
        "QuantType",
        "act_mul_and_fp8_group_quant",
        "dynamic_per_tensor_quant",
        "dynamic_per_token_scaled_quant",
        "fp8_dtype",
        "get_hip_quant",
        "get_triton_quant",
        "per_group_quant_hip",
        "per_tensor_quant_hip",
        "per_token_quant_hip",
        "static_per_tensor_quant",
    )
}
