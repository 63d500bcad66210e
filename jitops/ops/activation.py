"""Gated activations, where AITER keeps them."""

from jitops.families.activation.api import gelu_and_mul, gelu_tanh_and_mul, silu_and_mul

__all__ = ["gelu_and_mul", "gelu_tanh_and_mul", "silu_and_mul"]
