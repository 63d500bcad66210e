"""A cache entry: a directory with a library and the manifest that vouches for it."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from jitops.build import inputs
from jitops.build.footprint import Footprint
from jitops.build.inputs import remove_checksum, with_checksum

FORMAT = 2
# Format 1 does not say where the compiler looked in vain, so its entries are listed and cleaned, but not run.
_KNOWN_FORMATS = (1, FORMAT)
MANIFEST = "manifest.json"


class DamagedEntry(Exception):
    pass


class ForeignEntry(Exception):
    """Of a format that this version of jitops does not know, and so must leave alone."""


class Entry(NamedTuple):
    directory: str
    manifest: dict[str, Any]

    @property
    def library(self) -> str:
        return os.path.join(self.directory, self.manifest["library"]["name"])

    @property
    def footprint(self) -> Footprint | None:
        """None for an entry of format 1."""
        return Footprint(**self.manifest["footprint"]) if self.manifest["format"] == FORMAT else None

    def verify(self) -> "Entry":
        """A library that is cut short would kill the process that maps it."""
        with _required(self.library) as path:
            digest = inputs.read(path).state
        if digest != self.manifest["library"]["sha256"]:
            raise DamagedEntry("its library does not match its manifest")
        return self


def write(directory: str, facts: dict[str, Any], library: bytes) -> None:
    from jitops.build import sharing  # which a hit does not need

    name = f"{facts['module']}.so"
    described = {"name": name, "bytes": len(library), "sha256": hashlib.sha256(library).hexdigest()}
    manifest = {"format": FORMAT, **facts, "library": described}
    text = json.dumps(with_checksum(manifest), indent=1)
    sharing.write(os.path.join(directory, name), library)
    sharing.write(os.path.join(directory, MANIFEST), text.encode())


def read(directory: str) -> Entry:
    """Raises DamagedEntry or ForeignEntry, or OSError if the entry has gone or cannot be read now."""
    try:
        with _required(os.path.join(directory, MANIFEST)) as path, open(path, "rb") as stream:
            manifest = json.load(stream)
    except ValueError:
        manifest = None
    if not isinstance(manifest, dict) or not isinstance(manifest.get("format"), int):
        raise DamagedEntry("its manifest is garbled")
    if manifest["format"] not in _KNOWN_FORMATS:
        raise ForeignEntry(f"its format is {manifest['format']}, not {FORMAT}")
    if not remove_checksum(manifest):
        raise DamagedEntry("its manifest fails its checksum")
    return Entry(directory, manifest)


@contextlib.contextmanager
def _required(path: str) -> Iterator[str]:
    try:
        yield path
    except FileNotFoundError:
        if os.path.isdir(os.path.dirname(path)):
            raise DamagedEntry(f"{os.path.basename(path)} is missing") from None
        raise
