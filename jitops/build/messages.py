"""What the loader tells its user."""

import contextlib
import shlex
import sys
from collections.abc import Sequence

from jitops.base import paths
from jitops.build.recipe import Recipe


def say(text: str) -> None:
    # One write, so that the lines of several ranks do not interleave.
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(f"jitops: {text}\n")
        sys.stderr.flush()


def build_command(recipe: Recipe) -> str:
    shipped = paths.is_in_package(recipe.declared_in)
    target = recipe.module if shipped else recipe.declared_in or "FILE.py"
    return shlex.join(["jitops", "build", target, "--arch", recipe.arch])


def not_built(recipe: Recipe, obstacle: str, misfits: Sequence[str]) -> str:
    cure = (
        f"{recipe} is not built, and {obstacle}. Run `{build_command(recipe)}` where there is a compiler, "
        "and point JITOPS_PREBUILT or JITOPS_CACHE_DIR at that cache."
    )
    return "\n".join([cure, *misfits])
