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

    def first_at_least(self, least: int) -> str | None:
        start, step = self._numbers.start, self._numbers.step
        found = start if start >= least else least + (start - least) % step
        return str(found) if found >= least and found in self._numbers else None


class Integers(Numbers):
    """The values of an open macro: all that a C++ literal holds. A compiler would cut a larger one short."""

    def __init__(self) -> None:
        super().__init__(range(-(2**63), 2**64))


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


def open_macros(variants: Sequence[Variant]) -> list[str]:
    """Those that take any integer."""
    axes = variants.axes if isinstance(variants, Product) else {}
    return [macro for macro, values in axes.items() if isinstance(values, Integers)]


def example(variants: Sequence[Variant]) -> Variant:
    """The first, but with 1 for each open macro."""
    opened = open_macros(variants)
    return tuple((macro, "1" if macro in opened else value) for macro, value in variants[0])


def first_at_least(values: Sequence[str], least: int) -> str | None:
    if isinstance(values, Numbers):
        return values.first_at_least(least)
    return next((value for value in values if int(value) >= least), None)


def count(items: Collection[object]) -> int:
    """len() cannot pass 2^63."""
    return items.size if isinstance(items, Product | Numbers) else len(items)


def summary(variants: Sequence[Variant]) -> str:
    """Short, however many there are."""
    if count(variants) > _SHOWN and isinstance(variants, Product):
        return " with ".join(f"{macro} of {_spell(values)}" for macro, values in variants.axes.items())
    return _first(map(describe_variant, variants), count(variants), "; ")


def _spell(values: Sequence[str]) -> str:
    return "any integer" if isinstance(values, Integers) else _first(values, count(values), ", ")


def _first(texts: Iterable[str], total: int, separator: str) -> str:
    shown = separator.join(itertools.islice(texts, _SHOWN))
    return shown if total <= _SHOWN else f"{shown} and {total - _SHOWN:,} more"
