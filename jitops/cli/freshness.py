"""Whether today's sources and compiler would use a cache entry, and if not, what changed."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from jitops.base import archs, settings
from jitops.base.errors import Error
from jitops.build import inputs, layout, lookup, toolchains, tuned
from jitops.build.entry import Entry
from jitops.build.footprint import Footprint
from jitops.build.inputs import Files, Inputs
from jitops.build.recipe import Variant, suits_nvrtc
from jitops.build.toolchains import Toolchain
from jitops.loader.declaration import Declaration

_OLD_FORMAT = "jitops 0.1 built it, and did not record where the compiler looked for headers"


class Freshness:
    """Judges by a module's declaration where one is known, and else by the files that its manifest names."""

    def __init__(self, declarations: Sequence[Declaration]) -> None:
        self._declarations = declarations
        # Entries share most of their files, and all of their few toolchains.
        self._files = cache(lambda roots: Files(dict(roots)))
        self._toolchain = cache(lookup.required_toolchain)
        self._declared = cache(self._inputs_today)

    def is_current(self, entry: Entry) -> bool:
        manifest = entry.manifest
        if self.toolchain_change(entry):
            return False
        variant = tuple(manifest["variant"].items())
        is_debug = inputs.DEBUG_FLAGS in manifest["inputs"]
        for today in self._declared(manifest["module"], manifest["arch"], variant, is_debug):
            if today.description == manifest["inputs"] and not self._footprint_changes(entry, today):
                return True
        origins = [d.declared_in for d in self._declarations if d.name == manifest["module"]]
        return manifest["declared_in"] not in origins and not self.recorded_changes(entry)

    def is_current_result(self, result: tuned.Result) -> bool:
        """A result of tuning goes by the code alone, and outlives a compiler."""
        if not result.facts:
            return False
        if any(map(result.is_for, self._declared(result.module, result.arch, result.winner, False))):
            return True
        origins = [d.declared_in for d in self._declarations if d.name == result.module]
        is_judged = result.facts["code"]["inputs"] and result.facts["declared_in"] in origins
        return not is_judged and result.files_hold(self._files(tuple(result.facts["roots"].items())))

    def toolchain_change(self, entry: Entry) -> list[str]:
        toolchain = self._required_toolchain(entry) if entry.footprint else None
        return (
            _differences("the toolchain's", entry.manifest["toolchain"], toolchain.identity)
            if toolchain
            else []
        )

    def recorded_changes(self, entry: Entry) -> list[str]:
        files = self._files(tuple(entry.manifest["roots"].items()))
        declared = {
            label: state
            for label, state in entry.manifest["inputs"]["files"].items()
            if not label.startswith(f"{inputs.INLINE}/")
        }
        found = Footprint({}, {}, declared, {}).changes(files, could_build=True)
        return list(dict.fromkeys([*found, *self._footprint_changes(entry, files)]))

    def changes(self, entry: Entry, today: Inputs) -> list[str]:
        if not entry.footprint:
            return [_OLD_FORMAT]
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
                found.append(f"{os.path.normpath(today.path(label))} {verb}")
        # Labels mean other files once the roots have changed.
        if entry.manifest["roots"].keys() == today.roots.keys():
            found += self._footprint_changes(entry, today)
        found += _differences("the macro", then.pop("defines"), now.pop("defines"))
        found += _differences("the variable", then.pop("environment"), now.pop("environment"))
        found += _differences("the", then, now)
        return list(dict.fromkeys(found + self.toolchain_change(entry)))

    def _required_toolchain(self, entry: Entry) -> Toolchain | None:
        if layout.split(entry.directory)[0] in settings.prebuilt_dirs():
            return None
        arch, first_root = entry.manifest["arch"], entry.manifest["roots"].get("d0", "")
        is_by_nvrtc = toolchains.is_nvrtc(entry.manifest["toolchain"])
        return self._toolchain(archs.backend_of(arch), is_by_nvrtc, suits_nvrtc(arch, first_root))

    def _footprint_changes(self, entry: Entry, files: Files) -> list[str]:
        if not entry.footprint:
            return [_OLD_FORMAT]
        return list(entry.footprint.changes(files, could_build=bool(self._required_toolchain(entry))))

    def _inputs_today(self, module: str, arch: str, variant: Variant, is_debug: bool) -> list[Inputs]:
        found = []
        for declaration in self._declarations:
            if declaration.name == module and variant in declaration.variants:
                with contextlib.suppress(Error):
                    found.append(Inputs(declaration.recipe(variant, arch), is_debug=is_debug))
        return found


def _differences(kind: str, then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    def shown(values: Mapping[str, Any], name: str) -> str:
        return repr(values[name]) if name in values else "unset"

    changed = [name for name in sorted(then.keys() | now.keys()) if then.get(name) != now.get(name)]
    return [f"{kind} {name} went from {shown(then, name)} to {shown(now, name)}" for name in changed]
