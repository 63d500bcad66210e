"""Seconds to build one library from an empty cache, and a further variant, by nvcc and by NVRTC. No GPU."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from figures import Figures, parser_for, with_progress

import jitops
from jitops.build import toolchains
from jitops.families.attention.modules import hopper_forward
from jitops.families.rmsnorm.modules import kernels as rmsnorm

KERNEL = 'extern "C" __global__ void fill(int* out) { out[threadIdx.x] = N; }'
HOST = """#include <jitops/launch.h>
void fill(jitops::MutTensor out) { jitops::Kernel<int*>("kernel", "fill")({1, 32}, out.data<int>()); }
JITOPS_EXPORT(fill);
"""
CASES = ("A small kernel", "A further variant of it", "RMSNorm", "Hopper's attention forward")


def seconds_of(case: str, folder: Path) -> float:
    (folder / "kernel.cu").write_text(KERNEL)
    (folder / "host.cpp").write_text(HOST)
    small = jitops.Module(
        "small", [folder / "host.cpp"], code_objects=[folder / "kernel.cu"], variants={"N": int}
    )
    modules = (
        small.variant(N=1),
        small.variant(N=2),
        rmsnorm.variant(DTYPE="bfloat16"),
        hopper_forward.variant(KERNELS="hopper", DTYPE="bfloat16", HEAD_QK=128, HEAD_V=128),
    )
    if case == CASES[1]:
        modules[0].build("sm_90")
    started = time.perf_counter()
    modules[CASES.index(case)].build("sm_90")
    return time.perf_counter() - started


def in_new_process(case: str, compiler: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        settings = {"JITOPS_CACHE_DIR": folder, "JITOPS_NVRTC": str(int(compiler == toolchains.NVRTC))}
        command = [sys.executable, __file__, "--child", case, folder]
        return float(
            subprocess.check_output(command, env={**os.environ, **settings}, stderr=subprocess.DEVNULL)
        )


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        print(seconds_of(arguments.child[0], Path(arguments.child[1])))
        return
    found = {name: each for name in ("cuda", toolchains.NVRTC) if (each := toolchains.find_or_none(name))}
    print(f"{'For sm_90':30}" + "".join(f"{each.identity['compiler']:>16}" for each in found.values()))
    figures = Figures(arguments.json)
    for case in with_progress(CASES):
        rounds = [[in_new_process(case, name) for name in found] for _ in range(arguments.repeats)]
        medians = list(map(statistics.median, zip(*rounds, strict=True)))
        figures.add({"case": case, "s": dict(zip(found, medians, strict=True))})
        print(f"{case:30}" + "".join(f"{seconds:14.2f} s" for seconds in medians), flush=True)


if __name__ == "__main__":
    main()
