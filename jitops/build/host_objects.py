"""Compiled host sources, kept so that a further variant which preprocesses to the same text reuses them.

<cache>/<arch>/.jitops/objects-1/<module>-<digest of the command>/<text's SHA-256>-<object's SHA-256>.o
"""

import contextlib
import hashlib
import os
import shlex
import shutil
from pathlib import Path

from jitops.build import layout, sharing
from jitops.build.inputs import Inputs, digest_of
from jitops.build.toolchains import Toolchain

FOLDER = "objects-1"  # with the format's version
_MOST_KEPT = 32  # of one source


def folder_for(cache: str, inputs: Inputs, toolchain: Toolchain, command: list[str]) -> str:
    digest = digest_of([command, toolchain.digest, inputs.description["environment"]])
    return layout.housekeeping(cache, inputs.recipe.arch, FOLDER, f"{inputs.recipe.module}-{digest[:32]}")


def fetch_command(folder: str, text: str, output: str) -> str:
    """For a shell in the workspace. It fails unless it has copied a whole object of that text."""
    return (
        f'(set -- $(sha256sum <{text}) && name={shlex.quote(folder)}/$1 && for kept in "$name"-*.o; do '
        f'cat "$kept" >{output} && set -- $(sha256sum <{output}) && [ "$kept" = "$name-$1.o" ] && exit; '
        "done; exit 1) 2>/dev/null"
    )


def keep(cache: str, folder: str, text: Path, output: Path) -> None:
    """A failure only costs a later build some time."""
    with contextlib.suppress(OSError):
        source, compiled = text.read_bytes(), output.read_bytes()
        if b".incbin" in source or b".include" in source:  # the assembler reads what the text does not show
            return
        sharing.make_directory(cache, folder)
        name = "-".join(hashlib.sha256(content).hexdigest() for content in (source, compiled))
        # In place, since a reader checks what it has copied.
        sharing.write(os.path.join(folder, f"{name}.o"), compiled)
        for old in sorted(os.scandir(folder), key=lambda file: file.stat().st_mtime_ns)[:-_MOST_KEPT]:
            os.unlink(old)


def remove(cache: str, arch: str, modules: set[str]) -> None:
    """Those of some modules, or with none named, all."""
    top = layout.housekeeping(cache, arch, FOLDER)
    for name in layout.names_in(top):
        if (key := layout.KEY.fullmatch(name)) and (not modules or key[1] in modules):
            shutil.rmtree(os.path.join(top, name), ignore_errors=True)
