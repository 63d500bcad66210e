"""What a call of an exported C++ library costs the host, beside a bare launch for each kernel that it starts.

--stand-in needs no GPU. It runs sm_90's host code on a driver that does nothing, which leaves the library's
own work, and counts its instructions if valgrind is installed.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from figures import Figures, parser_for, with_progress

import jitops
from jitops import devices
from jitops.base import archs, paths, rocm
from jitops.build.elf import Elf

SOURCES = Path(__file__).parent / "cxx_calls"
VARIANTS = ("DTYPE=bfloat16", "HEAD_QK=128", "ROUNDING=fp32")
COUNTED_CALLS = 1000


def empty_kernel(arch: str) -> bytes:
    host = jitops.load_inline("empty", "", language="cpp", code_objects=[SOURCES / "empty.cu"])
    library = Elf(host.build(arch).read_bytes())
    symbol = next(symbol for symbol in library.symbols if symbol.name == "jitops_object_empty")
    return library.read(symbol, symbol.size)


def build(arch: str, work: Path) -> list[str]:
    """The benchmark's command."""
    export = [sys.executable, "-m", "jitops", "export", "attention", "attention_bwd", "rope", "--cxx"]
    options = ["--arch", arch, "--name=timed", "-o", str(work), *(f"--variant={each}" for each in VARIANTS)]
    subprocess.run([*export, *options], check=True, stdout=subprocess.DEVNULL)
    (work / "empty.object").write_bytes(empty_kernel(arch))
    includes = [f"-I{folder}" for folder in (work / "include", paths.INCLUDE, f"{paths.CSRC}/runtime")]
    links = [f"-L{work}/lib", f"-Wl,-rpath,{work}/lib", "-ltimed", "-ldl", "-o", f"{work}/main"]
    subprocess.run(["c++", "-std=c++17", "-O2", *includes, str(SOURCES / "main.cpp"), *links], check=True)
    backend = archs.backend_of(arch)
    driver = "libcuda.so.1" if backend == "cuda" else rocm.hip_runtime_library(rocm.rocm_root())
    return [f"{work}/main", backend, driver, f"{work}/empty.object"]


def instructions(command: list[str], case: str, environment: dict[str, str]) -> float:
    def count(calls: int) -> int:
        counting = ["valgrind", "--tool=lackey", *command, case, str(calls)]
        said = subprocess.run(counting, env=environment, check=True, capture_output=True, text=True).stderr
        return int(re.findall(r"guest instrs: +([\d,]+)", said)[0].replace(",", ""))

    return (count(2 * COUNTED_CALLS) - count(COUNTED_CALLS)) / COUNTED_CALLS


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--stand-in", action="store_true", help="use no GPU")
    options = parser.parse_args()
    stand_in = options.stand_in
    if not (stand_in or devices.gpu_archs()):
        parser.error("no GPU is visible: pass --stand-in")
    arch, environment = "sm_90" if stand_in else devices.gpu_archs()[0], dict(os.environ)
    with tempfile.TemporaryDirectory() as work:
        command = build(arch, Path(work))
        if stand_in:
            shared = [
                "cc",
                "-O2",
                "-shared",
                "-fPIC",
                "-Wl,-soname,libcuda.so.1",
                "-o",
                f"{work}/libcuda.so.1",
            ]
            subprocess.run([*shared, str(SOURCES / "stand_in.c")], check=True)
            environment["LD_LIBRARY_PATH"] = work
        printed = subprocess.check_output(command, env=environment, text=True).splitlines()
        cases = {name: (int(kernels), float(time) / 1000) for name, kernels, time in map(str.split, printed)}
        counts = stand_in and shutil.which("valgrind")
        print(f"{arch}{' on a stand-in driver' * stand_in}\n")
        heading = "| Call | Kernels | Host, us | Over a bare launch, us a kernel |"
        print(heading + " Instructions |" * bool(counts))
        print("|---" * (5 if counts else 4) + "|")
        figures = Figures(options.json, gpu="a stand-in" if stand_in else arch)
        for name in with_progress(cases):
            kernels, time = cases[name]
            figures.add({"case": name, "kernels": kernels, "us": {"host": time}})
            counted = f" {instructions(command, name, environment):,.0f} |" if counts else ""
            print(f"| {name} | {kernels} | {time:.2f} | {time / kernels - cases['bare'][1]:.2f} |{counted}")


if __name__ == "__main__":
    main()
