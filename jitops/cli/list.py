"""jitops list"""

import argparse
import json
import time
from typing import Any

from jitops.build import inventory, lookup, messages, toolchains
from jitops.build.inputs import digest_of
from jitops.build.recipe import describe_variant
from jitops.cli import registry, tables
from jitops.cli.freshness import Freshness
from jitops.families.attention.aiter import catalogue


def _record(item: inventory.Item, freshness: Freshness) -> dict[str, Any]:
    manifest = item.entry.manifest if item.entry else None
    return {
        "module": item.module,
        "variant": manifest["variant"] if manifest else {},
        "arch": item.arch,
        "commits": item.commits,
        "toolchain": manifest and toolchains.describe(manifest["toolchain"]),
        "path": item.entry.library if item.entry else item.directory,
        "bytes": inventory.size_of(item.directory),
        "built": manifest and time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(manifest["built"])),
        "current": item.entry is not None and freshness.is_current(item.entry),
        # Only where there are some, so that other records stay as they were.
        **({"objects": objects} if manifest and (objects := catalogue.objects_in(manifest)) else {}),
    }


def _row(record: dict[str, Any]) -> list[str]:
    objects = {"objects": digest_of(record["objects"])[:8]} if "objects" in record else {}
    return [
        record["module"],
        describe_variant(tuple((record["variant"] | objects).items())) or "-",
        record["arch"],
        "current" if record["current"] else "stale" if record["built"] else "damaged",
        tables.size_text(record["bytes"]),
        record["built"] or "-",
        ",".join(commit[:8] for commit in record["commits"]) or "-",
        record["toolchain"] or "-",
    ]


def run(arguments: argparse.Namespace) -> int:
    names, declarations = registry.selection(arguments.modules)
    freshness = Freshness(declarations)
    caches = lookup.all_caches()
    items = [item for cache in caches for item in inventory.items(cache) if not names or item.module in names]
    records = [_record(item, freshness) for item in items if not item.foreign]
    for name in sorted(names - {item.module for item in items}):
        messages.say(f"no cache has a module called {name}")
    if foreign := len(items) - len(records):
        messages.say(f"not shown: {tables.entries_text(foreign)} in another version's format")
    if arguments.json:
        print(json.dumps(records, indent=1))
        return 0
    if records:
        header = ["MODULE", "VARIANT", "ARCH", "STATE", "SIZE", "BUILT", "COMMITS", "TOOLCHAIN"]
        tables.print_table([header, *sorted(map(_row, records))])
    size = tables.size_text(sum(record["bytes"] for record in records))
    print(f"{tables.entries_text(len(records))}, {size}, in {' and '.join(caches)}")
    return 0
