"""Getting libraries into the cache: each is found, built here, or awaited from another process."""

import contextlib
import itertools
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence

from jitops.base import forking, limits, settings
from jitops.base.errors import BuildError, Error, NoCompilerError, ToolchainError
from jitops.build import commits, diagnosis, lookup, machine, messages, ninja, publish, toolchains
from jitops.build.entry import Entry
from jitops.build.inputs import File, Inputs
from jitops.build.locks import BuildLock
from jitops.build.recipe import Recipe
from jitops.build.remedy import Remedy
from jitops.build.scratch import Scratch
from jitops.build.survey import Changed, Survey, Untraced
from jitops.build.toolchains import Toolchain
from jitops.build.workspace import LIBRARY, Workspace

# A lock's holder may be stopped or on a dead node. After this long a waiter builds for itself.
PATIENCE_SECONDS = 300.0
_POLL_SECONDS = 0.02
_MAX_ATTEMPTS = 4
_LARGEST_BATCH = 512

_untraceable: set[str] = set()  # toolchains, by digest


class Target:
    """One library on its way into the cache."""

    inputs: Inputs
    toolchain: Toolchain
    lock: BuildLock

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.outcome: Entry | Error | None = None
        self.attempts = 0  # 0 for a hit
        self.remedy = Remedy()
        self.files_after_last_attempt: dict[str, File | None] = {}

    def result(self) -> Entry:
        if isinstance(self.outcome, Entry):
            return self.outcome
        raise self.outcome or Error(f"{self.recipe} was not built")


def build(
    recipes: Sequence[Recipe],
    *,
    jobs: int | None = None,
    on_done: Callable[[Target], None] | None = None,
    misfits: Sequence[str] = (),
) -> list[Target]:
    """Builds all that is missing, many to a ninja run. One library's failure does not stop the others."""
    limits.check_library_count(len(recipes))
    targets = [Target(recipe) for recipe in recipes]
    with forking.held_off():
        _Builder(jobs, on_done, misfits).finish(targets)
    return targets


