"""The launcher extension, ready for use. Building does not need it, so only calls import this."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from jitops import devices
from jitops.base import errors, forking, torch_private

try:
    from jitops import _launcher as launcher
except ImportError as error:
    raise ImportError(
        f"jitops' launcher is not built beside {__file__}. In a checkout, run `pip install -e .`, "
        "or leave the checkout to use an installed jitops."
    ) from error


class _UnpickledSelf:
    """A built-in function is pickled as getattr(its __self__, its name), and an export may have any name."""

    def __init__(self, make: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self.export = make(*arguments)

    def __getattribute__(self, name: str) -> Any:
        return super().__getattribute__("export")


def _on_first_use(file: str, name: str) -> Callable[..., Any]:
    """Most processes need none of these hooks, and each import would add to their first call."""
    function: Callable[..., Any] | None = None

    def call(*arguments: Any) -> Any:
        nonlocal function
        if not function:
            with forking.held_off():
                function = getattr(import_module(f"jitops.loader.{file}"), name)
        return function(*arguments)

    return call


launcher.configure(
    errors.Error,
    errors.LaunchError,
    errors.UnusableTensorError,
    _on_first_use("arrays", "export"),
    devices.of_managed_memory,
    _UnpickledSelf,
    errors.Declined,
    _on_first_use("allocators", "workspace"),
    _on_first_use("allocators", "empty"),
    _on_first_use("allocators", "hold_pinned"),
    _on_first_use("element_types", "pack"),
    torch_private.DYNAMO,
    torch_private.SET_FRAME_HOOK,
)

__all__ = ["launcher"]
