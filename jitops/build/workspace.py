"""The scratch directory in which one library is compiled.

Compilers are given only plain relative names there: a symlink for each directory, and for each source a line
that includes it through that. So no user's path reaches a shell, and a compiler cache hits wherever the tree
is.
"""

import os
import re
import shlex
import sys
import time
from collections.abc import Callable
from pathlib import Path

from jitops.base import limits, settings
from jitops.base.errors import BuildError
from jitops.build import commands, embedding, host_objects, nvrtc, tracing
from jitops.build.commands import Step, Unit
from jitops.build.inputs import Inputs
from jitops.build.recipe import BINARY_SUFFIXES, DEVICE_SUFFIXES, Source
from jitops.build.toolchains import Toolchain

LIBRARY = "library.so"
_EMBEDDED = "jitops_objects.s"


class Workspace:
    def __init__(
        self,
        directory: Path,
        inputs: Inputs,
        toolchain: Toolchain,
        *,
        may_trace: bool,
        cache: str | None = None,
        follows_another: bool = False,
    ) -> None:
        """Host objects are shared through `cache`, also with a workspace that this one follows in its run."""
        self.directory, self.inputs, self.toolchain = directory, inputs, toolchain
        self._cache, self._follows_another = cache, follows_another
        self.started = time.time_ns()
        recipe = inputs.recipe
        if toolchain.is_nvcc:
            where = str(directory.parent)
            commands.check_nvcc_text("the temporary directory", where, "set TMPDIR to another")
        directory.mkdir()
        # clang reads what .incbin names as it reads a header.
        embedded = (os.path.getsize(file.path) for file in recipe.depends)
        self._tracing = tracing.variables(directory, max([limits.TEXT_BYTES, *embedded]))
        self._with_depfiles = not (may_trace and self._tracing) or recipe.backend == "cpu"
        for name, path in inputs.roots.items():
            (directory / name).symlink_to(path)
        defines = "".join(f"#define {name} {value}\n" for name, value in recipe.defines)
        (directory / commands.DEFINES_HEADER).write_bytes(defines.encode(errors="surrogateescape"))
        if toolchain.nvrtc:
            (directory / nvrtc.STAND_INS_FOLDER).mkdir()
            for name in nvrtc.STAND_INS:
                (directory / nvrtc.STAND_INS_FOLDER / name).touch()
        named = [*((None, source) for source in recipe.sources), *recipe.code_objects]
        self.units = [self._stage(index, name, source) for index, (name, source) in enumerate(named)]
        self.steps = self._plan()
        self._by_output = {step.output: step for step in self.steps}

    def _stage(self, index: int, code_object: str | None, source: Source) -> Unit:
        arch, binary = self.inputs.recipe.arch, source.suffix in BINARY_SUFFIXES
        content = self._content(source)
        problem = embedding.suffix_problem(source.suffix, arch)
        if not problem and binary:
            problem = embedding.image_problem(content, arch)
        if problem:
            raise BuildError(f"cannot build {self.inputs.recipe} from {source.path}: {problem}")
        staged = f"u{index}{source.suffix}"
        (self.directory / staged).write_bytes(content)
        return Unit(source, staged, staged if binary else f"u{index}.o", code_object)

    def _content(self, source: Source) -> bytes:
        if source.is_includable:
            folder = self.inputs.spelling(self.inputs.root_of(source))
            return os.fsencode(f'#include "{folder}/{source.name}"\n')
        try:
            return Path(source.path).read_bytes() if source.text is None else source.text
        except OSError as error:
            raise BuildError(
                f"cannot build {self.inputs.recipe} from {source.path}: {error.strerror}"
            ) from None

    def _plan(self) -> list[Step]:
        """The last step links."""
        compiled = [unit for unit in self.units if unit.output != unit.staged]
        steps = commands.search_steps(self.inputs, self.toolchain)
        for unit in compiled:
            own = commands.compile_steps(self.inputs, self.toolchain, unit, with_depfiles=self._with_depfiles)
            is_host = not unit.code_object and unit.source.suffix not in DEVICE_SUFFIXES
            steps += self._sharing(own[0]) if is_host else own
        # The cpu archs run a code object as ordinary linked code.
        on_host = self.inputs.recipe.backend == "cpu"
        linked = [unit.output for unit in self.units if on_host or not unit.code_object]
        if objects := {u.code_object: None if on_host else u.output for u in self.units if u.code_object}:
            (self.directory / _EMBEDDED).write_text(embedding.assembly(objects))
            linked.append(_EMBEDDED)
        link = commands.link_command(self.inputs, self.toolchain, linked, LIBRARY)
        return [*steps, Step(LIBRARY, link, needs=tuple(step.output for step in steps))]

    def _sharing(self, step: Step) -> list[Step]:
        recipe = self.inputs.recipe
        # A compiler cache does the same, and a flag such as -MD may not suit the preprocessor's step.
        is_unfit = settings.compiler_launcher() or any(flag.startswith("-M") for flag in recipe.flags)
        if not (self._cache and recipe.variant) or is_unfit:
            return [step]
        text = commands.preprocessing(step, self.toolchain)
        folder = host_objects.folder_for(self._cache, self.inputs, self.toolchain, step.command)
        # With nothing to find, the compiler need not wait for the text.
        needs = (text.output,) if self._follows_another or os.path.isdir(folder) else ()
        return [text, step._replace(needs=needs, text=text.output, kept_in=folder)]

    def has_run(self, step: Step) -> bool:
        return not (step.kept_in and (self.directory / f"{step.output}.reused").exists())

    def keep_host_objects(self, is_reusable: Callable[[Step], bool]) -> None:
        for step in self.steps:
            if self._cache and step.kept_in and self.has_run(step) and is_reusable(step):
                text, output = self.directory / step.text, self.directory / step.output
                host_objects.keep(self._cache, step.kept_in, text, output)

    def step_for(self, output: str) -> Step:
        return self._by_output[output]

    def trace_of(self, step: Step) -> Path:
        return self.directory / f"{step.output}.trace"

    def shell_text(self, step: Step) -> str:
        """A step's command, to be run in this directory."""
        variables = {**self._tracing, "JITOPS_TRACE_UNIT": step.unit}
        assigned = " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())
        text = f'JITOPS_TRACE="$PWD/{self.trace_of(step).name}" {assigned} {shlex.join(step.command)}'
        if step.kept_in and step.needs:
            fetch = host_objects.fetch_command(step.kept_in, step.text, step.output)
            return f"if {fetch}; then : >{step.output}.reused; else {text}; fi"
        # Bad flags are for the compilation to report.
        return (
            f"{{ {text} >/dev/null 2>{step.output} || :; }}"
            if step.output in commands.SEARCH_REPORTS
            else text
        )

    def real_paths(self, text: str) -> str:
        """A compiler's output, with the user's paths for the workspace's."""
        names = {unit.staged: unit.source.path for unit in self.units}
        names |= {f"{root}/": os.path.join(path, "") for root, path in self.inputs.roots.items()}
        pattern = rf"(?<![\w/.])(?:{re.escape(str(self.directory))}/|\./)?({'|'.join(map(re.escape, names))})"
        return re.sub(pattern, lambda match: names[match[1]], text)


def encode(text: str) -> bytes:
    """As os.fsencode, which an ASCII locale would keep from spelling a flag."""
    encoding = sys.getfilesystemencoding()
    return text.encode("utf-8" if encoding == "ascii" else encoding, "surrogateescape")
