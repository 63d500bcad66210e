"""What JITOPS_DEBUG changes in a build: line information, and on the cpu archs a check of every access."""

import os

from jitops.base import paths
from jitops.build.recipe import Recipe, Source

CHECKER = Source(os.path.join(paths.CSRC, "debug"), "accesses.cpp")
_WRAPPED = ("mmap", "munmap", "memcpy", "memmove", "memset")
# The kernel's form of AddressSanitizer leaves every check to a function, and needs no runtime library.
_CHECKS = ["-fsanitize=kernel-address", "-fsanitize-recover=all"]
_GCC_CHECKS = ["-fsanitize=bounds", "--param=asan-instrumentation-with-call-threshold=0"]
_CLANG_CHECKS = [
    "-fsanitize=array-bounds",
    *(
        word
        for option in ("instrumentation-with-call-threshold", "stack", "globals")
        for word in ("-mllvm", f"-asan-{option}=0")
    ),
]


def with_checker(recipe: Recipe) -> Recipe:
    if recipe.backend != "cpu" or CHECKER in recipe.sources:
        return recipe
    wraps = f"-Wl,{','.join(f'--wrap={name}' for name in _WRAPPED)}"
    return recipe._replace(sources=(*recipe.sources, CHECKER), link_flags=(*recipe.link_flags, wraps, "-ldl"))


def all_flags(backend: str) -> list[list[str]]:
    other = Source(None, "")
    return [flags_for(backend, other, is_gcc=choice, is_nvcc=choice) for choice in (False, True)]


def flags_for(backend: str, source: Source, *, is_gcc: bool, is_nvcc: bool) -> list[str]:
    """A GPU's code stays optimised, so that a profile of it is true."""
    if backend != "cpu":
        return ["-g", *(["-lineinfo"] if is_nvcc else [])]
    if source == CHECKER:
        return ["-w"]
    # -O2 would merge the code of like lines, and an older addr2line misreads a later DWARF.
    return [
        "-O1",
        "-fno-optimize-sibling-calls",
        "-gdwarf-4",
        *_CHECKS,
        *(_GCC_CHECKS if is_gcc else _CLANG_CHECKS),
    ]
