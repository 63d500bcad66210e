"""From recipes to the library, its header and its CMake package."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from jitops.base import settings
from jitops.base.errors import Error
from jitops.build import messages
from jitops.build.recipe import Recipe
from jitops.cxx import contents, functions, header, linking, ops, parts, probing, spelling
from jitops.cxx import output as placing


def export(
    recipes: Sequence[Recipe],
    output: str | os.PathLike[str],
    *,
    name: str | None = None,
    jobs: int | None = None,
) -> None:
    """Writes lib/libNAME.so, include/NAME.h and lib/cmake/NAME/ in `output`, or nothing if it fails."""
    if not recipes:
        raise ValueError("there is nothing to export")
    if settings.debug():
        raise ValueError("unset JITOPS_DEBUG, or the library's users would run the debugging build")
    # Not the module's bare name, which may be that of a function of the C library or of the program.
    name = spelling.identifier(f"{recipes[0].module}_ops") if name is None else name
    if name != spelling.identifier(name) or len(name) > 200:
        raise ValueError(f"{name!r} cannot name a C++ namespace: use letters, digits and '_', and no keyword")
    folder = Path(output)
    files = [f"lib/lib{name}.so", f"include/{name}.h", f"lib/cmake/{name}/{name}Config.cmake"]
    try:
        placing.check(folder, files)
        placing.place(folder, dict(zip(files, _make(list(dict.fromkeys(recipes)), name, jobs), strict=True)))
    except OSError as error:
        raise Error(f"cannot export to {folder}: {error}") from None
    print(f"Wrote {', '.join(files)} in {folder}")


def _make(recipes: list[Recipe], name: str, jobs: int | None) -> list[bytes]:
    with tempfile.TemporaryDirectory(prefix="jitops-export-") as temporary:
        work = Path(temporary)
        built = parts.build(recipes, work, jobs)
        planned = functions.plan(built, probing.exports_of(built, work), ops.declared(recipes))
        source = contents.source(name, placing.MARK, built, planned)
        public = [function.symbol(name) for function in planned]
        library = linking.link_library(built, work, f"lib{name}.so", source, public).read_bytes()
    for_hip = [part for part in built if part.recipe.backend == "hip"]
    if len(for_hip) < len(built) and any(map(linking.calls_gpu_runtime, for_hip)):
        messages.say(
            f"warning: lib{name}.so will load only where HIP's runtime is installed, whichever arch it runs. "
            "Export AMD's archs apart, or move the kernels from `sources` to `code_objects`."
        )
    texts = (header.text(name, placing.MARK, planned), header.cmake_package(name, placing.MARK))
    return [library, *(text.encode() for text in texts)]
