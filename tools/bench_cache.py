"""How the cache scales with its size and with past edits, and `build --all` with the cores."""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from figures import Figures, parser_for, with_progress

import jitops
from jitops.build import commits, entry, publish, toolchains
from jitops.build.inputs import Inputs

SOURCE = "#include <jitops/op.h>\nint answer() { return 1; }\nJITOPS_EXPORT(answer);\n"
HIT = """
import sys, time
started = time.perf_counter()
import jitops
jitops.Module("demo", [sys.argv[1]], defines={"N": 0}).answer()
print(time.perf_counter() - started)
"""
EDITED_HIT = HIT.replace('defines={"N": 0}', 'flags=["-I" + sys.argv[2]]')
EDITS = (1, 100)
SIZES = (5, 500, 5000)


def fill(cache: Path, source: Path, size: int) -> None:
    """Entries of one module, the worst case for a lookup. Only the first is really compiled."""
    os.environ["JITOPS_CACHE_DIR"] = str(cache)
    first = jitops.Module("demo", [source], defines={"N": 0}).build("cpu")
    footprint, library = entry.read(str(first.parent)).footprint, first.read_bytes()
    for serial in range(1, size):
        recipe = jitops.Module("demo", [source], defines={"N": serial})._declaration.recipe((), "cpu")
        made = publish.publish(str(cache), Inputs(recipe), toolchains.find("cpu"), footprint, library)
        record = Path(commits.record_path(made.directory, f"{serial // 10:040x}"))
        record.parent.mkdir(parents=True, exist_ok=True)
        record.touch()


def python(cache: Path, *arguments: str) -> str:
    environment = {**os.environ, "JITOPS_CACHE_DIR": str(cache)}
    return subprocess.run(
        [sys.executable, *arguments], env=environment, check=True, capture_output=True, text=True
    ).stdout


def command_seconds(cache: Path, *arguments: str) -> float:
    started = time.perf_counter()
    python(cache, "-m", "jitops", *arguments)
    return time.perf_counter() - started


def after_edits(scratch: Path, figures: Figures) -> None:
    """Every other edit also changes which headers are read."""
    cases = []
    for edits in EDITS:
        (folder := scratch / f"edited{edits}").mkdir()
        (source := folder / "demo.cpp").write_text(f"#include <edited.h>\n{SOURCE}")
        os.environ["JITOPS_CACHE_DIR"] = str(folder / "cache")
        versions = [f'#include "{edit // 2}.h"  // {edit}\n' for edit in range(edits)]
        for edit, text in enumerate(versions):
            (folder / f"{edit // 2}.h").touch()
            (folder / "edited.h").write_text(text)
            jitops.Module("demo", [source], flags=[f"-I{folder}"]).build("cpu")
        cases += [(edits, folder, name, versions[index]) for name, index in (("first", 0), ("last", -1))]

    def hit(folder: Path, text: str) -> float:
        (folder / "edited.h").write_text(text)
        arguments = ("-c", EDITED_HIT, str(folder / "demo.cpp"), str(folder))
        return [float(python(folder / "cache", *arguments)) for _ in range(2)][1]

    rounds = [[hit(folder, text) for _, folder, _, text in cases] for _ in range(15)]
    for (edits, _, name, _), times in zip(cases, zip(*rounds, strict=True), strict=True):
        print(f"hit of the {name} of {edits} versions: {statistics.median(times) * 1e3:.1f} ms")
        figures.add({"case": f"the {name} of {edits} versions", "s": {"hit": statistics.median(times)}})


def main(archs: str, scratch: Path, figures: Figures) -> None:
    source = scratch / "demo.cpp"
    source.write_text(SOURCE)
    caches = {size: scratch / str(size) for size in SIZES}
    for size in with_progress(SIZES):
        fill(caches[size], source, size)
    hits = [[float(python(cache, "-c", HIT, str(source))) for cache in caches.values()] for _ in range(15)]
    print(f"{'entries':>8}{'import + hit':>14}{'list':>9}{'clean':>9}")
    for (size, cache), times in zip(caches.items(), zip(*hits, strict=True), strict=True):
        listing, cleaning = command_seconds(cache, "list"), command_seconds(cache, "clean")
        print(f"{size:8}{statistics.median(times) * 1e3:11.1f} ms{listing:7.2f} s{cleaning:7.2f} s")
        seconds = {"hit": statistics.median(times), "list": listing, "clean": cleaning}
        figures.add({"case": f"{size} entries", "s": seconds})

    after_edits(scratch, figures)

    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    cold = command_seconds(scratch / "all", "build", "--all", "--arch", archs)
    busy = (sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before) / cold
    libraries = len(list(scratch.glob("all/*/*/*/*.so")))
    print(f"build --all --arch {archs}: {libraries} libraries in {cold:.1f} s,", end=" ")
    print(f"{busy:.1f} of {len(os.sched_getaffinity(0))} cores busy;", end=" ")
    again = command_seconds(scratch / "all", "build", "--all", "--arch", archs)
    print(f"again {again:.2f} s")
    figures.add(
        {"case": f"all {libraries} libraries", "s": {"cold": cold, "again": again}, "busy cores": busy}
    )


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--arch", default="native", help="for `build --all`")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        main(options.arch, Path(directory), Figures(options.json))
