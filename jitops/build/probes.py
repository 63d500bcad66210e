"""Finding programs, and asking them short questions such as --version."""

import os
import subprocess
from collections.abc import Sequence

from jitops.base import forking, settings
from jitops.base.errors import ToolchainError

_PROBE_SECONDS = 60

Command = tuple[str, ...]


def which(name: str) -> str | None:
    """As shutil.which, whose import would be a tenth of a cache hit."""
    # os.get_exec_path() would make Python forget which warnings it has shown.
    folders = [""] if "/" in name else os.environ.get("PATH", os.defpath).split(os.pathsep)
    paths = (f"{folder}/{name}" if folder else name for folder in folders)
    return next((path for path in paths if os.access(path, os.X_OK) and not os.path.isdir(path)), None)


class Questions:
    """Commands that run side by side, from now until their answers are wanted."""

    def __init__(self, commands: Sequence[Command]) -> None:
        self._commands = commands
        self._processes: list[subprocess.Popen[bytes] | OSError] = []
        # A translated version line would make one compiler look like two.
        environment = {**settings.compiler_environment(), "LC_ALL": "C"}
        # stderr is kept apart, since the dynamic linker and shells put their warnings first.
        pipe, nothing = subprocess.PIPE, subprocess.DEVNULL
        for command in commands:
            try:
                self._processes.append(
                    subprocess.Popen(command, stdin=nothing, stdout=pipe, stderr=pipe, env=environment)
                )
            except OSError as error:
                self._processes.append(error)

    def answers(self, *, on_stderr: bool = False) -> list[str]:
        """Raises ToolchainError."""
        answers = []
        try:
            for command, process in zip(self._commands, self._processes, strict=True):
                if isinstance(process, OSError):
                    raise process
                with forking.allowed():
                    streams = process.communicate(timeout=_PROBE_SECONDS)
                output, errors = (text.decode(errors="replace").strip() for text in streams)
                answers.append(errors if on_stderr else output or errors)
                if process.returncode:
                    raise ToolchainError(
                        f"`{' '.join(command)}` failed: {errors or output or process.returncode}"
                    )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise ToolchainError(f"cannot run {command[0]}: {error}") from None
        finally:
            for unheard in self._processes[len(answers) :]:
                if not isinstance(unheard, OSError):
                    with unheard:
                        unheard.kill()
        return answers
