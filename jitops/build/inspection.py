"""A library's device code, compiled once more for people to read: a cache keeps no PTX and no report."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from jitops.base import paths, settings
from jitops.base.errors import ToolchainError
from jitops.build import commands, diagnosis, ninja, toolchains
from jitops.build.commands import Step, Unit
from jitops.build.inputs import Inputs
from jitops.build.probes import which
from jitops.build.recipe import DEVICE_SUFFIXES, Recipe, Source
from jitops.build.remedy import Remedy
from jitops.build.toolchains import Toolchain
from jitops.build.workspace import Workspace


class DeviceCode(NamedTuple):
    source: Source
    image: bytes  # a cubin, or AMD's code object
    report: str  # of ptxas; empty for a ready-made cubin and for AMD
    text: str  # the PTX or assembly, if that was asked for and there is any


class _DeviceWorkspace(Workspace):
    """Compiles each unit for the device alone, with the command that a build would use, and links nothing."""

    def __init__(self, directory: Path, inputs: Inputs, toolchain: Toolchain, shown: str) -> None:
        self.shown = shown
        super().__init__(directory, inputs, toolchain, may_trace=True)

    def device_units(self) -> list[Unit]:
        return [unit for unit in self.units if unit.code_object or unit.source.suffix in DEVICE_SUFFIXES]

    def code_of(self, unit: Unit) -> DeviceCode:
        is_shown_itself = self.shown == "ptx" and unit.source.suffix == ".ptx"
        return DeviceCode(
            unit.source,
            (self.directory / unit.output).read_bytes(),
            self._text_of(f"{unit.output}.report"),
            self._text_of(unit.staged if is_shown_itself else f"{unit.output}.{self.shown}"),
        )

    def _text_of(self, name: str) -> str:
        path = self.directory / name
        return self.real_paths(path.read_text(errors="replace")) if path.exists() else ""

    def _plan(self) -> list[Step]:
        steps = [step for unit in self.device_units() for step in self._steps_of(unit)]
        return [*steps, Step("done", ["touch", "done"], needs=tuple(step.output for step in steps))]

    def _steps_of(self, unit: Unit) -> Iterator[Step]:
        is_compiled = unit.output != unit.staged
        if is_compiled:
            command = commands.device_command(self.inputs, self.toolchain, unit)
            is_cuda = self.toolchain.backend == "cuda"
            verbose = ["--ptxas-options=-v"] if is_cuda else []
            *options, source, _, output = command
            # The report goes to a file too, since the steps of one workspace share a log.
            script = f'"$@" 2>{output}.report; s=$?; cat {output}.report; exit $s'
            yield Step(output, ["sh", "-c", script, "sh", *options, *verbose, source, "-o", output], source)
            if self.shown == "ptx" and unit.source.suffix != ".ptx":
                options = ["-ptx" if option == "-cubin" else option for option in options]
                yield Step(f"{output}.ptx", [*options, source, "-o", f"{output}.ptx"], source)
        if self.shown == "asm":
            listing = f"{unit.output}.asm"
            command = ["sh", "-c", f'"$@" >{listing}', "sh", *_disassembler(self.toolchain), unit.output]
            yield Step(listing, command, needs=(unit.output,) if is_compiled else ())


def device_code(recipe: Recipe, shown: str = "") -> list[DeviceCode]:
    """`shown` is "ptx" or "asm", for that text."""
    inputs, toolchain, remedy = Inputs(recipe), toolchains.for_recipe(recipe), Remedy()
    while True:
        with ninja.prepare(ninja.find(), ninja.default_jobs()) as scratch:
            space = _DeviceWorkspace(scratch.directory / "w0", inputs, toolchain, shown)
            remedy.apply(space)
            [outcome] = ninja.run(scratch, [space])
            if outcome.succeeded:
                return list(map(space.code_of, space.device_units()))
            if not remedy.learn(space, outcome.log):
                raise diagnosis.explain(space, remedy.collision_log or outcome.log, settings.cache_dir())


def _disassembler(toolchain: Toolchain) -> list[str]:
    beside = os.path.join(os.path.dirname(toolchain.compiler[0]), "")
    # With line information, each shows it.
    if toolchain.backend == "hip":
        if found := which(f"{beside}llvm-objdump") or which("llvm-objdump"):
            return [found, "--disassemble", "--line-numbers"]
        raise ToolchainError(f"llvm-objdump is not in {beside} or on PATH")
    places = [f"{beside}nvdisasm", "nvdisasm", "/usr/local/cuda/bin/nvdisasm"]
    if found := next(filter(None, map(which, [*places, *paths.in_wheels("nvidia/cu*/bin/nvdisasm")])), None):
        return [found, "--print-code", "--print-line-info"]
    raise ToolchainError(
        "only nvdisasm can show SASS, and it is not installed (pip install nvidia-cuda-nvdisasm)"
    )
