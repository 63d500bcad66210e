"""Tables, which choose among an op's libraries. A table is plain data, so that C++ can evaluate it too."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from jitops.base import limits
from jitops.build.recipe import Variant
from jitops.loader.declaration import macro_text
from jitops.loader.module import Module
from jitops.loader.variants import Integers, Product, first_at_least, open_macros

__all__ = ["Dtype", "Equals", "Given", "Longer", "Row", "Size", "Table", "Value"]

KIND = "KERNELS"  # the macro that names a row's kind of kernels


class Dtype(NamedTuple):
    """A tensor's dtype."""

    argument: str


class Size(NamedTuple):
    """One of a tensor's sizes. With `round_up`, the first variant whose macro is at least that will do."""

    argument: str
    dim: int
    round_up: bool = False


class Value(NamedTuple):
    """A number, text or dtype that is passed. With `names`, an integer stands for the name at that index."""

    argument: str
    names: Sequence[object] = ()


class Given(NamedTuple):
    """Whether any of these tensors is not None, or any of these numbers is not zero."""

    tensors: Sequence[str] = ()
    numbers: Sequence[str] = ()


class Equals(NamedTuple):
    """Whether an integer that is passed has this value."""

    argument: str
    value: int


class Longer(NamedTuple):
    """Whether one of a tensor's sizes is at least `least`, and at least `times` that of another tensor."""

    argument: str
    than: str
    dim: int
    times: int = 1
    least: int = 0


Condition: TypeAlias = Given | Equals | Longer
Fact: TypeAlias = Dtype | Size | Value | Condition


class Row(NamedTuple):
    """Serves a call if `when` and `same` hold, and the module has a variant that fits the facts."""

    module: Module
    when: Mapping[str, object] = {}
    same: Sequence[str] = ()  # facts that must be equal
    # Whether to pass it over unless a cache or bundle has a library of the module, and the call's can be had.
    if_built: bool = False
    label: str = ""  # its kind, if not the module's own
    optional: bool = False  # whether the next row takes over if its library is not built, and cannot be

    @property
    def kind(self) -> str:
        return self.label or dict(self.module._variants[0]).get(KIND, self.module.name)


