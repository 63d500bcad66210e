"""Looks for slow corners: attention of seeded random shapes and options, beside the best installed peer.

Each contender is replayed as a graph, at the power that the card sustains. A speed is ours over the peer's.
"""

import argparse
import json
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attention_peers
import attention_problems
import torch
from attention_peers import Attend
from attention_problems import Data, Problem
from kernel_timing import sustained_microseconds
from torch import Tensor

WORST = 10
# Of a result's norm. Rounding stays far below it, and a peer that computes something else far above.
DISAGREEMENT = 0.03


def prepare(attend: Attend, data: Data) -> tuple[Tensor, Callable[[], object]]:
    """The forward's result, and the work to time."""
    out = attend(*data.qkv)
    if not data.problem.backward:
        return out, lambda: attend(*data.qkv)
    grad_out = torch.randn_like(out)

    def backward() -> object:
        return torch.autograd.grad(out, data.qkv, grad_out, retain_graph=True)

    backward()
    return out.detach(), backward


def contenders(data: Data) -> dict[str, Callable[[], object]]:
    expected, run = prepare(attention_peers.ours(data), data)
    runs = {"jitops": run}
    for name, peer in attention_peers.PEERS.items():
        try:
            if not (attend := peer(data)):
                continue
            out, run = prepare(attend, data)
        except Exception as error:  # it has no kernel for this shape or this GPU
            print(f"  {name} is left out: {error!r:.120}", file=sys.stderr)
            continue
        if data.problem.dropout or (out - expected).float().norm() <= DISAGREEMENT * expected.float().norm():
            runs[name] = run
        else:
            print(f"  {name} is left out: ITS RESULT DIFFERS FROM OURS", file=sys.stderr)
    return runs


def row_of(problem: Problem, times: dict[str, float]) -> dict[str, Any]:
    peers = {name: time for name, time in times.items() if name != "jitops"}
    best = min(peers, key=peers.__getitem__, default=None)
    return {
        "case": str(problem),
        "us": times,
        "best peer": best,
        "speed": best and peers[best] / times["jitops"],
    }


def line_of(row: dict[str, Any]) -> str:
    against = f"{row['speed']:5.2f}x {row['best peer']}" if row["best peer"] else "       no peer"
    return f"{row['us']['jitops']:9.1f} us {against:24}{row['case']}"


def worst_of(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted((row for row in rows if row["best peer"]), key=lambda row: row["speed"])[:WORST]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--corners", action="store_true", help="the known hard cases, in place of random ones"
    )
    parser.add_argument("--only", metavar="TEXT", default="", help="the cases with this in their description")
    parser.add_argument("--json", metavar="FILE", type=Path, help="write every time there, after each case")
    arguments = parser.parse_args()
    chance = random.Random(arguments.seed)
    drawn = [attention_problems.draw(chance) for _ in range(arguments.count)]
    problems = [
        p for p in (attention_problems.CORNERS if arguments.corners else drawn) if arguments.only in str(p)
    ]
    report: dict[str, Any] = {"card": torch.cuda.get_device_name(), "torch": torch.__version__, "rows": []}
    print(f"{report['card']}, torch {report['torch']}")
    # A backward runs on its forward's stream, and the default one cannot be captured.
    with torch.cuda.stream(torch.cuda.Stream()):
        for number, problem in enumerate(problems, 1):
            times = sustained_microseconds(contenders(Data(problem, "cuda")))
            report["rows"].append(row_of(problem, times))
            print(f"[{number:3}/{len(problems)}] {line_of(report['rows'][-1])}", flush=True)
            if arguments.json:
                arguments.json.write_text(json.dumps(report, indent=1))
    print("The worst:", *map(line_of, worst_of(report["rows"])), sep="\n")


if __name__ == "__main__":
    main()
