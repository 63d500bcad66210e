"""Kernel time by graph replay, over inputs and outputs that rotate through more than the caches hold."""

import math
import random
import statistics
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

# An H100's L2 holds 50 MB, and an MI300X's last cache 256 MB.
_ROTATED_BYTES = 2000e6 if torch.version.hip else 400e6
_MAX_SETS = 200
_ROUNDS = 15
# Under full load a card falls to its sustained clock within the first of these, which is not timed.
_SETTLING_MS, _SUSTAINED_MS, _SUSTAINED_ROUNDS = 60, 40, 3
_CALLS_A_GRAPH = 4


class Case(NamedTuple):
    name: str
    bytes: int  # the least that the op must read and write
    make_inputs: Callable[[], tuple[Any, ...]]
    contenders: dict[str, Callable[..., Any]]  # each takes the inputs; jitops comes first
    # In a replay. Work that meets the power limit needs tens of milliseconds for the clock to settle.
    least_calls: int = 6


def _capture(
    function: Callable[..., Any], sets: list[tuple[Any, ...]], calls: int, before: Callable[[], object]
) -> torch.cuda.CUDAGraph:
    for _ in range(3):
        before()
        function(*sets[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [None] * len(sets)  # kept, or every call would write to the same memory
        for call in range(calls):
            before()
            results[call % len(sets)] = None
            results[call % len(sets)] = function(*sets[call % len(sets)])
    return graph


def _runs_here(name: str, function: Callable[..., Any], inputs: tuple[Any, ...]) -> bool:
    """A peer may be installed and yet not support this vendor's GPU."""
    try:
        function(*inputs)
    except Exception as error:
        if name.startswith("jitops"):
            raise
        print(f"{name} is left out: {error!r:.200}", file=sys.stderr)
        return False
    return True


def _microseconds_alone(function: Callable[[], object]) -> float:
    """In a long graph, or the start of each replay would count as part of it."""
    graph = _capture(function, [()], _MAX_SETS, lambda: None)
    return statistics.median(_replayed_ms(graph, 1, 1) for _ in range(_ROUNDS)) * 1e3 / _MAX_SETS


def microseconds(case: Case, *, after_another: bool = False) -> dict[str, float]:
    """Each contender's median over rounds in which they take turns.

    With `after_another`, each call follows a small kernel of torch's, as in a model, so that it cannot
    overlap the call before it. What that kernel takes when it is replayed alone is subtracted.
    """
    sets = [case.make_inputs() for _ in range(min(math.ceil(_ROTATED_BYTES / case.bytes), _MAX_SETS))]
    calls = len(sets) * math.ceil(case.least_calls / len(sets))
    before = torch.ones(1, device="cuda").neg_ if after_another else lambda: None
    graphs = {
        name: _capture(function, sets, calls, before)
        for name, function in case.contenders.items()
        if _runs_here(name, function, sets[0])
    }
    other = _microseconds_alone(before) if after_another else 0
    samples: dict[str, list[float]] = {name: [] for name in graphs}
    order = random.Random(0)
    for _ in range(_ROUNDS):
        # Shuffled, since a contender inherits the clock that the one before it left.
        for name, graph in order.sample(list(graphs.items()), len(graphs)):
            samples[name].append(_replayed_ms(graph, 1, 1) * 1e3 / calls)
    return {name: statistics.median(times) - other for name, times in samples.items()}


def _replayed_ms(graph: "torch.cuda.CUDAGraph | _Eager", unmeasured: int, measured: int) -> float:
    """The unmeasured replays keep the GPU busy while the others are queued."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for replay in range(unmeasured + measured):
        if replay == unmeasured:
            start.record()
        graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / measured


class _Eager(NamedTuple):
    """Stands in for a graph."""

    run: Callable[[], object]

    def replay(self) -> None:
        for _ in range(_CALLS_A_GRAPH):
            self.run()

    def captured(self) -> torch.cuda.CUDAGraph:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.current_stream()):
            self.replay()
        return graph


def sustained_microseconds(runs: dict[str, Callable[[], object]], *, eager: bool = False) -> dict[str, float]:
    """As a long job sees them: the GPU never rests. Unless `eager`, the current stream captures them."""
    graphs = {name: _Eager(run) if eager else _Eager(run).captured() for name, run in runs.items()}
    samples = {name: [_replayed_ms(graph, 1, 1)] for name, graph in graphs.items()}
    order = random.Random(0)
    for _ in range(_SUSTAINED_ROUNDS):
        for name in order.sample(list(graphs), len(graphs)):
            counts = (math.ceil(span / samples[name][-1]) for span in (_SETTLING_MS, _SUSTAINED_MS))
            samples[name].append(_replayed_ms(graphs[name], *counts))
    return {name: statistics.median(times[1:]) * 1e3 / _CALLS_A_GRAPH for name, times in samples.items()}
