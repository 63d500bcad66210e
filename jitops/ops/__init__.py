"""The shipped ops, by family. Each family needs torch, and is imported when first used."""

from importlib import import_module
from types import ModuleType

# The names that are also attributes of jitops itself.
FAMILIES = {
    "rmsnorm": ("rms_norm", "rmsnorm2d_fwd", "rmsnorm2d_fwd_with_add"),
}


def __getattr__(name: str) -> ModuleType:
    if name not in FAMILIES:
        raise AttributeError(f"module 'jitops.ops' has no attribute {name!r}")
    return import_module(f"jitops.ops.{name}")
