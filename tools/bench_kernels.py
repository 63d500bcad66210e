"""Kernel times of the shipped ops on this GPU, beside the peers that are installed."""

import pkgutil
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import cases
import torch
from figures import Figures, best_peer, parser_for, with_progress
from kernel_timing import Case, microseconds

GROUPS = {
    name: group
    for file in pkgutil.iter_modules(cases.__path__)
    for name, group in import_module(f"cases.{file.name}").GROUPS.items()
}
# Under this many us, overlapping the call before is a part of the time that shows.
SMALL = 100


def row_of(case: Case, times: dict[str, float], *, after_another: bool) -> dict[str, Any]:
    best = best_peer(times)
    return {
        "case": case.name,
        "after another": after_another,
        "us": times,
        "TB/s": case.bytes / times["jitops"] / 1e6,
        "best peer": best,
        "ratio": times["jitops"] / times[best] if best else None,
    }


def rows_of(case: Case) -> Iterator[dict[str, Any]]:
    yield row_of(case, times := microseconds(case), after_another=False)
    if times["jitops"] < SMALL:
        yield row_of(case, microseconds(case, after_another=True), after_another=True)


def line_of(row: dict[str, Any]) -> str:
    name = "  after another library's kernel" if row["after another"] else row["case"]
    ratio = f"{row['ratio']:.2f}" if row["best peer"] else ""
    others = ", ".join(f"{other} {time:.2f}" for other, time in row["us"].items() if other != "jitops")
    return f"{name:52}{row['us']['jitops']:8.2f}{row['TB/s']:6.2f}{ratio:>8}  {others}"


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument(
        "groups", nargs="*", metavar="GROUP", help=f"some of {', '.join(GROUPS)} (default: all)"
    )
    arguments = parser.parse_args()
    groups = arguments.groups or list(GROUPS)
    if unknown := set(groups) - set(GROUPS):
        parser.error(f"no group is called {unknown.pop()}")
    if not torch.cuda.is_available():
        parser.error("this torch finds no GPU")
    figures = Figures.of_torch(arguments.json)
    print(f"{'In us':52}{'jitops':>8}{'TB/s':>6}{'/ best':>8}  peers", flush=True)
    for group in with_progress(groups):
        for case in GROUPS[group]():
            for row in rows_of(case):
                figures.add({"group": group, **row})
                print(line_of(row), flush=True)


if __name__ == "__main__":
    main()