class _Builder:
    def __init__(
        self, jobs: int | None, on_done: Callable[[Target], None] | None, misfits: Sequence[str]
    ) -> None:
        self.cache = settings.cache_dir()
        self.jobs, self.on_done, self.misfits = jobs, on_done, misfits

    def finish(self, targets: list[Target]) -> None:
        for target in targets:
            with self._failures_of(target):
                if not self._find(target):
                    self._prepare(target)
        waiting_since = None
        while pending := [target for target in targets if target.outcome is None]:
            impatient = waiting_since is not None and time.monotonic() - waiting_since > PATIENCE_SECONDS
            if impatient:
                messages.say(f"{_names(pending)} is still locked, so building it here too")
            # Each lock takes a descriptor.
            batch = max(1, min(machine.free_descriptors() // 4, _LARGEST_BATCH))
            try:
                free = (target for target in pending if target.lock.try_acquire() or impatient)
                claimed = list(itertools.islice(free, batch))
                self._compile(claimed)
            finally:
                for target in pending:
                    target.lock.release()
            if claimed:
                waiting_since = None
                continue
            if waiting_since is None:
                waiting_since = time.monotonic()
                messages.say(f"waiting for another process or thread that is building {_names(pending)}")
            with forking.allowed():
                time.sleep(_POLL_SECONDS)

    @contextlib.contextmanager
    def _failures_of(self, target: Target) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self._settle(target, error)

    def _settle(self, target: Target, outcome: Entry | Error) -> None:
        target.outcome = outcome
        if isinstance(outcome, Entry):
            commits.note(outcome, target.recipe)
        if self.on_done:
            self.on_done(target)

    def _find(self, target: Target) -> bool:
        target.inputs = Inputs(target.recipe)
        try:
            target.toolchain = toolchains.for_recipe(target.recipe)
            found = lookup.for_build(self.cache, target.inputs, target.toolchain, is_exact=bool(self.misfits))
        except ToolchainError as error:
            found = None if self.misfits else next(lookup.for_call(target.inputs), None)
            if not found:
                raise NoCompilerError(messages.not_built(target.recipe, str(error), self.misfits)) from None
        if found:
            self._settle(target, found)
        return found is not None

    def _prepare(self, target: Target) -> None:
        recipe = target.recipe
        try:
            self.ninja = ninja.find()
            publish.check_writable(self.cache, recipe.arch)
        except ToolchainError as error:
            raise NoCompilerError(messages.not_built(recipe, str(error), self.misfits)) from None
        except OSError as error:
            raise diagnosis.unwritable(recipe, self.cache, error, "JITOPS_CACHE_DIR") from None
        target.lock = BuildLock(self.cache, recipe.arch, target.inputs.key)

    def _compile(self, claimed: list[Target]) -> None:
        for target in claimed:
            with self._failures_of(target):
                self._find(target)  # the lock's last holder has probably built it
        if not (missing := [target for target in claimed if target.outcome is None]):
            return
        messages.say(f"compiling {_names(missing)}")
        try:
            with ninja.prepare(self.ninja, self.jobs or ninja.default_jobs()) as scratch:
                self._compile_in(scratch, missing)
        except BrokenPipeError:
            raise  # of the progress report
        except OSError as error:
            for target in missing:
                if target.outcome is None:
                    where = tempfile.tempdir or "any temporary directory"
                    self._settle(target, diagnosis.unwritable(target.recipe, where, error, "TMPDIR"))

    def _compile_in(self, scratch: Scratch, missing: list[Target]) -> None:
        staged: list[tuple[Target, Workspace]] = []
        for index, target in enumerate(missing):
            with self._failures_of(target):
                target.attempts += 1
                workspace = Workspace(
                    scratch.directory / f"w{index}",
                    target.inputs,
                    target.toolchain,
                    may_trace=target.toolchain.digest not in _untraceable,
                    # A ninja file has no way to spell the end of a line.
                    cache=self.cache if self.cache.isprintable() else None,
                    follows_another=index > 0,
                )
                target.remedy.apply(workspace)
                staged.append((target, workspace))
        for outcome in ninja.run(scratch, [space for _, space in staged]) if staged else ():
            target, workspace = staged[outcome.workspace]
            if settings.verbose():
                messages.say(f"{target.recipe}:\n{outcome.log.rstrip()}")
            with self._failures_of(target):
                if outcome.succeeded:
                    self._publish(target, workspace)
                elif not target.remedy.learn(workspace, outcome.log):
                    raise diagnosis.explain(workspace, target.remedy.collision_log or outcome.log, self.cache)
            target.lock.release()

    def _publish(self, target: Target, workspace: Workspace) -> None:
        """Leaves the target pending, to be built again, if its inputs changed meanwhile."""
        try:
            survey = Survey(workspace)
            footprint = survey.footprint(target.files_after_last_attempt)
        except Untraced:
            _untraceable.add(target.toolchain.digest)
            return
        except Changed as change:
            if target.attempts >= _MAX_ATTEMPTS:
                raise BuildError(
                    f"cannot build {target.recipe}: its files changed during each of {_MAX_ATTEMPTS} tries: "
                    f"{change}"
                ) from None
            target.files_after_last_attempt = survey.files()
            messages.say(f"an input of {target.recipe} changed while it was compiled: {change}")
            return
        workspace.keep_host_objects(survey.depends_only_on_its_text)
        library = (workspace.directory / LIBRARY).read_bytes()
        try:
            entry = publish.publish(self.cache, target.inputs, target.toolchain, footprint, library)
        except OSError as error:
            raise diagnosis.unwritable(target.recipe, self.cache, error, "JITOPS_CACHE_DIR") from None
        self._settle(target, entry)


def _names(targets: Sequence[Target]) -> str:
    return str(targets[0].recipe) if len(targets) == 1 else f"{len(targets)} libraries"
