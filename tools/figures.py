"""What every benchmark shares: its progress, its best peer, and its figures as JSON."""

import argparse
import json
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, TypeVar

Item = TypeVar("Item")
FORMAT = 1


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--json", metavar="FILE", type=Path, help="write the figures there, as they come")
    return parser


def with_progress(items: Collection[Item]) -> Iterator[Item]:
    """On stderr, so that a table on stdout stays whole."""
    for number, item in enumerate(items, 1):
        print(f"[{number}/{len(items)}] {item}", file=sys.stderr, flush=True)
        yield item


def best_peer(times: dict[str, float]) -> str | None:
    """Our own other forms are no peers."""
    return min((name for name in times if not name.startswith("jitops")), key=times.__getitem__, default=None)


class Figures:
    """The rows so far. The file is rewritten with each, so a run that is stopped loses none."""

    def __init__(self, file: Path | None, **machine: str) -> None:
        self.rows: list[dict[str, Any]] = []
        self._file, self._machine = file, machine
        self._write()

    @classmethod
    def of_torch(cls, file: Path | None) -> "Figures":
        """It also prints which GPU and torch they are of."""
        import torch  # not above, since some benchmarks need none

        gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU"
        print(f"{gpu}, torch {torch.__version__}", flush=True)
        return cls(file, gpu=gpu, torch=torch.__version__)

    def add(self, row: dict[str, Any]) -> None:
        self.rows.append(row)
        self._write()

    def _write(self) -> None:
        if self._file:
            self._file.write_text(
                json.dumps({"format": FORMAT, **self._machine, "rows": self.rows}, indent=1)
            )
