"""Where jitops' own files are, and those of other wheels."""

import os
import sys

PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
# An installed package holds csrc. In a checkout it sits beside the package.
_PACKAGED_CSRC = os.path.join(PACKAGE, "csrc")
CSRC = _PACKAGED_CSRC if os.path.isdir(_PACKAGED_CSRC) else os.path.join(os.path.dirname(PACKAGE), "csrc")
INCLUDE = os.path.join(CSRC, "include")


def is_in_package(path: str | None) -> bool:
    return (path or "").startswith(os.path.join(PACKAGE, ""))


def in_wheels(pattern: str) -> list[str]:
    import glob

    return [path for site in sys.path for path in sorted(glob.glob(os.path.join(glob.escape(site), pattern)))]


def shipped_bundle() -> str | None:
    """The folder that the optional wheel of the shipped ops installs."""
    # As an import would find it, but with one system call for each folder.
    folders = (f"{site or '.'}/jitops_prebuilt" for site in sys.path)
    found = next((folder for folder in folders if os.access(folder, os.F_OK)), None)
    return found and os.path.abspath(found)
