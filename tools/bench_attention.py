"""Attention's sustained TFLOP/s on this GPU, forward and backward, beside the peers that are installed."""

import statistics

import attention_peers
from attention_problems import HEADLINE, OTHERS, Data, Problem
from attention_timing import contenders, on_kind, own_stream, prepare, row_of
from figures import Figures, parser_for, with_progress
from kernel_timing import sustained_microseconds

from jitops.families.attention import table

DETERMINISTIC, PORTABLE = "jitops, deterministic", "jitops, portable"
PEERS = ["cuDNN", "FlashAttention-3", "FlashAttention-2"]
COLUMNS = ["jitops", DETERMINISTIC, PORTABLE, *PEERS]


def microseconds(problem: Problem) -> dict[str, float]:
    data = Data(problem, "cuda")
    runs = contenders(data, PEERS)
    if problem.backward:
        runs[DETERMINISTIC] = prepare(attention_peers.ours(data, deterministic=True), data)[1]
    if set(table.kinds_on("cuda")) - {"paged", "portable"}:
        runs[PORTABLE] = on_kind("portable", data)
    return sustained_microseconds(runs)


def print_mean(times: list[dict[str, float]], ours: str, peer: str) -> None:
    if ratios := [each[peer] / each[ours] for each in times if ours in each and peer in each]:
        print(f"{ours} is {statistics.geometric_mean(ratios):.3f}x {peer}, over {len(ratios)} rows")


def main() -> None:
    figures = Figures.of_torch(parser_for(__doc__).parse_args().json)
    for backward in (False, True):
        print(f"{'TFLOP/s':60}" + "".join(f"{name.removeprefix('jitops, '):>17}" for name in COLUMNS))
        times = []
        for problem in with_progress([each._replace(backward=backward) for each in HEADLINE + OTHERS]):
            times.append(microseconds(problem))
            rates = {name: problem.operations() / time / 1e6 for name, time in times[-1].items()}
            figures.add({**row_of(problem, times[-1]), "TFLOP/s": rates})
            cells = (f"{rates[name]:.0f}" if name in rates else "-" for name in COLUMNS)
            print(f"{problem!s:60}" + "".join(f"{cell:>17}" for cell in cells), flush=True)
        for peer in PEERS:
            print_mean(times[: len(HEADLINE)], "jitops", peer)
        print_mean(times, PORTABLE, "FlashAttention-2")


if __name__ == "__main__":
    with own_stream():
        main()
