"""Every figure for this machine's GPU, as one Markdown report: `doctor`, `check` and each benchmark."""

import argparse
import subprocess
import sys
import time
from pathlib import Path

PARTS = {
    **{command: ["-m", "jitops", command] for command in ("doctor", "check")},
    **{
        path.stem.removeprefix("bench_"): [str(path)]
        for path in sorted(Path(__file__).parent.glob("bench_*.py"))
    },
}


def run(part: str) -> bool:
    """In a process of its own, so that one part's failure costs only its own figures."""
    print(f"## {part}\n\n```", flush=True)
    started = time.monotonic()
    status = subprocess.run([sys.executable, "-u", *PARTS[part]], stderr=subprocess.STDOUT).returncode
    outcome = f"FAILED with status {status}" if status else "Finished"
    print(f"```\n\n{outcome} after {time.monotonic() - started:.0f} s.\n", flush=True)
    return not status


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"some of {', '.join(PARTS)} (default: all)")
    parts = parser.parse_args().parts or list(PARTS)
    if unknown := set(parts) - set(PARTS):
        parser.error(f"no part is called {unknown.pop()}")
    if failed := [part for part in parts if not run(part)]:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
