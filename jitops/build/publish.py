"""Changing a cache. An entry appears and disappears by one rename, so no reader sees part of it."""

import contextlib
import errno
import os
import shutil
import time
from typing import Any

from jitops.build import entry, layout, lookup
from jitops.build.entry import Entry
from jitops.build.inputs import Inputs, digest_of
from jitops.build.toolchains import Toolchain

REMOVED_SUFFIX = ".removed"
_ATTEMPTS = 20
# What a cleaner, a rival or NFS can cause, and another attempt can cure.
_PASSING = (errno.ENOENT, errno.EEXIST, errno.ENOTEMPTY, errno.ESTALE)


def private_directory(cache: str, arch: str) -> str:
    # Not mkdtemp, whose mode would hide the entry from other users.
    path = layout.housekeeping(cache, arch, "private", os.urandom(8).hex())
    os.makedirs(path)
    return path


def check_writable(cache: str, arch: str) -> None:
    try:
        os.rmdir(private_directory(cache, arch))
    except OSError as error:
        if error.errno not in _PASSING:
            raise


def publish(
    cache: str, inputs: Inputs, toolchain: Toolchain, unscanned: dict[str, str], library: bytes
) -> Entry:
    """Stores a library, or returns the equal entry of whoever was first. Raises OSError."""
    recipe = inputs.recipe
    facts = {
        "module": recipe.module,
        "variant": dict(recipe.variant),
        "arch": recipe.arch,
        "built": int(time.time()),
        "toolchain": toolchain.identity,
        "inputs": inputs.description,
        "unscanned": unscanned,
        "roots": inputs.roots,
        "declared_in": recipe.declared_in,
    }
    name = f"{toolchain.digest}-{digest_of(unscanned)[:16]}" if unscanned else toolchain.digest
    if recipe.supplied:
        # Later than every other, even one from a machine whose clock is ahead.
        serial = max([time.time_ns(), *(other.serial + 1 for other in lookup.for_call(inputs))])
        facts |= {"supplied": inputs.supplied, "serial": serial}
        name += f"-{serial:x}"
    destination = os.path.join(cache, recipe.arch, inputs.key, name)
    problem = OSError(errno.EAGAIN, "it keeps changing")
    for _ in range(_ATTEMPTS):
        try:
            if not os.path.lexists(destination):
                _place(cache, destination, facts, library)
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
            if error.errno in _PASSING:
                continue
            if not os.path.lexists(destination):
                break
            destination += "-1"  # someone's that cannot be read
    raise problem


def _place(cache: str, destination: str, facts: dict[str, Any], library: bytes) -> None:
    private = private_directory(cache, facts["arch"])
    try:
        entry.write(private, facts, library)
        os.makedirs(os.path.dirname(destination), exist_ok=True)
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
