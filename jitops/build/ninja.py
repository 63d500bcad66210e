"""One ninja run over the steps of several workspaces."""

import os
import shlex
import shutil
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jitops.base import settings
from jitops.base.errors import ToolchainError
from jitops.build import machine
from jitops.build.scratch import Scratch
from jitops.build.workspace import Workspace, encode

EXIT_STATUS = "jitops: exit status"
_MEMORY_PER_JOB = 1 << 30
_MARK = "jitops-step"
_IDLE = "idle"


class Outcome(NamedTuple):
    workspace: int  # its index
    succeeded: bool
    log: str


def find() -> str:
    if path := shutil.which("ninja"):
        return os.path.abspath(path)
    try:
        # Its wheel's program is not on PATH unless the environment is activated.
        import ninja
    except ImportError:
        pass
    else:
        if path := shutil.which("ninja", path=ninja.BIN_DIR):
            return path
    raise ToolchainError("ninja is not on PATH (pip install ninja)")


def default_jobs() -> int:
    return settings.max_jobs() or max(1, min(machine.cores(), machine.free_memory() // _MEMORY_PER_JOB))


def prepare(program: str, jobs: int) -> Scratch:
    """A directory for workspaces, with a ninja that waits to build them. Raises OSError."""
    environment = {
        **settings.compiler_environment(),
        "NINJA_STATUS": f"{_MARK} ",
        "LC_ALL": "C",  # the language of the messages that are parsed
        # In these modes a compiler cache would skip the preprocessor, and miss a header that hides another.
        "CCACHE_NODIRECT": "1",
        "CCACHE_NODEPEND": "1",
        "SCCACHE_DIRECT": "false",
    }
    return Scratch([program, "-k0", f"-j{jobs}"], environment)


def _file(workspaces: Sequence[Workspace]) -> str:
    lines = ["rule run", "  command = $run", "  description = $step"]
    for index, workspace in enumerate(workspaces):
        folder = workspace.directory.name
        for step in workspace.steps:
            role = "link" if step is workspace.steps[-1] else "compile"
            # Older ninjas do not print a step's exit status.
            command = f'cd {folder} && {workspace.shell_text(step)}; s=$?; echo "{EXIT_STATUS} $s"; exit $s'
            lines += [
                f"build {folder}/{step.output}: run {' '.join(f'{folder}/{need}' for need in step.needs)}",
                f"  run = {command.replace('$', '$$')}",
                f"  step = {index} {role} {step.output}",
            ]
    return "\n".join([*lines, *_finish_in_order(workspaces), ""])


def _finish_in_order(workspaces: Sequence[Workspace]) -> list[str]:
    """ninja first runs the steps with the longest chain behind them, and so would link nothing until the end.

    With two idle steps for each later library behind it, a link outranks those libraries' compilations.
    """
    lines, previous = ["rule idle", "  command = :", f"  description = {_IDLE}"], ""
    for workspace in workspaces[:-1]:
        folder = workspace.directory.name
        lines.append(f"build {folder}.1: idle {folder}/{workspace.steps[-1].output} {previous}")
        lines.append(f"build {folder}.2: idle {folder}.1")
        previous = f"{folder}.2"
    return lines


def run(scratch: Scratch, workspaces: Sequence[Workspace]) -> Iterator[Outcome]:
    """Yields each workspace's outcome once: a success as soon as it is linked, failures at the end."""
    (scratch.directory / "build.ninja").write_bytes(encode(_file(workspaces)))
    logs: dict[int, list[str]] = {index: [] for index in range(len(workspaces))}
    unowned: list[str] = []
    log, index, role = unowned, -1, ""
    for line in scratch.run():
        if line == f"{_MARK} {_IDLE}\n":
            continue
        if line.startswith(_MARK):
            _, number, role, output = line.split()
            index = int(number)
            log = logs[index]
            log.append(f"$ {shlex.join(workspaces[index].step_for(output).command)}\n")
        elif line.startswith("ninja: ") or index < 0:
            unowned.append(line)
        elif not line.startswith(("FAILED: ", f"cd {workspaces[index].directory.name} && ")):
            log.append(line)
            if role == "link" and line.endswith(f"{EXIT_STATUS} 0\n"):
                yield Outcome(index, True, "".join(logs.pop(index)))
    for index, log in logs.items():
        yield Outcome(index, False, "".join(log + unowned))
