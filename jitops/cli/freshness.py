"""Whether today's sources and compiler would use a cache entry, and if not, what changed."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from jitops import archs, settings
from jitops.build import inputs, layout, lookup
from jitops.build.entry import DamagedEntry, Entry, ForeignEntry
from jitops.build.entry import read as read_entry
from jitops.build.inputs import Inputs
from jitops.declaration import Declaration
from jitops.errors import Error


class Freshness:
    """Judges by a module's declaration where one is known, and else by the files that its manifest names."""

    def __init__(self, declarations: Sequence[Declaration]) -> None:
        self._declarations = declarations
        # Entries share most of their files, and all of their few toolchains.
        self._read = cache(inputs.try_read)
        self._toolchain = cache(lookup.required_toolchain)
        self._declared = cache(self._scan)

    def is_current(self, entry: Entry) -> bool:
        manifest = entry.manifest
        if self.toolchain_change(entry) or _is_superseded(entry):
            return False
        declared, origins = self._declared(manifest["module"], manifest["arch"])
        if today := declared.get(layout.split(entry.directory)[2]):
            return not self._changed_files(manifest["unscanned"], today.roots)
        return manifest["declared_in"] not in origins and not self.recorded_changes(entry)

    def toolchain_change(self, entry: Entry) -> list[str]:
        if entry.supplied or layout.split(entry.directory)[0] in settings.prebuilt_dirs():
            return []
        toolchain = self._toolchain(archs.backend_of(entry.manifest["arch"]))
        return (
            _differences("the toolchain's", entry.manifest["toolchain"], toolchain.identity)
            if toolchain
            else []
        )

    def recorded_changes(self, entry: Entry) -> list[str]:
        manifest = entry.manifest
        files = {
            label: sha
            for label, sha in manifest["inputs"]["files"].items()
            if not label.startswith(f"{inputs.INLINE}/")
        }
        return self._changed_files(files | manifest["unscanned"], manifest["roots"])

    def changes(self, entry: Entry, today: Inputs) -> list[str]:
        then, now = dict(entry.manifest["inputs"]), dict(today.description)
        old_files, new_files = then.pop("files"), now.pop("files")
        found = []
        for label in sorted(old_files.keys() | new_files.keys()):
            if old_files.get(label) != new_files.get(label):
                verb = (
                    "is new"
                    if label not in old_files
                    else "changed"
                    if label in new_files
                    else "is no longer used"
                )
                found.append(f"{os.path.normpath(inputs.locate(label, today.roots))} {verb}")
        found += _differences("the macro", then.pop("defines"), now.pop("defines"))
        found += _differences("the variable", then.pop("environment"), now.pop("environment"))
        found += _differences("the", then, now)
        return (
            found
            + self._changed_files(entry.manifest["unscanned"], today.roots)
            + self.toolchain_change(entry)
        )

    def _changed_files(self, hashes: Mapping[str, str], roots: Mapping[str, str]) -> list[str]:
        found = []
        for label, sha256 in hashes.items():
            file = self._read(path := inputs.locate(label, roots))
            if not file or file.sha256 != sha256:
                found.append(f"{os.path.normpath(path)} {'changed' if file else 'is gone'}")
        return found

    def _scan(self, module: str, arch: str) -> tuple[dict[str, Inputs], set[str | None]]:
        """Today's inputs by key, and the files that declare them."""
        declarations = [declaration for declaration in self._declarations if declaration.name == module]
        scanned = {}
        for declaration in declarations:
            for variant in declaration.variants:
                with contextlib.suppress(Error):
                    today = Inputs(declaration.recipe(variant, arch))
                    scanned[today.key] = today
        return scanned, {declaration.declared_in for declaration in declarations}


def _is_superseded(old: Entry) -> bool:
    """Whether its own cache has a sound library of the same sources with objects that were supplied later."""
    parent = os.path.dirname(old.directory)
    for name in filter(layout.ENTRY_NAME.fullmatch, layout.names_in(parent) if old.supplied else ()):
        with contextlib.suppress(DamagedEntry, ForeignEntry, OSError):
            new = read_entry(os.path.join(parent, name))
            if new.serial > old.serial and new.runs_with(old) and new.verify():
                return True
    return False


def _differences(kind: str, then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    def shown(values: Mapping[str, Any], name: str) -> str:
        return repr(values[name]) if name in values else "unset"

    changed = [name for name in sorted(then.keys() | now.keys()) if then.get(name) != now.get(name)]
    return [f"{kind} {name} went from {shown(then, name)} to {shown(now, name)}" for name in changed]
