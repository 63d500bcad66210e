"""Ranking an op's candidates on one device: by a stored result, or else by building and timing them."""

import contextlib
import os
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from jitops import devices
from jitops.base import forking, settings
from jitops.base.errors import Error, NotBuiltError, ToolchainError
from jitops.build import lookup, messages, tuned
from jitops.build.inputs import Inputs
from jitops.build.recipe import Variant, describe_variant
from jitops.loader.library import Library
from jitops.loader.module import Module, prove_buildable
from jitops.pytorch import timing
from jitops.pytorch.stubs import StubSignature

_POLL_SECONDS = 0.02


class Ranking(NamedTuple):
    variants: list[Variant]  # best first
    is_final: bool  # or else a later call may do better


class _Failure(NamedTuple):
    reason: str
    is_unbuilt: bool  # nothing is known against it, but it cannot be built here


class Contest:
    def __init__(self, module: Module, export: str, signature: StubSignature, device: torch.device) -> None:
        self._module, self._declaration = module, module._declaration
        self._export, self._signature, self._device = export, signature, device
        gpu_type = devices.ROCM if torch.version.hip else devices.CUDA
        self._place = (devices.HOST, 0) if device.type == "cpu" else (gpu_type, device.index)
        self._arch = devices.of(*self._place).arch
        self._failures: dict[Variant, _Failure] = {}  # so that no key builds a broken candidate again
        self._has_warned = False

    @forking.held_off()
    def rank(self, candidates: list[Variant], key: str, arguments: Sequence[Any]) -> Ranking:
        """Among those that the module has. `arguments` are the export's, and are left as they are."""
        card = timing.card_of(self._device)
        question = tuned.Question(
            self._module.name, self._arch, self._signature.name, card, key, tuple(candidates)
        )
        candidates = self._offered(candidates)
        if stored := self._stored(question):
            return stored
        if not _may_time() or len(candidates) == 1:
            return self._untuned(candidates, is_final=True)
        if timing.is_capturing(self._device):
            self._warn(f"for {key}, since a graph is being captured: call it once before the capture")
            return self._untuned(candidates, is_final=False)
        # Before the lock, whose holder must not wait for a collective that a waiter has yet to join.
        timing.await_stream(self._device)
        with self._turn(question):
            return self._stored(question) or self._tune(question, arguments)

    def loads(self, variant: Variant) -> bool:
        """It is built if need be."""
        if variant not in self._failures:
            try:
                self._path_of(variant)
            except Error as error:
                self._note_failure(variant, error)
        return variant not in self._failures

    def _offered(self, variants: Iterable[Variant]) -> list[Variant]:
        return [variant for variant in dict.fromkeys(variants) if variant in self._module._variants]

    def _library(self, variant: Variant) -> Library:
        return self._module._narrow(variant)._only_library()

    def _path_of(self, variant: Variant) -> str:
        return self._library(variant).path_on(*self._place)

    def _note_failure(self, variant: Variant, error: Error) -> None:
        self._failures[variant] = _Failure(str(error), isinstance(error, NotBuiltError | ToolchainError))

    def _stored(self, question: tuned.Question) -> Ranking | None:
        for root in filter(None, [*lookup.all_caches(), self._declaration.prebuilt]):
            for result in tuned.answers(root, question):
                is_improvable = result.facts["partial"] and _may_time() and self._can_build(result.winner)
                if is_improvable or result.winner not in self._module._variants:
                    continue
                if self._is_for_this_code(result, root) and self.loads(result.winner):
                    return Ranking(self._offered([*result.ranking, *question.candidates]), is_final=True)
        return None

    def _can_build(self, variant: Variant) -> bool:
        if not self._declaration.sources:
            return False
        try:
            prove_buildable(self._declaration.recipe(variant, self._arch))
        except Error:
            return False
        return True

    def _is_for_this_code(self, result: tuned.Result, root: str) -> bool:
        with contextlib.suppress(Error):  # such as for sources that are absent
            if result.is_for(Inputs(self._declaration.recipe(result.winner, self._arch), is_debug=False)):
                return True
        if not (bundle := self._declaration.prebuilt) or not self.loads(result.winner):
            return False
        path = self._path_of(result.winner)
        is_bundled = os.path.realpath(path).startswith(os.path.join(os.path.realpath(bundle), ""))
        return is_bundled and (root == bundle or result.is_for_library(path))

    def _untuned(self, candidates: list[Variant], *, is_final: bool) -> Ranking:
        """In the author's order, from the first that can be had."""
        for index, variant in enumerate(candidates):
            if self.loads(variant):
                return Ranking(candidates[index:], is_final)
        # The call itself then says what is wrong, or falls back. Its sources may be mended before the next.
        self._failures.clear()
        return Ranking(candidates[:1], is_final=settings.fallback())

    def _tune(self, question: tuned.Question, arguments: Sequence[Any]) -> Ranking:
        candidates, signature = self._offered(question.candidates), self._signature
        has_compiled = self._build(candidates)
        built = list(filter(self.loads, candidates))
        if not built:
            return self._untuned(candidates, is_final=False)
        passed = signature.results_passed
        written = [*arguments[:passed], *(arguments[passed + index] for index in signature.mutated)]
        trials = {each: self._library(each).trial(self._export, signature.expectation()) for each in built}
        with torch.no_grad():
            try:
                stage = timing.Stage(arguments, written)
            except RuntimeError as error:
                self._warn(f"for {question.key}, since what it writes cannot be copied: {error}")
                return Ranking(built, is_final=True)
            seconds, failed = timing.race(stage, trials)
        if not seconds:
            return Ranking(built, is_final=False)  # the arguments are at fault, and the call will say how
        ranked = sorted(seconds, key=seconds.__getitem__)
        unusable = {each: self._failures[each] for each in candidates if each in self._failures}
        broken = {each: failure.reason for each, failure in unusable.items() if not failure.is_unbuilt}
        unbuilt = len(unusable) - len(broken)
        if not self._declaration.sources:
            unbuilt += len(question.candidates) - len(candidates)
        self._report(question, ranked[0], seconds, failed | broken, unbuilt)
        self._store(question, seconds, ranked[0], is_partial=unbuilt > 0)
        if has_compiled:
            self._library(ranked[0]).count_as_compiled()
        return Ranking([*ranked, *failed], is_final=True)

    def _build(self, candidates: list[Variant]) -> bool:
        """All that are missing, at once. Says whether any was compiled."""
        from jitops.build import builder
        from jitops.loader import loading

        if not self._can_build(candidates[0]):
            return False
        device = devices.of(*self._place)
        recipes = [self._declaration.recipe(v, self._arch) for v in candidates if v not in self._failures]
        targets = builder.build([recipe for recipe in recipes if not loading.load_if_cached(recipe, device)])
        for target in targets:
            if isinstance(target.outcome, Error):
                self._note_failure(target.recipe.variant, target.outcome)
        return any(target.attempts for target in targets)

    @contextlib.contextmanager
    def _turn(self, question: tuned.Question) -> Iterator[None]:
        """One process tunes, and the others then take its winner. The lock only saves work."""
        from jitops.build import builder, locks

        if not (cache := settings.cache_dir_or_none()):
            yield
            return
        lock = locks.BuildLock(cache, self._arch, question.name)
        deadline = time.monotonic() + builder.PATIENCE_SECONDS
        try:
            if not lock.try_acquire():
                messages.say(f"waiting for another process or thread that is tuning {question.op}")
                while not lock.try_acquire() and time.monotonic() < deadline:
                    with forking.allowed():
                        time.sleep(_POLL_SECONDS)
            yield
        finally:
            lock.release()

    def _store(
        self, question: tuned.Question, seconds: dict[Variant, float], winner: Variant, is_partial: bool
    ) -> None:
        try:
            recipe = self._declaration.recipe(winner, self._arch)
            tuned.store(settings.cache_dir(), question, seconds, recipe, self._path_of(winner), is_partial)
        except (OSError, Error) as error:
            messages.say(
                f"the next process must tune {question.op} again, as the result was not stored: {error}"
            )

    def _report(
        self,
        question: tuned.Question,
        winner: Variant,
        seconds: dict[Variant, float],
        failed: dict[Variant, str],
        unbuilt: int,
    ) -> None:
        for variant, reason in failed.items():
            messages.say(f"tuning {question.op} skips {describe_variant(variant)}: {_gist(reason)}")
        messages.say(
            f"tuned {question.op} for {question.key}: {describe_variant(winner)} takes "
            f"{seconds[winner] * 1e6:,.1f} us, the best of {len(seconds)}"
            + f", with {unbuilt} more that cannot be built here"
            * bool(unbuilt)
        )

    def _warn(self, why: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            message = f"jitops: {self._signature.name} runs its first candidate and is not tuned {why}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)


def _may_time() -> bool:
    """Debugging is of the variant that runs otherwise, and a stray access must not pass for a lost race."""
    return not (settings.no_tuning() or settings.debug())


def _gist(reason: str) -> str:
    """A compiler's first error, or else the first line."""
    lines = reason.splitlines() or [""]
    return next((line for line in lines if "error" in line), lines[0]).strip()
