"""The AMD GPUs that HIP would show, from the kernel driver's topology, so that no runtime need start."""

import glob
import os
import re
from typing import NamedTuple

from jitops.base import settings

_NODES = "/sys/class/kfd/kfd/topology/nodes"
_RENDER_DEVICE = "/dev/dri/renderD{}"
# The kernel driver's, and the one through which WSL2 reaches Windows' driver.
_DEVICE_FILES = ("/dev/kfd", "/dev/dxg")


class _Gpu(NamedTuple):
    arch: str
    uuid: str


def has_topology() -> bool:
    """WSL2 has none, nor has a sandbox that hides /sys. There only the runtime knows the GPUs."""
    return os.path.isdir(_NODES)


def has_device_file() -> bool:
    return any(map(os.path.exists, _DEVICE_FILES))


def visible_archs() -> list[str]:
    """In the order of HIP's ordinals."""
    gpus = _accessible()
    # HIP chooses among the GPUs that the layer below it, ROCr, leaves.
    if (text := settings.rocr_visible_devices()) is not None:
        gpus = _select(gpus, [token.strip() for token in text.upper().split(",")], repeat_ends=True)
    if (text := settings.hip_visible_devices()) is not None:
        gpus = _select(gpus, text.upper().split(","), repeat_ends=False)
    return [gpu.arch for gpu in gpus]


def _accessible() -> list[_Gpu]:
    found = []
    # By length first, since node 10 comes after node 9.
    for node in sorted(glob.glob(os.path.join(_NODES, "*")), key=lambda path: (len(path), path)):
        try:
            with open(os.path.join(node, "properties")) as file:
                values = {name: int(value) for name, value in re.findall(r"(\w+) (\d+)", file.read())}
            if not (version := values.get("gfx_target_version")):  # a CPU
                continue
            os.close(os.open(_RENDER_DEVICE.format(values["drm_render_minor"]), os.O_RDWR))
        except OSError:  # a GPU that this container or user may not use
            continue
        major, minor, step = settings.gfx_override() or (
            version // 10000,
            version // 100 % 100,
            version % 100,
        )
        found.append(_Gpu(f"gfx{major}{minor:x}{step:x}", f"GPU-{values.get('unique_id', 0):016X}"))
    return found


def _select(gpus: list[_Gpu], tokens: list[str], *, repeat_ends: bool) -> list[_Gpu]:
    """A token is an index or the start of a UUID. The list ends at the first that names no single GPU."""
    chosen: list[int] = []
    for token in tokens:
        by_uuid = len(token) > len("GPU-")
        named = [
            i for i, gpu in enumerate(gpus) if token == str(i) or (by_uuid and gpu.uuid.startswith(token))
        ]
        if len(named) != 1 or (repeat_ends and named[0] in chosen):
            break
        chosen += named
    return [gpus[i] for i in dict.fromkeys(chosen)]