class Table:
    """Facts about a call, by name, and rows from best to worst.

    A fact that is named like a macro gives that macro's value. `device` names the tensor whose arch a row
    must support, and is needed only if some row is for certain archs.

    `follows` is a table with the same dtypes and sizes among its facts. Once JITOPS_FALLBACK has taken a call
    of its op, calls of this table's with the same ones and device take their fallback too, as a backward
    follows its forward.
    """

    def __init__(
        self,
        facts: Mapping[str, Fact],
        rows: Sequence[Row | Module],
        device: str | None = None,
        follows: "Table | None" = None,
    ) -> None:
        self.facts, self.device = dict(facts), device
        self._rows = rows  # which may be found only when they are first asked for
        self.forced: str | None = None
        self.taken: list[str] | None = None
        self.on_watch: list[Callable[[], None]] = []  # for whoever remembers its choices
        self.follows = follows
        self.fallen_back: set[tuple[Any, ...]] = set()
        self._followers: list[Table] = []
        if follows:
            follows._followers.append(self)

    @property
    def rows(self) -> list[Row]:
        rows = [row if isinstance(row, Row) else Row(row) for row in self._rows]
        return sorted(rows, key=lambda row: row.kind != self.forced) if self.forced else rows

    def arguments(self) -> list[str]:
        return [*itertools.chain(*map(_arguments, self.facts.values())), *filter(None, [self.device])]

    def key_source(self) -> str:
        """A Python expression of the arguments, which gives the facts and then the device's index."""
        parts = [
            *map(_source, self.facts.values()),
            *([f"{self.device}.get_device()"] if self.device else []),
        ]
        return parts[0] if len(parts) == 1 else f"({', '.join(parts)})"

    def choose(self, key: Any) -> list[tuple[str, Module]]:
        """For what key_source() gave, the kind and variant of each row that serves. Raises if none does."""
        values = self._values(key)
        index = values.pop() if self.device else None
        device = None if index is None else "cpu" if index < 0 else f"cuda:{index}"
        rows = self.rows if device is None else self.rows_on(device)
        texts = {
            name: _text(fact, value) for (name, fact), value in zip(self.facts.items(), values, strict=True)
        }
        rows = [
            row for row in rows if all(texts[name] == macro_text(wanted) for name, wanted in row.when.items())
        ]
        rows = [row for row in rows if len({texts[name] for name in row.same}) <= 1]
        if not rows:
            raise ValueError(f"{self.rows[-1].module.name} has no kernels for these arguments on this device")
        found = [
            (row.kind, variant)
            for row in rows
            if (variant := self._variant(row.module, texts))
            and (not row.if_built or variant.available(device))
        ]
        if not found:
            raise self._refusal(rows, texts)
        return found

    def note_fallback(self, key: Any) -> None:
        if (library := self._library_part(key)) not in self.fallen_back:
            self.fallen_back.add(library)
            for follower in self._followers:
                follower._forget_choices()

    def follows_fallback(self, key: Any) -> bool:
        return self.follows is not None and self._library_part(key) in self.follows.fallen_back

    def rows_on(self, device: object) -> list[Row]:
        from jitops import devices

        arch = devices.named(device).arch
        rows = (row for row in self.rows if row.module._declaration.supports(arch))
        return [row for row in rows if not row.if_built or _was_ever_built(row.module, arch)]

    @contextlib.contextmanager
    def watching(self, force: str | None = None, into: list[str] | None = None) -> Iterator[list[str]]:
        """For tests and benchmarks: yields a list that gains the kind of kernels that each call ran.

        The rows of the kind `force` come first meanwhile. A call that they cannot serve still takes another.
        """
        outer, taken = (self.forced, self.taken), [] if into is None else into
        self._watch(force, taken)
        try:
            yield taken
        finally:
            self._watch(*outer)

    def _watch(self, forced: str | None, taken: list[str] | None) -> None:
        self.forced, self.taken = forced, taken
        self._forget_choices()

    def _forget_choices(self) -> None:
        for forget in self.on_watch:
            forget()

    def _values(self, key: Any) -> list[Any]:
        return list(key if len(self.facts) + bool(self.device) != 1 else [key])

    def _library_part(self, key: Any) -> tuple[Any, ...]:
        pairs = itertools.zip_longest(self.facts.values(), self._values(key))
        return tuple(value for fact, value in pairs if not isinstance(fact, Condition))

    def _variant(self, module: Module, texts: Mapping[str, str]) -> Module | None:
        variants = module._variants
        if unknown := [macro for macro in open_macros(variants) if macro not in self.facts]:
            raise TypeError(f"{module.name} takes any integer for {unknown[0]}, so its table needs that fact")
        if isinstance(variants, Product):
            values = [self._value(macro, axis, texts) for macro, axis in variants.axes.items()]
            found = tuple((m, v) for m, v in zip(variants.axes, values, strict=True) if v is not None)
        elif any(self._rounds_up(macro) for macro, _ in variants[0]):
            found = next((v for v in variants if all(self._fits(*pair, texts) for pair in v)), ())
        else:
            found = tuple((macro, texts.get(macro, value)) for macro, value in variants[0])
        return module._narrow(found) if found in variants else None

    def _value(self, macro: str, values: Sequence[str], texts: Mapping[str, str]) -> str | None:
        """The first that fits."""
        if self._rounds_up(macro):
            return first_at_least(values, int(texts[macro]))
        return text if (text := texts.get(macro, values[0])) in values else None

    def _rounds_up(self, macro: str) -> bool:
        return getattr(self.facts.get(macro), "round_up", False)

    def _fits(self, macro: str, value: str, texts: Mapping[str, str]) -> bool:
        if self._rounds_up(macro):
            return int(value) >= int(texts[macro])
        return texts.get(macro, value) == value

    def _refusal(self, rows: Sequence[Row], texts: Mapping[str, str]) -> Exception:
        """It blames the first argument that no variant takes, or else none that takes those before it."""
        variants = [dict(v) for row in rows for v in self._sample(row.module, texts)]
        asked = ",".join(f"{macro}={text}" for macro, text in texts.items() if macro in variants[-1])
        problem = f"{rows[-1].module.name} does not support {asked}"
        for macro in (macro for row in rows for macro in open_macros(row.module._variants)):
            if isinstance(fact := self.facts[macro], Dtype | Value) and texts[macro] not in Integers():
                return TypeError(f"{fact.argument} must be an integer, not {texts[macro]}: {problem}")
        for after_the_others in (False, True):
            for macro, fact in self.facts.items():
                offered = sorted(
                    {v[macro] for v in variants if macro in v}, key=lambda v: v.zfill(20 * v.isdigit())
                )
                if (
                    offered
                    and not isinstance(fact, Condition)
                    and not any(self._fits(macro, v, texts) for v in offered)
                ):
                    error = TypeError if isinstance(fact, Dtype) and not after_the_others else ValueError
                    return error(f"{_demand(fact, offered)}, not {texts[macro]}: {problem}")
                if after_the_others:
                    variants = [v for v in variants if macro not in v or self._fits(macro, v[macro], texts)]
        return ValueError(problem)

    def _sample(self, module: Module, texts: Mapping[str, str]) -> Sequence[Variant]:
        """Enough of its variants to tell which argument is to blame."""
        variants = module._variants
        if isinstance(variants, Product) and variants.size > limits.LIBRARIES_PER_COMMAND:
            fitting = {macro: self._value(macro, values, texts) for macro, values in variants.axes.items()}
            variants = Product({m: variants.axes[m] if v is None else [v] for m, v in fitting.items()})
        return variants[: limits.LIBRARIES_PER_COMMAND]


