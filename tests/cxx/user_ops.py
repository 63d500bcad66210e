"""A user's modules: two behind one table, and one with no ops."""

from pathlib import Path

from torch import Tensor

import jitops
from jitops import table

here = Path(__file__).parent
kinds = jitops.Module("kinds", [here.parent / "data/kinds.cu"])
quick = jitops.Module(
    "which",
    [here / "which.cpp"],
    defines={"QUICK": 1},
    variants={"DTYPE": ["float16"], "WIDTH": [8, 16], "MODE": ["sum"]},
)
general = jitops.Module(
    "which",
    [here / "which.cpp"],
    defines={"QUICK": 0},
    variants=[
        {"DTYPE": "float32", "WIDTH": 16, "MODE": "sum"},
        {"DTYPE": "float32", "WIDTH": 100, "MODE": 7},
        {"DTYPE": "float16", "WIDTH": 32, "MODE": "max"},
        {"DTYPE": "float16", "WIDTH": 8, "MODE": "sum"},
    ],
)
TABLE = table.Table(
    {
        "DTYPE": table.Dtype("x"),
        "other": table.Dtype("y"),
        "WIDTH": table.Size("x", -1, round_up=True),
        "MODE": table.Value("mode", ["sum", "max"]),
        "extras": table.Given(["bias"], ["cap"]),
        "long": table.Longer("y", "x", 0, times=2, least=4),
        "is_max": table.Equals("mode", 1),
        "how": table.Value("how"),
    },
    [
        table.Row(quick, {"extras": False, "long": False}, same=("DTYPE", "other")),
        table.Row(general, {"how": "exact"}),
        table.Row(general, {"is_max": True}),
    ],
)


@jitops.op(TABLE)
def which(x: Tensor, y: Tensor, bias: Tensor | None, mode: int, cap: float = 0.0, how: str = "exact") -> int:
    """A docstring is no place for code: */ \\
    #error this line must stay a comment
    """
