"""The variants that a module declares. A product of values is never spelt out, so it may be of any size."""

import functools
import itertools
import operator
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, overload

from jitops.build.recipe import Variant, describe_variant

_SHOWN = 12


class Numbers(Sequence[str]):
    """A range, as the text of macros."""

    def __init__(self, numbers: range) -> None:
        self._numbers = numbers
        self.size = (numbers[-1] - numbers[0]) // numbers.step + 1 if numbers else 0

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: Any) -> Any:
        found = self._numbers[index]
        return Numbers(found) if isinstance(found, range) else str(found)

    def __contains__(self, text: object) -> bool:
        return bool(re.fullmatch(r"0|-?[1-9][0-9]{0,99}", str(text))) and int(str(text)) in self._numbers


class Product(Sequence[Variant]):
    """Every combination of the macros' values. The last macro counts fastest."""

    def __init__(self, axes: Mapping[str, Sequence[str]]) -> None:
        self.axes = dict(axes)
        self.size = functools.reduce(operator.mul, map(count, axes.values()), 1)

    def __len__(self) -> int:
        return self.size

    def __bool__(self) -> bool:
        return self.size > 0

    @overload
    def __getitem__(self, index: int) -> Variant: ...
    @overload
    def __getitem__(self, index: slice) -> list[Variant]: ...
    def __getitem__(self, index: int | slice) -> Variant | list[Variant]:
        if isinstance(index, slice):
            return [self[i] for i in range(self.size)[index]]
        rest, chosen = range(self.size)[index], []
        for macro, values in reversed(self.axes.items()):
            rest, place = divmod(rest, count(values))
            chosen.append((macro, values[place]))
        return tuple(reversed(chosen))

    def __contains__(self, variant: Any) -> bool:
        macros = [macro for macro, _ in variant]
        return macros == list(self.axes) and all(value in self.axes[macro] for macro, value in variant)


class AsDicts(Sequence[dict[str, str]]):
    """What Module.variants gives where a list would be too long."""

    def __init__(self, variants: Sequence[Variant]) -> None:
        self._variants = variants

    def __len__(self) -> int:
        return len(self._variants)

    def __getitem__(self, index: Any) -> Any:
        found = self._variants[index]
        return list(map(dict, found)) if isinstance(index, slice) else dict(found)

    def __iter__(self) -> Iterator[dict[str, str]]:
        return map(dict, self._variants)


def count(items: Collection[object]) -> int:
    """len() cannot pass 2^63."""
    return items.size if isinstance(items, Product | Numbers) else len(items)


def summary(variants: Sequence[Variant]) -> str:
    """Short, however many there are."""
    if count(variants) > _SHOWN and isinstance(variants, Product):
        axes = variants.axes.items()
        return " with ".join(f"{macro} of {_first(values, count(values), ', ')}" for macro, values in axes)
    return _first(map(describe_variant, variants), count(variants), "; ")


def _first(texts: Iterable[str], total: int, separator: str) -> str:
    shown = separator.join(itertools.islice(texts, _SHOWN))
    return shown if total <= _SHOWN else f"{shown} and {total - _SHOWN:,} more"
