"""Times one attention problem by each contender that gets the same result."""

import contextlib
import sys
import warnings
from collections.abc import Callable, Collection
from typing import Any

import attention_peers
import torch
from attention_peers import Attend
from attention_problems import Data, Problem
from figures import best_peer
from torch import Tensor

from jitops.families.attention import table

Run = Callable[[], object]
# Of a result's norm. Rounding stays far below it, and a peer that computes something else far above.
DISAGREEMENT = 0.03


def prepare(attend: Attend, data: Data) -> tuple[Tensor, Run]:
    """The forward's result, and the work to time."""
    out = attend(*data.qkv)
    if not data.problem.backward:
        return out, lambda: attend(*data.qkv)
    grad_out = torch.randn_like(out)

    def backward() -> object:
        return torch.autograd.grad(out, data.qkv, grad_out, retain_graph=True)

    backward()
    return out.detach(), backward


def on_kind(kind: str, data: Data) -> Run:
    """Ours, with that kind of kernels first."""
    with table.watching(kind):
        _, run = prepare(attention_peers.ours(data), data)

    def watched() -> object:
        with table.watching(kind):
            return run()

    return watched


def contenders(data: Data, peers: Collection[str] | None = None) -> dict[str, Run]:
    expected, run = prepare(attention_peers.ours(data), data)
    runs = {"jitops": run}
    for name in attention_peers.PEERS if peers is None else peers:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # torch's reasons for each backend that it does not take
                if not (attend := attention_peers.PEERS[name](data)):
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


def own_stream() -> contextlib.AbstractContextManager[Any]:
    """A backward runs on its forward's stream, and the default one cannot be captured."""
    return torch.cuda.stream(torch.cuda.Stream())


def row_of(problem: Problem, times: dict[str, float]) -> dict[str, Any]:
    """Its speed is ours over the best peer's."""
    best = best_peer(times)
    speed = best and times[best] / times["jitops"]
    return {"case": str(problem), "us": times, "best peer": best, "speed": speed}
