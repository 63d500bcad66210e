"""A JIT-compiling GPU op loader for PyTorch. Importing it imports no torch and touches no GPU."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from jitops.base import forking, moved
from jitops.base.errors import BuildError, Error, LaunchError, NotBuiltError, ToolchainError
from jitops.loader.module import Availability, Module, load_inline

if TYPE_CHECKING:  # for editors alone: a family works without a line here
    from jitops import mla as mla
    from jitops import ops as ops
    from jitops.families.activation.api import *  # noqa: F403
    from jitops.families.attention.api import *  # noqa: F403
    from jitops.families.attention.mha import *  # noqa: F403
    from jitops.families.attention.paged.latent_plans import *  # noqa: F403
    from jitops.families.attention.paged.unified import *  # noqa: F403
    from jitops.families.attention.sdpa import *  # noqa: F403
    from jitops.families.gdr.api import *  # noqa: F403
    from jitops.families.kv_cache.api import *  # noqa: F403
    from jitops.families.kv_cache.merge import *  # noqa: F403
    from jitops.families.proj_rope.api import *  # noqa: F403
    from jitops.families.proj_rope.mxfp8 import *  # noqa: F403
    from jitops.families.quant.api import *  # noqa: F403
    from jitops.families.rmsnorm.api import *  # noqa: F403
    from jitops.families.rmsnorm.into import *  # noqa: F403
    from jitops.families.rmsnorm.quantised import *  # noqa: F403
    from jitops.families.rmsnorm.quantised_forms import *  # noqa: F403
    from jitops.families.rope.api import *  # noqa: F403
    from jitops.families.rope.images import *  # noqa: F403
    from jitops.loader import table as table
    from jitops.loader.bundled import load as load
    from jitops.pytorch import dtypes as dtypes
    from jitops.pytorch.kinds import HostTensor as HostTensor
    from jitops.pytorch.op import op as op
    from jitops.pytorch.tuning import tune as tune

__version__ = "0.2.0"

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

# First, since a checkout may have a folder of stale bytecode where a package was.
sys.meta_path.insert(0, moved.Finder())

_SUBPACKAGES = ("devices", "families", "flash_attn", "integrations", "mla", "ops")
_HOMES = {
    "op": "jitops.pytorch.op",
    "HostTensor": "jitops.pytorch.kinds",
    "load": "jitops.loader.bundled",
    "tune": "jitops.pytorch.tuning",
}


def _offer_attention_to_torch() -> None:
    """Lists "jitops" among the flash attentions that a user can activate, if torch is imported."""
    if register := getattr(sys.modules.get("torch.nn.attention"), "register_flash_attention_impl", None):
        register("jitops", register_fn=lambda: import_module("jitops.families.attention.aten").Installation())


_offer_attention_to_torch()


def __getattr__(name: str) -> Any:
    """The ops need torch, so each is imported when first used."""
    with forking.held_off():
        if name in _SUBPACKAGES or moved.has(f"jitops.{name}"):
            return import_module(f"jitops.{name}")
        if name == "table":
            return import_module("jitops.loader.table")
        home = (
            None
            if name.startswith("_")
            else _HOMES.get(name) or import_module("jitops.families").home_of(name)
        )
        if not home:
            raise AttributeError(f"module 'jitops' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(home), name)
    _offer_attention_to_torch()
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES, *import_module("jitops.families").homes()})
