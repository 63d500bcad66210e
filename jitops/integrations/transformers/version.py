"""transformers, if it is a version whose masks and formulas this integration knows."""

import re

__all__ = ["transformers"]

_OLDEST, _NEWEST = (5, 17), (5, 27)
_NEEDS = "jitops.integrations.transformers works with transformers {}.{} to {}.{}".format(*_OLDEST, *_NEWEST)

try:
    import transformers
except ImportError as error:
    raise ImportError(f"{_NEEDS}, and cannot import any: {error}") from error

if not _OLDEST <= tuple(map(int, re.findall(r"\d+", transformers.__version__)[:2])) <= _NEWEST:
    raise ImportError(f"{_NEEDS}, not with {transformers.__version__}")
