"""The oldest versions that jitops supports. An older one is reported, but is never refused for its age."""

import re

OLDEST = {"torch": (2, 6), "gcc": (8, 5), "nvcc": (12, 0), "ROCm": (6, 4)}


def shortfall(tool: str, version: str) -> str | None:
    """A sentence, if that version of the tool is too old."""
    numbers = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if not numbers or numbers >= OLDEST[tool]:
        return None
    return (
        f"{tool} {version} is older than {'.'.join(map(str, OLDEST[tool]))}, the oldest that jitops supports"
    )
