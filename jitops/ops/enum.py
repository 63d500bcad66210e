from jitops.families.quant.api import QuantType

__all__ = ["QuantType"]
