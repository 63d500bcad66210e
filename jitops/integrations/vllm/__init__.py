"""A plugin for vLLM. vLLM finds it by its entry point, and it does nothing unless JITOPS_VLLM is set."""

import re

from jitops.base import settings
from jitops.base.errors import Error

_OLDEST, _NEWEST = (0, 32), (0, 35)


def check_version(version: str) -> None:
    found = re.match(r"(\d+)\.(\d+)", version)
    if not (found and _OLDEST <= (int(found[1]), int(found[2])) <= _NEWEST):
        oldest, newest = (".".join(map(str, each)) for each in (_OLDEST, _NEWEST))
        raise Error(
            f"jitops' plugin works with vLLM {oldest} to {newest}, but this is {version}: "
            "install one of those, or unset JITOPS_VLLM"
        )


def register() -> None:
    """vLLM calls this once in each of its processes."""
    if not settings.is_vllm_selected():
        return
    import vllm

    check_version(vllm.__version__)
    from jitops.integrations.vllm import attention, layers

    attention.register()
    layers.register()