def _was_ever_built(module: Module, arch: str) -> bool:
    from jitops.loader import loading

    return loading.was_ever_built(module._declaration.recipe(module._variants[0], arch))


def _arguments(fact: Fact) -> Sequence[str]:
    if isinstance(fact, Given):
        return [*fact.tensors, *fact.numbers]
    return [fact.argument, fact.than] if isinstance(fact, Longer) else [fact.argument]


def _source(fact: Fact) -> str:
    if isinstance(fact, Equals):
        return f"{fact.argument} == {int(fact.value)}"
    if isinstance(fact, Longer):
        size, other = (f"{name}.shape[{int(fact.dim)}]" for name in (fact.argument, fact.than))
        return f"{int(fact.least)} <= {size} >= {int(fact.times)} * {other}"
    if isinstance(fact, Given):
        tests = [
            *(f"{name} is not None" for name in fact.tensors),
            *(f"{name} != 0" for name in fact.numbers),
        ]
        return " or ".join(tests)
    if isinstance(fact, Size):
        return f"{fact.argument}.shape[{int(fact.dim)}]"
    return f"{fact.argument}.dtype" if isinstance(fact, Dtype) else fact.argument


def _text(fact: Fact, value: Any) -> str:
    if isinstance(fact, Value) and value in range(len(fact.names)):
        value = fact.names[value]
    return macro_text(value)


def _demand(fact: Dtype | Size | Value, offered: list[str]) -> str:
    subject = f"{fact.argument}.shape[{fact.dim}]" if isinstance(fact, Size) else fact.argument
    if isinstance(fact, Size) and fact.round_up:
        return f"{subject} must be at most {max(map(int, offered))}"
    listed = offered if len(offered) <= 8 else [*offered[:7], f"one of {len(offered) - 7:,} others"]
    return f"{subject} must be {' or '.join(filter(None, [', '.join(listed[:-1]), listed[-1]]))}"
