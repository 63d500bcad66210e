"""The index, which says what files to hash to learn an entry's key. Only the entry's manifest is trusted.

A description has a record for each set of headers that its builds have read. An edit of a header leads from
the same record to another key, so a lookup takes no longer after many edits.
"""

import contextlib
import json
import os
from collections.abc import Iterator

from jitops.base import limits
from jitops.build import footprint, layout
from jitops.build.entry import Entry
from jitops.build.footprint import Footprint
from jitops.build.inputs import Inputs, description_key, digest_of

FORMAT = 1


def record_of(entry: Entry) -> str | None:
    """The path of the record that leads to an entry."""
    if not entry.footprint:
        return None
    cache, arch, _, _ = layout.split(entry.directory)
    key = description_key(entry.manifest["module"], entry.manifest["inputs"])
    return layout.index(cache, arch, key, _name_of(entry.footprint))


def is_known(record: str) -> bool:
    """False for a record of a later jitops."""
    try:
        with open(record, "rb") as stream:
            return bool(json.load(stream)["format"] == FORMAT)
    except (OSError, ValueError, LookupError, TypeError):
        return True


def _name_of(found: Footprint) -> str:
    return f"{digest_of([sorted(found.headers), sorted(found.others)])[:16]}.json"


def keys(cache: str, inputs: Inputs) -> Iterator[tuple[str, str | None]]:
    """The keys that may have an entry. With each comes its record's path, unless that was the first tried."""
    for rank, path in enumerate(_newest_first(layout.index(cache, inputs.recipe.arch, inputs.key))):
        try:
            with open(path, "rb") as stream:
                record = json.load(stream)
            if record["format"] != FORMAT:
                continue
            headers = {label: inputs.state(label, limits.TEXT_BYTES) for label in record["headers"]}
            others = {label: inputs.state(label) or last for label, last in record["others"].items()}
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            continue  # the next build writes it again
        yield footprint.key_of(inputs, headers, others), path if rank else None


def promote(record: str) -> None:
    with contextlib.suppress(OSError):
        os.utime(record)


def add(cache: str, inputs: Inputs, found: Footprint, private: str) -> None:
    """`private` is a directory of the caller's own in that cache. Raises OSError."""
    from jitops.build import sharing  # which a hit does not need

    record = {"format": FORMAT, "headers": list(found.headers), "others": found.others}
    written = os.path.join(private, _name_of(found))
    sharing.write(written, json.dumps(record).encode())
    directory = layout.index(cache, inputs.recipe.arch, inputs.key)
    sharing.make_directory(cache, directory)
    destination = os.path.join(directory, _name_of(found))
    try:
        os.replace(written, destination)
    except PermissionError:
        if not os.path.exists(destination):  # else it is another user's, in a sticky directory
            raise


def _newest_first(directory: str) -> list[str]:
    paths = [f"{directory}/{name}" for name in layout.names_in(directory) if name.endswith(".json")]
    with contextlib.suppress(OSError):
        if len(paths) > 1:
            return sorted(paths, key=os.path.getmtime, reverse=True)
    return paths
