"""Gated activations: the step between an MLP's two matrix products."""

PUBLIC = {"api": ("gated_activation", "gelu_and_mul", "gelu_tanh_and_mul", "silu_and_mul")}
