"""A temporary directory, and the ninja that runs in it. Neither outlives this process, however it ends."""

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import TracebackType

from jitops.base import forking

PREFIX = "jitops-build-"

# Its input is a pipe from here: "go" starts the program. An empty line or its closing ends it all.
# That needs no signal handler here, and works after SIGKILL. ninja passes SIGTERM on to its compilers,
# unless it has died first of writing to a reader that is gone.
_KEEPER = """
trap : HUP INT TERM
trap "" PIPE
directory=$1; shift
if read -r word && [ "$word" = go ] && cd "$directory"; then
  exec 3<&0
  "$@" 3<&- </dev/null & program=$!
  exec >/dev/null 2>&1
  { read -r _ <&3; kill $program; } & watcher=$!
  while kill -0 $program; do wait $program; done
  kill $watcher
  read -r _
fi
command -p rm -rf -- "$directory" 2>/dev/null
"""


class Scratch:
    """On the local disk, which is faster than a shared cache's and safe from whoever cleans that."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        """Raises OSError."""
        self.directory = Path(os.path.realpath(tempfile.gettempdir()), f"{PREFIX}{os.urandom(8).hex()}")
        self._owner = os.getpid()
        keepers_end, self._lifeline = os.pipe()
        forking.keep_from_children(self._lifeline)
        # A thread that C code started may block these, and the keeper would inherit that.
        mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGCHLD, signal.SIGTERM})
        try:
            self._keeper = subprocess.Popen(
                ["/bin/sh", "-c", _KEEPER, "jitops", self.directory, *command],
                cwd="/",
                # The tools' own temporary files go with the rest.
                env={**environment, **dict.fromkeys(("TMPDIR", "CCACHE_TEMPDIR"), str(self.directory))},
                stdin=keepers_end,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
                start_new_session=True,
            )
        except BaseException:
            forking.close(self._lifeline)
            raise
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.close(keepers_end)

    def __enter__(self) -> "Scratch":
        try:
            self.directory.mkdir(0o700)
        except BaseException:
            self._close()
            raise
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._close()

    def run(self) -> Iterator[str]:
        """Starts the command, and yields the lines that it prints."""
        os.write(self._lifeline, b"go\n")
        assert self._keeper.stdout
        while True:
            with forking.allowed():
                line = self._keeper.stdout.readline()
            if not line:
                return
            yield line

    def _close(self) -> None:
        if os.getpid() == self._owner:
            with contextlib.suppress(OSError):
                os.write(self._lifeline, b"\n\n")  # a child that C code has forked keeps the pipe open
            forking.close(self._lifeline)
            with forking.allowed(), contextlib.suppress(OSError):
                self._keeper.communicate()
