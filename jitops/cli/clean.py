"""jitops clean"""

import argparse
import contextlib
import glob
import os
import re
import shutil
import tempfile
import time
from pathlib import Path

from jitops import devices
from jitops.base import settings
from jitops.build import commits, host_objects, index, inventory, layout, messages, publish, scratch, tuned
from jitops.cli import registry, tables
from jitops.cli.freshness import Freshness
from jitops.families.attention.aiter import catalogue, store

_DAY = 86400


def run(arguments: argparse.Namespace) -> int:
    cache = settings.cache_dir()
    names, declarations = registry.selection(arguments.modules)
    archs = devices.expand_archs(arguments.arch) if arguments.arch else inventory.archs_in(cache)
    everything = list(inventory.items(cache))
    items = [item for item in everything if item.arch in archs and (not names or item.module in names)]
    results = list(tuned.results_in(cache))
    for name in sorted(names - {item.module for item in everything} - {result.module for result in results}):
        messages.say(f"the cache has no module called {name}")
    if foreign := sum(item.foreign for item in items):
        messages.say(f"left alone: {tables.entries_text(foreign)} in another version's format")
    items = [item for item in items if not item.foreign]
    freshness = Freshness(declarations)
    results = [each for each in results if each.arch in archs and (not names or each.module in names)]
    results = _unwanted(results, arguments, freshness)
    if arguments.stale:
        items = [item for item in items if not (item.entry and freshness.is_current(item.entry))]
    if arguments.older_than is not None:
        cutoff = time.time() - arguments.older_than * _DAY
        items = [item for item in items if not item.entry or item.entry.manifest["built"] < cutoff]
    shared: list[inventory.Item] = []
    if arguments.commit is not None:
        commit = _one_commit(arguments.commit, {used for item in everything for used in item.commits})
        shared = [item for item in items if commit in item.commits and len(item.commits) > 1]
        items = [item for item in items if item.commits == [commit]]

    removed = freed = 0
    for item in items:
        size = inventory.size_of(item.directory)
        if arguments.dry_run:
            print(item.directory)
        elif not _remove(item):
            continue
        removed, freed = removed + 1, freed + size
    forgotten = [result for result in results if _remove_result(result, dry_run=arguments.dry_run)]
    freed += sum(result.size for result in forgotten)
    if not arguments.dry_run:
        for item in shared:
            _unlink(commits.record_path(item.directory, commit))
        partial = arguments.stale or arguments.older_than is not None or arguments.commit is not None
        for arch in archs:
            left = list(inventory.items(cache, [arch]))
            _tidy_index(cache, arch, left)
            if not any(item.module in (catalogue.FORWARD, catalogue.BACKWARD) for item in left):
                store.remove_all(cache, arch)
            host_objects.remove(cache, arch, names)
            _tidy(cache, arch, names, with_logs=not partial)
        _remove_abandoned_scratch()

    verbs = ("Would remove", "free") if arguments.dry_run else ("Removed", "freed")
    gone = tables.entries_text(removed) + f" and {tuned.count_text(len(forgotten))}," * bool(forgotten)
    print(f"{verbs[0]} {gone} and {verbs[1]} {tables.size_text(freed)} in {cache}")
    if shared:
        print(f"Kept {tables.entries_text(len(shared))} that other commits use")
    return 0 if removed == len(items) and forgotten == results else 1


def _unwanted(
    results: list[tuned.Result], arguments: argparse.Namespace, freshness: Freshness
) -> list[tuned.Result]:
    if foreign := sum(result.foreign for result in results):
        messages.say(f"left alone: {tuned.count_text(foreign)} in another version's format")
    # No commit is recorded as using a result.
    results = [result for result in results if not result.foreign and arguments.commit is None]
    if arguments.stale:
        results = [result for result in results if not freshness.is_current_result(result)]
    if arguments.older_than is not None:
        cutoff = time.time() - arguments.older_than * _DAY
        results = [result for result in results if not result.facts or result.facts["tuned"] < cutoff]
    return results


