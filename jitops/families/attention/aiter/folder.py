"""Reading AITER's `hsa` folder, which happens at build time alone."""

import csv
import hashlib
import os

from jitops.base.errors import BuildError
from jitops.build import embedding, messages
from jitops.build.inputs import digest_of
from jitops.families.attention.aiter import catalogue, layouts
from jitops.families.attention.aiter.catalogue import CodeObject

# Each family's table of objects, and its column for their tile size.
TABLES = {"fwd": ("fmha_fwd.csv", "ts_qo"), "bwd": ("fmha_bwd_dqdkdv.csv", "ts")}
# Of all an arch's objects at the checked commit.
_CHECKED_DIGESTS = {
    "gfx942": "689a7dc803fb526a69c501584aa11185",
    "gfx950": "31de9cd107906463e2722bef95e75bed",
}


def read(folder: str, arch: str) -> dict[str, bytes]:
    """An arch's objects by their paths, each checked."""
    root = os.path.join(folder, arch)
    if not os.path.isdir(root):
        raise ValueError(f"--aiter-asm takes AITER's hsa folder, and there is no folder {root}")
    objects = (wanted for bundle in catalogue.bundles(arch) for wanted in bundle.objects)
    found = {wanted.path: _checked_image(wanted, root, arch) for wanted in objects}
    digests = [hashlib.sha256(image).hexdigest() for image in found.values()]
    if digest_of(digests)[:32] != _CHECKED_DIGESTS[arch]:
        messages.say(
            f"the {arch} objects differ from those of AITER {catalogue.CHECKED_COMMIT[:10]}, which jitops "
            "was checked with. Their arguments fit, but test their results: see docs/aiter-asm.md"
        )
    return found


def _checked_image(wanted: CodeObject, root: str, arch: str) -> bytes:
    path = os.path.join(root, wanted.path)
    try:
        with open(path, "rb") as stream:
            image = stream.read()
        problem = (
            embedding.image_problem(image, arch)
            or layouts.problem(image, wanted)
            or _table_problem(root, wanted)
        )
    except OSError as error:
        problem = f"cannot read {error.filename}: {error.strerror}"
    if problem:
        raise BuildError(
            f"cannot embed {wanted.symbol} for {arch} from {path}: {problem}. "
            f"AITER's commit {catalogue.CHECKED_COMMIT[:10]} is known to fit."
        )
    return image


def _table_problem(root: str, wanted: CodeObject) -> str | None:
    """The grid depends on the tile size, which only AITER's table tells."""
    name, tile = TABLES[wanted.family]
    with open(os.path.join(root, wanted.folder, name), newline="", errors="replace") as stream:
        try:
            row = next((row for row in csv.DictReader(stream) if row.get("knl_name") == wanted.symbol), None)
        except csv.Error as error:
            return f"{name} is garbled: {error}"
    if row is None:
        return f"{name} does not list it"
    for column, value in {tile: wanted.tile, "mask": wanted.mask, "mode": int(wanted.packed)}.items():
        if row.get(column) != str(value):
            return f"{name} gives its {column} as {row.get(column)}, not {value}"
    return None
