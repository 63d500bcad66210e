"""The names under torch.ops. A name runs the latest op that was declared with it.

No op is ever undefined, since torch crashes when it calls one that is gone. So each declaration defines an
op of its own, and the name in Python's namespace is pointed at it.
"""

import itertools
import re
from collections.abc import Callable
from typing import cast

import torch

from jitops.base.torch_private import Overload

# Gives a declaration's kernels to an op, which that declaration calls from then on.
Implement = Callable[[torch.library.Library, Overload], None]


class Namespace:
    def __init__(self, name: str, tags: tuple[torch.Tag, ...] = ()) -> None:
        self._tags = (torch.Tag.pt2_compliant_tag, *tags)
        self._library = torch.library.Library(name, "FRAGMENT")
        self._ops = getattr(torch.ops, name)
        self._taken: set[str] = set()
        self._owners: dict[str, tuple[str, Implement]] = {}  # by their op's name in the dispatcher

    def declare(self, name: str, schema: str, implement: Implement) -> None:
        name = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")
        if name not in self._taken:
            self._define(name, schema, implement)
            return
        latest = self._define(self._spare(name, 2), schema, implement)
        if owner := self._owners.pop(name, None):
            # A traced graph finds its ops by name, so this one must leave the name to keep its own code.
            moved = self._define(self._spare(name, 1), *owner)
            self._overload(name).__dict__ = vars(moved)  # for whoever kept its `.overload`
        setattr(self._ops, name, latest.overloadpacket)

    def _spare(self, name: str, first: int) -> str:
        return next(spare for n in itertools.count(first) if (spare := f"{name}_{n}") not in self._taken)

    def _define(self, name: str, schema: str, implement: Implement) -> Overload:
        self._library.define(name + schema, tags=self._tags)
        self._taken.add(name)
        self._owners[name] = schema, implement
        implement(self._library, overload := self._overload(name))
        return overload

    def _overload(self, name: str) -> Overload:
        return cast(Overload, getattr(self._ops, name).default)