def _remove_result(result: tuned.Result, *, dry_run: bool) -> bool:
    if dry_run:
        print(result.path)
        return True
    try:
        Path(result.path).unlink(missing_ok=True)
    except OSError as error:
        messages.say(f"cannot remove {result.path}: {error.strerror}")
        return False
    _remove_if_empty(question := os.path.dirname(result.path))
    _remove_if_empty(os.path.dirname(question))
    return True


def _one_commit(text: str, recorded: set[str]) -> str:
    """From a prefix of a recorded commit, or any name that the current directory's repository knows."""
    is_prefix = re.fullmatch(r"[0-9a-fA-F]{4,64}", text)
    matches = sorted(commit for commit in recorded if is_prefix and commit.startswith(text.lower()))
    if len(matches) > 1:
        raise ValueError(f"{text} is the start of several commits: {', '.join(matches)}")
    if found := matches[0] if matches else commits.resolve(text) or (text if is_prefix else None):
        return found
    raise ValueError(f"{text!r} is not a commit: pass one that `jitops list` shows")


def _remove(item: inventory.Item) -> bool:
    try:
        publish.remove(item.directory)
    except OSError as error:
        messages.say(f"cannot remove {item.directory}: {error.strerror}")
        return False
    for commit in item.commits:
        _unlink(commits.record_path(item.directory, commit))
    return True


def _tidy_index(cache: str, arch: str, left: list[inventory.Item]) -> None:
    """Removes the records that lead to no entry. A build that loses its record is only repeated."""
    top = layout.index(cache, arch)
    folders = [os.path.join(top, key) for key in inventory.subdirectories(top) if layout.KEY.fullmatch(key)]
    records = [os.path.join(folder, name) for folder in folders for name in layout.names_in(folder)]
    needed = {index.record_of(item.entry) for item in left if item.entry}
    for path in records:
        if (
            re.fullmatch(r"[0-9a-f]{16}\.json", os.path.basename(path))
            and path not in needed
            and index.is_known(path)
        ):
            _unlink(path)
    for folder in [*folders, top]:
        _remove_if_empty(folder)


def _tidy(cache: str, arch: str, names: set[str], *, with_logs: bool) -> None:
    """Removes leftovers and empty directories. A build survives losing its lock or private directory."""
    for _, parent in inventory.keys_in(cache, arch):
        for name in inventory.subdirectories(parent):
            if layout.ENTRY_NAME.match(name) and name.endswith(publish.REMOVED_SUFFIX):
                shutil.rmtree(os.path.join(parent, name), ignore_errors=True)
        _remove_if_empty(parent)
    housekeeping = layout.housekeeping(cache, arch)
    if not os.path.isdir(housekeeping):
        return
    for kind in ("locks", "logs", "private") if with_logs else ():
        for name in layout.names_in(os.path.join(housekeeping, kind)):
            path, key = os.path.join(housekeeping, kind, name), layout.KEY.match(name)
            if key and (not names or key[1] in names):
                _unlink(path)
            elif kind == "private" and not names:
                with contextlib.suppress(OSError):
                    publish.remove(path)
    for directory, _, _ in os.walk(housekeeping, topdown=False):
        _remove_if_empty(directory)
    _remove_if_empty(os.path.join(cache, arch))


def _remove_abandoned_scratch() -> None:
    """What is left in the temporary directory when a whole job is killed, or its machine stops."""
    with contextlib.suppress(OSError):
        for path in glob.glob(os.path.join(glob.escape(tempfile.gettempdir()), f"{scratch.PREFIX}*")):
            if (
                os.path.exists(os.path.join(path, "build.ninja"))
                and os.lstat(path).st_mtime < time.time() - _DAY
            ):
                shutil.rmtree(path, ignore_errors=True)


def _unlink(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def _remove_if_empty(directory: str) -> None:
    with contextlib.suppress(OSError):
        os.rmdir(directory)
