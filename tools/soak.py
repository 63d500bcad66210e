"""Many processes build, load, edit, fork, kill and clean on one cache.

Exits 1 on a wrong result, a hang, a crash, or a compiler or temporary file that outlives its process.

Each module's header holds a number that only grows. A call is right if it returns a number that the header
held at some time during the call.
"""

import argparse
import contextlib
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCE = (
    '#include <jitops/op.h>\n#include "answer.h"\nint answer() { return ANSWER; }\nJITOPS_EXPORT(answer);\n'
)
DECLARATION = "import jitops\nkernels = jitops.Module('{}', ['op.cpp'])\n"
CALL = ["-B", "-c", "from ops import kernels; print(kernels.answer())"]
# Forks while a thread makes the first call. One child makes the call too, and one only exits.
FORK = """
import os, sys, threading, time
from ops import kernels
def call(): os.write(1, b"%d " % kernels.answer())
threading.Thread(target=call).start()
time.sleep(float(sys.argv[1]))
for action in (call, int):
    if not os.fork():
        action()
        sys.exit()
assert os.wait()[1] == os.wait()[1] == 0
"""
BUILD = ["-m", "jitops", "build", "ops.py", "--arch", "cpu"]
WEIGHTS = {
    "load": 44,
    "fork": 12,
    "build": 10,
    "edit": 8,
    "kill": 6,
    "terminate": 8,
    "clean": 8,
    "list": 3,
    "delete": 1,
}
HANG_SECONDS = 200


class Soak:
    def __init__(self, scratch: Path, modules: int) -> None:
        self.cache = scratch / "cache"
        self.temporary = scratch / "tmp"
        self.temporary.mkdir()
        self.environment = {**os.environ, "JITOPS_CACHE_DIR": str(self.cache), "TMPDIR": str(self.temporary)}
        self.folders = [scratch / f"module{index}" for index in range(modules)]
        self.editor = ThreadPoolExecutor(1)  # one writer, so that the number only grows
        for folder in self.folders:
            folder.mkdir()
            (folder / "op.cpp").write_text(SOURCE)
            (folder / "ops.py").write_text(DECLARATION.format(folder.name))
            self.set_answer(folder, 0)

    @staticmethod
    def answer(folder: Path) -> int:
        return int((folder / "answer.h").read_text().split()[-1])

    @staticmethod
    def set_answer(folder: Path, value: int) -> None:
        (folder / "next.h").write_text(f"#define ANSWER {value}\n")
        (folder / "next.h").replace(folder / "answer.h")

    def start(self, folder: Path, arguments: list[str]) -> "subprocess.Popen[str]":
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(
            [sys.executable, *arguments], cwd=folder, env=self.environment, start_new_session=True, **pipes
        )

    def run(self, folder: Path, arguments: list[str]) -> str:
        process = self.start(folder, arguments)
        try:
            output, errors = process.communicate(timeout=HANG_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise AssertionError(f"{arguments} hung") from None
        assert process.returncode == 0, f"{arguments} ended with {process.returncode}:\n{errors}"
        return output

    def operate(self, seed: int) -> str:
        rng = random.Random(seed)
        [kind], folder = rng.choices(list(WEIGHTS), list(WEIGHTS.values())), rng.choice(self.folders)
        if kind in ("load", "fork"):
            arguments = CALL if kind == "load" else ["-B", "-c", FORK, str(rng.uniform(0, 1) ** 3)]
            earliest, answers, latest = (
                self.answer(folder),
                self.run(folder, arguments).split(),
                self.answer(folder),
            )
            assert len(answers) == (1 if kind == "load" else 2), f"a call of {kind} gave no answer"
            for got in map(int, answers):
                assert earliest <= got <= latest, (
                    f"got {got} while the header went from {earliest} to {latest}"
                )
        elif kind == "edit":
            self.editor.submit(lambda: self.set_answer(folder, self.answer(folder) + 1)).result()
        elif kind in ("kill", "terminate"):
            process = self.start(folder, rng.choice([CALL, BUILD]))
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(rng.uniform(0.05, 1.5))
            process.send_signal(
                rng.choice([signal.SIGKILL, signal.SIGINT]) if kind == "kill" else signal.SIGTERM
            )
            process.communicate(timeout=HANG_SECONDS)
        elif kind == "delete":
            shutil.rmtree(self.cache, ignore_errors=True)
        elif kind == "build":
            self.run(folder, BUILD)
        else:
            filters = rng.choice([[], ["--stale"], [folder.name]]) if kind == "clean" else []
            self.run(folder, ["-m", "jitops", kind, *filters])
        return kind

    def leftovers(self) -> list[str]:
        """The files in the temporary directory and the processes that work there, after a grace period."""
        deadline = time.monotonic() + 10
        while True:
            found = [str(path) for path in self.temporary.iterdir()]
            for link in Path("/proc").glob("[0-9]*/cwd"):
                with contextlib.suppress(OSError):
                    found += [str(link)] * os.readlink(link).startswith(str(self.temporary))
            if not found or time.monotonic() > deadline:
                return found
            time.sleep(0.1)

    def attempt(self, seed: int) -> str:
        try:
            return self.operate(seed)
        except (AssertionError, subprocess.TimeoutExpired) as error:
            print(f"operation {seed}: {error}", file=sys.stderr)
            return "FAILED"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=16)
    parser.add_argument("--operations", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    started, seeds = time.monotonic(), range(options.seed, options.seed + options.operations)
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        ThreadPoolExecutor(options.processes) as pool,
    ):
        soak = Soak(Path(scratch), modules=4)
        counts = Counter(pool.map(soak.attempt, seeds))
        for leftover in soak.leftovers():
            print(f"left behind: {leftover}", file=sys.stderr)
            counts["FAILED"] += 1
    print(f"{dict(counts.most_common())} in {time.monotonic() - started:.0f} s; {counts['FAILED']} failed")
    return 1 if counts["FAILED"] else 0


if __name__ == "__main__":
    sys.exit(main())
