"""Changing a cache. An entry appears and disappears by one rename, so no reader sees part of it."""

import contextlib
import errno
import os
import shutil
import time
from typing import Any

from jitops.base import forking
from jitops.build import entry, footprint, index, layout, sharing
from jitops.build.entry import Entry
from jitops.build.footprint import Footprint
from jitops.build.inputs import Inputs, digest_of
from jitops.build.toolchains import Toolchain

REMOVED_SUFFIX = ".removed"
_ATTEMPTS = 24
# An NFS client that has cached a miss hides a rival's entry. After this long another name is used.
_HIDDEN_SECONDS = 4.0
# What a cleaner, a rival or NFS can cause, and another attempt can cure.
_PASSING = (errno.ENOENT, errno.EEXIST, errno.ENOTEMPTY, errno.ESTALE)


def private_directory(cache: str, arch: str) -> str:
    # Not mkdtemp, whose mode would hide the entry from other users.
    path = layout.housekeeping(cache, arch, "private", os.urandom(8).hex())
    sharing.make_directory(cache, path)
    return path


def check_writable(cache: str, arch: str) -> None:
    try:
        os.rmdir(private_directory(cache, arch))
    except OSError as error:
        if error.errno not in _PASSING:
            raise


def publish(cache: str, inputs: Inputs, toolchain: Toolchain, found: Footprint, library: bytes) -> Entry:
    """Stores a library, or returns the equal entry of whoever was first. Raises OSError."""
    recipe = inputs.recipe
    facts = {
        "module": recipe.module,
        "variant": dict(recipe.variant),
        "arch": recipe.arch,
        "built": int(time.time()),
        "toolchain": toolchain.identity,
        "inputs": inputs.description,
        "footprint": found._asdict(),
        "roots": inputs.roots,
        "declared_in": recipe.declared_in,
    }
    name = f"{toolchain.digest}-{digest_of([found.absent, found.surroundings])[:16]}"
    destination = os.path.join(
        cache, recipe.arch, footprint.key_of(inputs, found.headers, found.others), name
    )
    problem = OSError(errno.EAGAIN, "it keeps changing")
    waited = 0.0
    for _ in range(_ATTEMPTS):
        try:
            _place(cache, inputs, destination, facts, library)
            return entry.read(destination).verify()
        except entry.DamagedEntry:
            try:
                remove(destination)
            except OSError:
                destination += "-1"
        except entry.ForeignEntry:
            destination += "-1"
        except OSError as error:
            problem = error
            if error.errno in _PASSING and waited < _HIDDEN_SECONDS:
                with forking.allowed():
                    time.sleep(pause := waited + 0.01)
                waited += pause
            elif error.errno in _PASSING or os.path.lexists(destination):  # someone's that cannot be read
                destination, waited = f"{destination}-{os.urandom(2).hex()}", 0.0
            else:
                break
    raise problem


def _place(cache: str, inputs: Inputs, destination: str, facts: dict[str, Any], library: bytes) -> None:
    private = private_directory(cache, facts["arch"])
    try:
        index.add(cache, inputs, Footprint(**facts["footprint"]), private)
        if not os.path.lexists(destination):
            entry.write(private, facts, library)
            sharing.make_directory(cache, os.path.dirname(destination))
            os.rename(private, destination)
    finally:
        shutil.rmtree(private, ignore_errors=True)


def remove(directory: str) -> None:
    """Processes that have its library loaded keep running."""
    # Beside itself: making a directory to move it to would fail on a full disk, when it matters most.
    doomed = f"{directory}.{os.urandom(4).hex()}{REMOVED_SUFFIX}"
    with contextlib.suppress(FileNotFoundError):
        os.rename(directory, doomed)
        shutil.rmtree(doomed, ignore_errors=True)
