"""Where jitops' own files are, and those of other wheels."""

import os
import sys

PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
# An installed package holds csrc. In a checkout it sits beside the package.
_PACKAGED_CSRC = os.path.join(PACKAGE, "csrc")
CSRC = _PACKAGED_CSRC if os.path.isdir(_PACKAGED_CSRC) else os.path.join(os.path.dirname(PACKAGE), "csrc")
INCLUDE = os.path.join(CSRC, "include")


def in_wheels(pattern: str) -> list[str]:
    import glob

    return [path for site in sys.path for path in sorted(glob.glob(os.path.join(glob.escape(site), pattern)))]
