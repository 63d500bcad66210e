"""The launcher extension, ready for use. Building does not need it, so only calls import this."""

from collections.abc import Callable
from typing import Any

from jitops import devices
from jitops.base import errors, torch_private
from jitops.loader import allocators, arrays, element_types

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


launcher.configure(
    errors.Error,
    errors.LaunchError,
    errors.UnusableTensorError,
    arrays.export,
    devices.of_managed_memory,
    _UnpickledSelf,
    errors.Declined,
    allocators.workspace,
    allocators.empty,
    allocators.hold_pinned,
    element_types.pack,
    torch_private.DYNAMO,
    torch_private.SET_FRAME_HOOK,
)

__all__ = ["launcher"]
