"""jitops list"""

import argparse
import json
import time
from typing import Any

from jitops.build import inventory, lookup, messages, toolchains, tuned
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
        "built": manifest and _time_text(manifest["built"]),
        "current": item.entry is not None and freshness.is_current(item.entry),
        # Only where there are some, so that other records stay as they were.
        **({"objects": objects} if manifest and (objects := catalogue.objects_in(manifest)) else {}),
    }


def _result_record(result: tuned.Result, freshness: Freshness) -> dict[str, Any]:
    """With the keys of an entry's record, where the variant is the winner."""
    facts = result.facts
    return {
        "module": result.module,
        "variant": dict(result.winner) if facts else {},
        "arch": result.arch,
        "commits": [],
        "toolchain": None,
        "path": result.path,
        "bytes": result.size,
        "built": _time_text(facts["tuned"]) if facts else None,
        "current": freshness.is_current_result(result),
        "tuned": {name: facts.get(name) for name in ("op", "card", "key", "timings")},
    }


def _time_text(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def _state(record: dict[str, Any]) -> str:
    return "current" if record["current"] else "stale" if record["built"] else "damaged"


def _result_row(record: dict[str, Any]) -> list[str]:
    facts = record["tuned"]
    cells = [
        record["module"],
        facts["op"],
        facts["key"],
        describe_variant(tuple(record["variant"].items())),
        facts["timings"] and f"{facts['timings'][0]['microseconds']:,.1f} us",
        record["arch"],
        _state(record),
        record["built"],
        facts["card"],
    ]
    return [cell or "-" for cell in cells]


def _row(record: dict[str, Any]) -> list[str]:
    objects = {"objects": digest_of(record["objects"])[:8]} if "objects" in record else {}
    return [
        record["module"],
        describe_variant(tuple((record["variant"] | objects).items())) or "-",
        record["arch"],
        _state(record),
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
    results = [
        each for cache in caches for each in tuned.results_in(cache) if not names or each.module in names
    ]
    winners = [_result_record(result, freshness) for result in results if not result.foreign]
    for name in sorted(names - {item.module for item in items} - {result.module for result in results}):
        messages.say(f"no cache has a module called {name}")
    if foreign := len(items) - len(records):
        messages.say(f"not shown: {tables.entries_text(foreign)} in another version's format")
    if foreign := len(results) - len(winners):
        messages.say(f"not shown: {tuned.count_text(foreign)} in another version's format")
    if arguments.json:
        print(json.dumps(records + winners, indent=1))
        return 0
    if records:
        header = ["MODULE", "VARIANT", "ARCH", "STATE", "SIZE", "BUILT", "COMMITS", "TOOLCHAIN"]
        tables.print_table([header, *sorted(map(_row, records))])
    if winners:
        print(end="\n" * bool(records))
        header = ["MODULE", "OP", "KEY", "WINNER", "TIME", "ARCH", "STATE", "TUNED", "CARD"]
        tables.print_table([header, *sorted(map(_result_row, winners))])
    size = tables.size_text(sum(record["bytes"] for record in records + winners))
    listed = tables.entries_text(len(records)) + f" and {tuned.count_text(len(winners))}" * bool(winners)
    print(f"{listed}, {size}, in {' and '.join(caches)}")
    return 0
