"""A JIT-compiling GPU op loader for PyTorch. Importing it imports no torch and touches no GPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from jitops import forking, ops
from jitops.errors import BuildError, Error, LaunchError, NotBuiltError, ToolchainError
from jitops.module import Availability, Module, load_inline

if TYPE_CHECKING:
    from jitops import dtypes as dtypes
    from jitops.ops.attention import *  # noqa: F403
    from jitops.ops.gdr import *  # noqa: F403
    from jitops.ops.mxfp8 import *  # noqa: F403
    from jitops.ops.proj_rope import *  # noqa: F403
    from jitops.ops.quant import *  # noqa: F403
    from jitops.ops.rmsnorm import *  # noqa: F403
    from jitops.ops.rmsnorm_quant import *  # noqa: F403
    from jitops.ops.rope import *  # noqa: F403
    from jitops.torch_op import op as op

__version__ = "0.1.0"

__all__ = [
    "Availability",
    "BuildError",
    "Error",
    "LaunchError",
    "Module",
    "NotBuiltError",
    "ToolchainError",
    "load_inline",
]

# These need torch, so each is imported when first used.
_HOMES = {
    "op": "jitops.torch_op",
    **{name: f"jitops.ops.{family}" for family, names in ops.FAMILIES.items() for name in names},
}


def __getattr__(name: str) -> Any:
    if name != "dtypes" and name not in _HOMES:
        raise AttributeError(f"module 'jitops' has no attribute {name!r}")
    with forking.held_off():
        if name == "dtypes":
            return import_module("jitops.dtypes")
        value = globals()[name] = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
