"""The tuned GEMM of docs/specialising.md, beside Triton's autotuner on the same six tiles.

It times the first calls of a new process with an empty cache and then with a full one, the host's time for a
call, and each candidate's kernel, which shows whether the tuner chose well. With no GPU it times jitops on
the cpu arch, and leaves the kernels out.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module, util
from pathlib import Path

import torch
from figures import Figures, parser_for, with_progress
from kernel_timing import Case, microseconds
from torch import Tensor

DOCS = Path(__file__).parents[1] / "docs"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHAPES = (
    [(4096, 4096, 4096), (16, 4096, 4096), (512, 1024, 8192)]
    if DEVICE == "cuda"
    else [(70, 40, 72), (5, 9, 8)]
)
TUNERS = {"jitops": "tuned_gemm", "Triton": "gemm.with_triton"}

Gemm = Callable[[Tensor, Tensor], Tensor]


def write_example(folder: Path) -> None:
    """From the docs, so that what is timed is what they print."""
    pages = (DOCS / "writing-ops.md").read_text() + (DOCS / "specialising.md").read_text()
    files = {name: text for text, name in re.findall(r"```\w+\n((?://|#) (\S+)\n.*?)```", pages, re.DOTALL)}
    [(old, new)] = re.findall(r"```diff\n-(constexpr int kSide.*)\n\+(.*)\n```", pages)
    if old not in files["gemm.cu"]:
        sys.exit(f"the guide's GEMM no longer has the line {old}")
    (folder / "gemm.cu").write_text(files["gemm.cu"].replace(old, new))
    (folder / "tuned_gemm.py").write_text(files["tuned_gemm.py"])


def factors(m: int, n: int, k: int) -> tuple[Tensor, Tensor]:
    a, b = (torch.randn(rows, k, dtype=torch.bfloat16, device=DEVICE) for rows in (m, n))
    return a, b


def wait() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def first_calls(tuner: str) -> list[float]:
    """The seconds of two keys' first calls. Those of the first include the import."""
    seconds = []
    for shape in SHAPES[:2]:
        a, b = factors(*shape)
        wait()
        started = time.perf_counter()
        out = import_module(TUNERS[tuner]).gemm(a, b)
        wait()
        seconds.append(time.perf_counter() - started)
        torch.testing.assert_close(out.double(), a.double() @ b.double().T, rtol=2**-8, atol=1e-5 * shape[2])
    return seconds


def print_first_calls(tuners: list[str], scratch: Path, figures: Figures) -> None:
    print(f"{'First calls':14}{'cold':>10}{'next key':>12}{'warm':>12}{'next key':>12}")
    for tuner in with_progress(tuners):
        command = [sys.executable, __file__, "--child", tuner, str(scratch)]
        cold, warm = (json.loads(subprocess.check_output(command).splitlines()[-1]) for _ in range(2))
        rest = "".join(f"{seconds * 1e3:9.1f} ms" for seconds in (cold[1], *warm))
        print(f"{tuner:14}{cold[0]:8.2f} s{rest}", flush=True)
        figures.add({"case": f"{tuner}'s first calls", "s": {"cold": cold, "warm": warm}})


def untuned(side: int, depth: int) -> Gemm:
    kernels = import_module("tuned_gemm").kernels
    options = {"variant": lambda a, b: (a.dtype, side, depth), "name": f"gemm_{side}_{depth}"}

    @import_module("jitops").op(kernels, **options)
    def gemm(a: Tensor, b: Tensor) -> Tensor:
        return a.new_empty(a.shape[0], b.shape[0])

    return gemm


def print_call_times(contenders: dict[str, Gemm], figures: Figures) -> None:
    # The cpu arch runs a kernel within the call, so there the product is empty.
    a, b = factors(16 * (DEVICE == "cuda"), 16, 64)
    least = dict.fromkeys(contenders, float("inf"))
    for _ in range(200):
        for name, gemm in contenders.items():
            wait()
            started = time.perf_counter()
            for _ in range(100):
                gemm(a, b)
            least[name] = min(least[name], (time.perf_counter() - started) / 100)
    figures.add({"case": "host time of a call", "s": least})
    print("\nHost time of a call")
    for name, seconds in least.items():
        print(f"{name:22}{seconds * 1e6:8.2f} us")


def print_kernel_times(contenders: dict[str, Gemm], figures: Figures) -> None:
    for m, n, k in with_progress(SHAPES):
        case = Case(f"{m} x {n} x {k}", 2 * (m * k + n * k + m * n), partial(factors, m, n, k), contenders)
        print(f"\nKernel time, {case.name}")
        figures.add({"case": case.name, "us": (times := microseconds(case))})
        for name, taken in times.items():
            print(f"{name:22}{taken:8.1f} us")


def main(scratch: Path, figures: Figures) -> None:
    write_example(scratch)
    os.environ.update(JITOPS_CACHE_DIR=str(scratch / "jitops"), TRITON_CACHE_DIR=str(scratch / "triton"))
    for name in ("JITOPS_NO_TUNING", "JITOPS_PREBUILT"):
        os.environ.pop(name, None)
    tuners = ["jitops", *(["Triton"] if DEVICE == "cuda" and util.find_spec("triton") else [])]
    print_first_calls(tuners, scratch, figures)
    sys.path.insert(0, str(scratch))
    tuned = {f"{tuner}, tuned": import_module(TUNERS[tuner]).gemm for tuner in tuners}
    fixed = {
        f"jitops, {side} x {depth}": untuned(side, depth) for side in (64, 32, 128) for depth in (64, 128)
    }
    print_call_times({**tuned, "jitops, untuned": fixed["jitops, 64 x 64"]}, figures)
    if DEVICE == "cuda":
        print_kernel_times(tuned | fixed, figures)


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if child := options.child:
        sys.path.insert(0, child[1])
        print(json.dumps(first_calls(child[0])))
    else:
        with tempfile.TemporaryDirectory() as directory:
            main(Path(directory), Figures.of_torch(options.json))
