"""One variant of a module: its exports, and the library that backs them on each device."""

import contextlib
import os
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from jitops.base import forking, limits, settings
from jitops.base.errors import Error, NotBuiltError
from jitops.build.recipe import Variant, describe_variant
from jitops.loader.declaration import Declaration

Binding = tuple[object, str, Callable[[int], int] | None]

# By a module's name and declaring file, since a function may declare one anew on each call.
_compiled: dict[tuple[str, str | None], set[Variant]] = {}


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
        self, name: str, stub: Stub | None = None, *, has_fallback: bool = False, optional: bool = False
    ) -> Callable[..., Any]:
        """An `optional` one raises NotBuiltError even under JITOPS_FALLBACK, since another can serve."""
        from jitops.loader.native import launcher

        label = f"{self._declaration.name}.{name}"
        resolve = partial(self._resolve, name, stub, has_fallback, optional)
        again = (_export_again, (self._declaration, self._variant, name, stub, has_fallback))
        return launcher.make_export(label, name, stub.parameter_names if stub else (), resolve, again)

    def trial(self, name: str, stub: Stub) -> Callable[..., Any]:
        """An export for the tuner, whose calls do not count as a use of the library."""
        from jitops.loader.native import launcher

        def resolve(device_type: int, index: int) -> Binding:
            return self._checked(self._bind(device_type, index), name, stub)

        return launcher.make_export(f"{self._declaration.name}.{name}", name, stub.parameter_names, resolve)

    @forking.held_off()
    def path_on(self, device_type: int, index: int) -> str:
        """Loads the library there, if it has not been yet."""
        return self._paths[self._bind(device_type, index)[1]]

    @forking.held_off()
    def _resolve(
        self, name: str, stub: Stub | None, has_fallback: bool, optional: bool, device_type: int, index: int
    ) -> Binding:
        use = partial(self._use_or_give_up, optional) if has_fallback else self._use
        return self._checked(use(device_type, index), name, stub)

    def _checked(self, binding: Binding, name: str, stub: Stub | None) -> Binding:
        from jitops.loader.native import launcher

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

    def _use_or_give_up(self, optional: bool, device_type: int, index: int) -> Binding:
        key = (device_type, index)
        if key not in self._given_up:
            try:
                return self._use(device_type, index)
            except Error as error:
                if not settings.fallback() or (optional and isinstance(error, NotBuiltError)):
                    raise
                self._given_up[key] = str(error)
                message = f"jitops: {self._declaration.name} falls back on plain torch, because {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
        raise GivenUp(self._given_up[key])

    def _use(self, device_type: int, index: int) -> Binding:
        started = time.time()
        try:
            binding = self._bind(device_type, index)
        except NotBuiltError as error:
            self._record(device_type, index)  # so that a node with no compiler can say what it needs
            if self._variant in self._declaration.to_build:
                raise
            raise type(error)(
                f"{error}\nFirst add {describe_variant(self._variant)} to the module's prebuild=[...]. "
                "Or record a run with JITOPS_RECORD=FILE, and build with `--from FILE`."
            ) from None
        self._record(device_type, index)
        with contextlib.suppress(OSError):
            # Whichever process compiled a library that is so new, this call has waited for it.
            if self._variant and os.path.getmtime(self._paths[binding[1]]) > started:
                self.count_as_compiled()
        return binding

    def count_as_compiled(self) -> None:
        name = self._declaration.name
        variants = _compiled.setdefault((name, self._declaration.declared_in), set())
        if len(variants) <= limits.QUIETLY_COMPILED_VARIANTS:
            variants.add(self._variant)
            if len(variants) > limits.QUIETLY_COMPILED_VARIANTS:
                message = (
                    f"jitops: this process has compiled {len(variants)} variants of {name}, the last for "
                    f"{describe_variant(self._variant)}. Pass a value that keeps changing as an argument, "
                    "or round it to a few sizes."
                )
                warnings.warn(message, RuntimeWarning, stacklevel=1)

    def _record(self, device_type: int, index: int) -> None:
        if file := settings.record_file():
            from jitops import devices
            from jitops.loader import record

            record.append(file, self._declaration, self._variant, devices.of(device_type, index).arch)

    def _bind(self, device_type: int, index: int) -> Binding:
        from jitops import devices
        from jitops.build import toolchains

        if (device_type, index) not in self._bindings:
            device = devices.of(device_type, index)
            recipe = self._declaration.recipe(self._variant, device.arch)
            if not (recipe.bundle or settings.prebuilt_dirs() or settings.no_build()):
                toolchains.ask_early(recipe)
            from jitops.loader import loading  # whose import takes about as long as their answer

            handle, self._paths[device.arch] = loading.load(recipe, device, self._paths.get(device.arch))
            self._bindings[device_type, index] = (handle, device.arch, device.current_stream)
        return self._bindings[device_type, index]


def _export_again(
    declaration: Declaration, variant: Variant, name: str, stub: Stub | None, has_fallback: bool
) -> Callable[..., Any]:
    return Library(declaration, variant).export(name, stub, has_fallback=has_fallback)
