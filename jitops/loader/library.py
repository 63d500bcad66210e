"""One variant of a module: its exports, and the library that backs them on each device."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from jitops.base import forking, settings
from jitops.base.errors import Error
from jitops.build.recipe import Variant
from jitops.loader.declaration import Declaration

Binding = tuple[object, str, Callable[[int], int] | None]


class Stub(NamedTuple):
    """What a Python stub expects of an export."""

    parameter_names: tuple[str, ...]
    signature: str


class GivenUp(Error):
    """Under JITOPS_FALLBACK, a library that failed once is not tried again."""


class Library:
    def __init__(self, declaration: Declaration, variant: Variant) -> None:
        self._declaration = declaration
        self._variant = variant
        self._paths: dict[str, str] = {}  # by arch, so that like devices run the same code
        self._bindings: dict[tuple[int, int], Binding] = {}
        self._given_up: dict[tuple[int, int], str] = {}

    @forking.held_off()
    def export(
        self, name: str, stub: Stub | None = None, *, has_fallback: bool = False
    ) -> Callable[..., Any]:
        from jitops.loader.native import launcher

        label = f"{self._declaration.name}.{name}"
        resolve = partial(self._resolve, name, stub, has_fallback)
        again = (_export_again, (self._declaration, self._variant, name, stub, has_fallback))
        return launcher.make_export(label, name, stub.parameter_names if stub else (), resolve, again)

    @forking.held_off()
    def _resolve(
        self, name: str, stub: Stub | None, has_fallback: bool, device_type: int, index: int
    ) -> Binding:
        from jitops.loader.native import launcher

        binding = (
            self._bind_or_give_up(device_type, index) if has_fallback else self._bind(device_type, index)
        )
        module, found = self._declaration.name, launcher.signatures(binding[0])
        if name not in found:
            exports = ", ".join(sorted(found)) or "nothing: add JITOPS_EXPORT(function); to its source"
            raise AttributeError(f"module {module} has no export {name!r}. It exports {exports}")
        if not stub or found[name] == stub.signature:
            return binding
        from jitops.loader import signatures

        if not signatures.agree(found[name], stub.signature):
            returns_tensor = found[name][0] in "tT" and stub.signature[0] == "v"
            raise TypeError(
                f"{module}.{name} is {signatures.spell(found[name])} in C++, but its stub, with results "
                f"first and `mutates` as MutTensor, asks for {signatures.spell(stub.signature)}"
                + ". If the export allocates the result, pass export_allocates=True"
                * returns_tensor
            )
        return binding

    def _bind_or_give_up(self, device_type: int, index: int) -> Binding:
        key = (device_type, index)
        if key not in self._given_up:
            try:
                return self._bind(device_type, index)
            except Error as error:
                if not settings.fallback():
                    raise
                self._given_up[key] = str(error)
                message = f"jitops: {self._declaration.name} falls back on plain torch, because {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
        raise GivenUp(self._given_up[key])

    def _bind(self, device_type: int, index: int) -> Binding:
        from jitops import devices
        from jitops.build import toolchains

        if (device_type, index) not in self._bindings:
            device = devices.of(device_type, index)
            recipe = self._declaration.recipe(self._variant, device.arch)
            if not (settings.prebuilt_dirs() or settings.no_build()):
                toolchains.ask_early(recipe.backend)
            from jitops.loader import loading  # whose import takes about as long as their answer

            handle, self._paths[device.arch] = loading.load(recipe, device, self._paths.get(device.arch))
            self._bindings[device_type, index] = (handle, device.arch, device.current_stream)
        return self._bindings[device_type, index]


def _export_again(
    declaration: Declaration, variant: Variant, name: str, stub: Stub | None, has_fallback: bool
) -> Callable[..., Any]:
    return Library(declaration, variant).export(name, stub, has_fallback=has_fallback)
