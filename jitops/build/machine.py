"""What this process may use of the machine."""

import math
import os
import re
import resource
from collections.abc import Iterator

_CGROUPS = "/sys/fs/cgroup"


def cores() -> int:
    quotas = [_numbers(f"{group}/cpu.max") for group in _cgroups("")]
    quotas += [
        _numbers(f"{group}/cpu.cfs_quota_us") + _numbers(f"{group}/cpu.cfs_period_us")
        for group in _cgroups("cpu")
    ]
    allowed = [math.ceil(quota[0] / quota[1]) for quota in quotas if len(quota) == 2]
    return min([len(os.sched_getaffinity(0)), *allowed])


def free_memory() -> int:
    available = re.search(r"MemAvailable: *(\d+) kB", _text("/proc/meminfo"))
    free = (
        int(available[1]) * 1024 if available else os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    )
    files = [f"{group}/memory.{name}" for group in _cgroups("") for name in ("max", "high")]
    files += [f"{group}/memory.limit_in_bytes" for group in _cgroups("memory")]
    return min([free, *(limit for file in files for limit in _numbers(file))])


def free_descriptors() -> int:
    try:
        in_use = len(os.listdir("/proc/self/fd"))
    except OSError:
        in_use = 0
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] - in_use


def processor() -> list[str]:
    """What -march=native depends on."""
    first = _text("/proc/cpuinfo", 1 << 14).partition("\n\n")[0]
    return re.findall(
        r"^(?:vendor_id|cpu family|model|flags|Features|CPU part|cpu)\s*:.*", first, re.MULTILINE
    )


def _cgroups(controller: str) -> Iterator[str]:
    """The process's cgroup and those above it, any of which may set a limit. Version 2 has no controller."""
    top = os.path.join(_CGROUPS, controller)
    yield top  # in a container, this is the process's own
    for controllers, path in re.findall(r"^\d+:([^:]*):/(.+)", _text("/proc/self/cgroup"), re.MULTILINE):
        while path and controller in controllers.split(","):
            yield os.path.join(top, path)
            path = os.path.dirname(path)


def _numbers(path: str) -> list[int]:
    """Empty for a limit that is not set, which reads as "max" or -1."""
    return [int(word) for word in _text(path).split() if word.isdecimal()]


def _text(path: str, size: int = -1) -> str:
    try:
        with open(path, errors="surrogateescape") as stream:
            return stream.read(size)
    except OSError:
        return ""
