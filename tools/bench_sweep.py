"""Looks for slow corners: attention of seeded random shapes and options, beside the best installed peer.

Each contender is replayed as a graph, at the power that the card sustains. A speed is ours over the peer's.
"""

import random
from typing import Any

import attention_problems
from attention_peers import PEERS
from attention_timing import contenders, own_stream, row_of
from figures import Figures, parser_for, with_progress
from kernel_timing import sustained_microseconds

WORST = 10


def line_of(row: dict[str, Any]) -> str:
    against = f"{row['speed']:5.2f}x {row['best peer']}" if row["best peer"] else "       no peer"
    return f"{row['us']['jitops']:9.1f} us {against:24}{row['case']}"


def worst_of(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted((row for row in rows if row["best peer"]), key=lambda row: row["speed"])[:WORST]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--corners", action="store_true", help="the known hard cases, in place of random ones"
    )
    parser.add_argument("--only", metavar="TEXT", default="", help="the cases with this in their description")
    parser.add_argument("--skip", nargs="*", default=[], choices=list(PEERS), help="FlexAttention takes long")
    parser.add_argument("--eager", action="store_true", help="no graphs, so that the host's time counts too")
    arguments = parser.parse_args()
    chance = random.Random(arguments.seed)
    drawn = [attention_problems.draw(chance) for _ in range(arguments.count)]
    problems = attention_problems.CORNERS if arguments.corners else drawn
    peers = [name for name in PEERS if name not in arguments.skip]
    figures = Figures.of_torch(arguments.json)
    with own_stream():
        for problem in with_progress([problem for problem in problems if arguments.only in str(problem)]):
            runs = contenders(attention_problems.Data(problem, "cuda"), peers)
            figures.add(row := row_of(problem, sustained_microseconds(runs, eager=arguments.eager)))
            print(line_of(row), flush=True)
    print("The worst:", *map(line_of, worst_of(figures.rows)), sep="\n")


if __name__ == "__main__":
    main()
