"""The flags with which a failed build of CUDA's language for HIP or a cpu arch is worth another try.

Two things cannot be told before the tools have run. One is that a source has its own float4 or __expf, which
collides with those in <jitops/cuda/>. The other is what its `extern __shared__` arrays are called: to a C++
compiler they are variables of some other file, so the linker must be given each name.
"""

import re

from jitops.build import elf, flags, messages, portability
from jitops.build.recipe import SOURCE_SUFFIXES
from jitops.build.workspace import Workspace

# A __shared__ variable outside a function is static only without CUDA's names.
_COLLISION = re.compile(r"jitops/cuda/\w+\.h\b|multiple definition|duplicate symbol")
# The second is for an array that is named as a function of the C library is.
_UNDEFINED = re.compile(
    r"(?:undefined reference to|undefined symbol:|TLS attribute mismatch:) [`']?(?:.*::)?(\w+)"
    r"|(\w+)(?:@\S*)?: TLS reference in"
)
_OWN_NAMES = "-DJITOPS_OWN_CUDA_NAMES"


class Remedy:
    """What one library's failures have taught so far."""

    def __init__(self) -> None:
        self._aliases: dict[str, str] = {}
        # The failure that made CUDA's names be left out. If that does not help, this is the one to explain.
        self.collision_log = ""

    def learn(self, workspace: Workspace, log: str) -> bool:
        """Whether another try could end differently."""
        backend = workspace.inputs.recipe.backend
        if backend == "cuda" or self.collision_log:
            return False
        aliases = _extern_shared(workspace, log) if backend == "cpu" else {}
        if aliases.keys() - self._aliases.keys():
            self._aliases |= aliases
            return True
        if portability.LOST_LANES in log:  # which HIP allows, and so did jitops 0.1
            advice = " ".join(portability.advice(backend, log))
            messages.say(f"warning: {workspace.inputs.recipe} cuts a mask of 64 lanes to 32 bits. {advice}")
        if _COLLISION.search(log) or portability.LOST_LANES in log:
            self.collision_log = log
        return bool(self.collision_log)

    def apply(self, workspace: Workspace) -> None:
        for step in (step for step in workspace.steps if step.unit.endswith(SOURCE_SUFFIXES)):
            if self._aliases:
                step.command.append("-DJITOPS_EXTERN_SHARED")
            if self.collision_log:
                step.command[:] = [
                    _OWN_NAMES if word == flags.CUDA_HEADERS else word for word in step.command
                ]
        workspace.steps[-1].command.extend(f"-Wl,--defsym={name}={to}" for name, to in self._aliases.items())


def _extern_shared(workspace: Workspace, log: str) -> dict[str, str]:
    """For each array that the linker missed, what stands for it in <jitops/detail/simt_scheduler.h>."""
    missed = {found[1] or found[2] for found in _UNDEFINED.finditer(log)}
    objects = [workspace.directory / unit.output for unit in workspace.units]
    if not (missed and all(path.exists() for path in objects)):
        return {}
    # The linker shows a name in a namespace as the source spells it.
    arrays = {
        symbol
        for path in objects
        for symbol in _undefined_thread_locals(path.read_bytes())
        if symbol in missed or any(symbol.endswith(f"{len(name)}{name}E") for name in missed)
    }
    initialisers = {
        f"_ZTH{name[2:]}" if name.startswith("_Z") else f"_ZTH{len(name)}{name}" for name in arrays
    }
    initialisers |= missed & {"__tls_init"} if arrays else set()
    return {
        **dict.fromkeys(sorted(arrays), "jitops_extern_shared"),
        **dict.fromkeys(sorted(initialisers), "jitops_no_initialiser"),
    }


def _undefined_thread_locals(image: bytes) -> list[str]:
    symbols = elf.Elf(image).symbols if image.startswith(elf.MAGIC) else []  # -flto makes bitcode
    return [symbol.name for symbol in symbols if symbol.is_thread_local and not symbol.is_defined]
