"""One ninja run over the steps of several workspaces."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import NamedTuple

from jitops import settings
from jitops.build.workspace import Workspace
from jitops.errors import ToolchainError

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
    if chosen := settings.max_jobs():
        return chosen
    return max(1, min(len(os.sched_getaffinity(0)), _free_memory() // _MEMORY_PER_JOB))


def _free_memory() -> int:
    available = re.search(r"MemAvailable: *(\d+) kB", Path("/proc/meminfo").read_text())
    limits = [
        int(available[1]) * 1024 if available else os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    ]
    for container_limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        if (
            os.access(container_limit, os.R_OK)
            and (text := Path(container_limit).read_text().strip()).isdecimal()
        ):
            limits.append(int(text))
    return min(limits)


def _file(workspaces: Sequence[Workspace]) -> str:
    lines = ["rule run", "  command = $run", "  description = $step"]
    for index, workspace in enumerate(workspaces):
        folder = workspace.directory.name
        for step in workspace.steps:
            role = "link" if step is workspace.steps[-1] else "compile"
            # Older ninjas do not print a step's exit status.
            command = f'cd {folder} && {shlex.join(step.command)}; s=$?; echo "{EXIT_STATUS} $s"; exit $s'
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


def run(
    program: str, directory: Path, workspaces: Sequence[Workspace], jobs: int
) -> Generator[Outcome, None, None]:
    """Yields each workspace's outcome once: a success as soon as it is linked, failures at the end."""
    (directory / "build.ninja").write_bytes(os.fsencode(_file(workspaces)))
    # nvcc's own temporary files go with the workspace, and messages stay in the language that is parsed.
    environment = {**os.environ, "NINJA_STATUS": f"{_MARK} ", "TMPDIR": str(directory), "LC_ALL": "C"}
    logs: dict[int, list[str]] = {index: [] for index in range(len(workspaces))}
    unowned: list[str] = []
    with subprocess.Popen(
        [program, "-k0", f"-j{jobs}"],
        cwd=directory,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    ) as process:
        try:
            log, index, role = unowned, -1, ""
            for line in process.stdout or ():
                if line == f"{_MARK} {_IDLE}\n":
                    continue
                if line.startswith(_MARK):
                    _, number, role, output = line.split()
                    index = int(number)
                    log = logs[index]
                    log += [
                        f"$ {shlex.join(s.command)}\n" for s in workspaces[index].steps if s.output == output
                    ]
                elif line.startswith("ninja: "):
                    unowned.append(line)
                elif not line.startswith(("FAILED: ", f"cd {workspaces[index].directory.name} && ")):
                    log.append(line)
                    if role == "link" and line.endswith(f"{EXIT_STATUS} 0\n"):
                        yield Outcome(index, True, "".join(logs.pop(index)))
        except BaseException:
            # ninja passes this on to the compilers, which are in process groups of their own.
            process.terminate()
            process.wait()
            raise
    for index, log in logs.items():
        yield Outcome(index, False, "".join(log + unowned))
