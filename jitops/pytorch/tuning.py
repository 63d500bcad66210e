"""jitops.tune: an op that runs whichever of several variants is fastest."""

import numbers
import sys
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch

from jitops.base import limits, torch_private
from jitops.base.errors import Declined
from jitops.build.recipe import Variant, describe_variant
from jitops.loader import variants
from jitops.loader.declaration import Variants, listed_variants, macro_text
from jitops.loader.module import Module
from jitops.pytorch import timing
from jitops.pytorch.choosing import ByFunction, Exports, has_equal_variant
from jitops.pytorch.contest import Contest
from jitops.pytorch.stubs import StubSignature

Function = Callable[..., Any]


class Choice(NamedTuple):
    key: Hashable
    device: torch.device
    variant: dict[str, Any]


class Tuning:
    """What jitops.tune gives. `choices` lists what this process has settled on."""

    def __init__(self, module: Module, candidates: Variants, key: Callable[..., Hashable]) -> None:
        if not isinstance(module, Module):
            raise TypeError(f"jitops.tune takes a Module, not {module!r}")
        if not callable(key):
            raise TypeError(f"key must be a function of the op's arguments, not {key!r}")
        listed, declaration = listed_variants(candidates, "candidates"), module._declaration
        if opened := variants.open_macros(listed):
            raise TypeError(f"candidates must list the values of {opened[0]} to try")
        if not listed[0]:
            raise ValueError("candidates must name at least one macro")
        limits.check_library_count(variants.count(listed))
        for macro, value in dict.fromkeys(pair for candidate in listed for pair in candidate):
            # A module without sources has only what was exported, which may be no more than the winners.
            if macro not in declaration.macros or (
                declaration.sources and not declaration.takes(macro, value)
            ):
                raise ValueError(
                    f"{module.name} has no variant with {macro}={value}, so that cannot be a candidate. "
                    f"Its variants are {variants.summary(declaration.variants)}"
                )
        self.module, self.key = module, key
        self.choices: list[Choice] = []
        self._candidates = list(map(dict, listed))
        self._given_macros = [macro for macro in declaration.macros if macro not in self._candidates[0]]


def tune(module: Module, candidates: Variants, key: Callable[..., Hashable]) -> Tuning:
    """For @jitops.op, in place of the module: the op then runs the fastest candidate.

    candidates: values for some of the module's macros, written as its `variants` are. The op's `variant=`
        gives those of the others. The first candidate runs wherever tuning cannot.
    key: takes the stub's arguments, and gives a number, text, dtype or tuple. Each key is tuned once, at its
        first call, and the winner is stored in the cache.
    """
    return Tuning(module, candidates, key)


class _Settled(NamedTuple):
    contest: Contest
    ranking: list[Variant]
    is_final: bool


class ByTuning(Exports):
    """By what variant= gives, the author's key and the device."""

    def __init__(
        self,
        tuning: Tuning,
        chooser: Function | None,
        name: str,
        signature: StubSignature,
        fallback: Function | None,
    ) -> None:
        super().__init__(name, signature, fallback)
        if tuning._given_macros and not chooser:
            raise TypeError(
                f"{signature.name}: its candidates leave out {tuning._given_macros}, so pass variant=, "
                "a function that chooses them"
            )
        self.tuning, self.chooser, self.key = tuning, chooser, tuning.key
        self._untuned = ByFunction(tuning.module, chooser, name, signature, fallback)
        self._contests: dict[torch.device, Contest] = {}
        self._settled: dict[object, _Settled] = {}
        placed = [
            signature.names[i]
            for i in signature.single_tensors
            if signature.kinds[i].item is torch.Tensor and not signature.kinds[i].is_optional
        ]
        device = f"{placed[0]}.get_device()" if placed else "None"
        self.key_source = (
            f"({self._untuned.key_source}, __exports.key({', '.join(signature.names)}), {device})"
        )

    def __missing__(self, key: tuple[Any, Any, Any]) -> Function:
        if isinstance(key[0], Module):
            return self.setdefault(key, self._untuned[key[0]])
        if self._is_function(key[0]):
            return self._untuned[key[0]]
        first_call = self._first_call
        if torch_private.DYNAMO in sys.modules:  # which would trace it, after a break in a graph
            first_call = torch.compiler.disable(first_call)
        return partial(first_call, key)

    def recover(self, error: Exception, key: Any, *arguments: Any) -> Any:
        if isinstance(error, Declined) and not (isinstance(key[0], Module) or self._is_function(key[0])):
            contest, ranking, _ = self._settled[self._given(key[0]), key[1:]]
            for variant in filter(contest.loads, ranking[1:]):
                try:
                    return self._export(variant)(*arguments)
                except Declined:
                    continue
        return super().recover(error, key, *arguments)

    def _first_call(self, key: tuple[Any, Any, Any], *arguments: Any) -> Any:
        given = self._given(key[0])
        settled = self._settled.get((given, key[1:]))
        if not (settled and settled.is_final):
            device = timing.device_of(arguments)
            if device not in self._contests:
                self._contests[device] = Contest(self.tuning.module, self.name, self.signature, device)
            contest = self._contests[device]
            ranking = contest.rank(self._candidates(given), self._text_of(key[1]), arguments)
            settled = self._settled[given, key[1:]] = _Settled(contest, *ranking)
            if settled.is_final:
                chosen = self.tuning.module._as_choice(settled.ranking[0])
                self.tuning.choices.append(Choice(key[1], device, chosen))
        export = self._export(settled.ranking[0])
        if settled.is_final and not has_equal_variant(self.tuning.module, given):
            self[key] = export
        return export(*arguments)

    def _export(self, variant: Variant) -> Function:
        return self._untuned[self.tuning.module._narrow(variant)]

    @staticmethod
    def _is_function(choice: object) -> bool:
        return callable(choice) and not isinstance(choice, type)

    def _given(self, choice: object) -> Variant:
        """The macros that variant= chose."""
        declaration, macros = self.tuning.module._declaration, self.tuning._given_macros
        values = choice if isinstance(choice, tuple) else () if choice is None and not macros else (choice,)
        if len(values) != len(macros):
            raise ValueError(
                f"{self.signature.name}: variant= gave {choice!r}, but must give one value for each macro "
                f"that the candidates leave out: {macros}"
            )
        return tuple(
            (macro, declaration.text_of(macro, value)) for macro, value in zip(macros, values, strict=True)
        )

    def _candidates(self, given: Variant) -> list[Variant]:
        module, macros = self.tuning.module, self.tuning.module._declaration.macros
        merged = (candidate | dict(given) for candidate in self.tuning._candidates)
        spelt = [tuple((macro, values[macro]) for macro in macros) for values in merged]
        if any(variant in module._variants for variant in spelt):
            return spelt
        is_dtype = any(isinstance(getattr(torch, value, None), torch.dtype) for _, value in given)
        raise (TypeError if is_dtype else ValueError)(
            f"{module.name} does not support {describe_variant(given) or 'a call'} with any of the "
            f"candidates. Its variants are {variants.summary(module._variants)}"
        )

    def _text_of(self, key: object) -> str:
        """The same in every process."""
        if isinstance(key, tuple):
            return f"({', '.join(map(self._text_of, key))})"
        if key is None or isinstance(key, str):
            return repr(key)
        if isinstance(key, numbers.Real | torch.dtype):
            return macro_text(key)
        raise TypeError(
            f"{self.signature.name}: its key may hold numbers, text, dtypes, None and tuples, "
            f"but not a {type(key).__name__}"
        )
