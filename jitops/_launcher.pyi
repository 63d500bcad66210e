from collections.abc import Callable
from typing import Any

from jitops.loader.arrays import Exported

MAX_ARGUMENTS: int

def configure(
    error: type[Exception],
    launch_error: type[Exception],
    unusable_tensor: type[Exception],
    export_array: Callable[[Any], Exported],
    device_of_managed: Callable[[int], int],
    unpickled_self: Callable[[Callable[..., Any], tuple[Any, ...]], object],
    declined: type[Exception],
    workspace: Callable[[Any, int], tuple[object, int]],
    empty: Callable[[Any, bool, list[int], tuple[int, int, int]], object],
    hold_pinned: Callable[[Any, Any], None],
    pack_dtype: Callable[[object], bytes | None],
    dynamo_name: str,
    hook_setter_path: tuple[str, ...],
    /,
) -> None: ...
def open_library(path: bytes, backend: str, driver: int, ordinal: int, synchronous: bool, /) -> object:
    """Loads a library for one device. `driver` is dlopen's handle of the backend's. Raises OSError."""

def signatures(library: object, /) -> dict[str, str]:
    """Each export's signature, in the letters of abi.h."""

def make_export(
    label: str,
    name: str,
    parameter_names: tuple[str, ...],
    resolve: Callable[[int, int], tuple[object, str, Callable[[int], int] | None]],
    again: tuple[Callable[..., Any], tuple[Any, ...]] | None = None,
    /,
) -> Callable[..., Any]:
    """`resolve` is called once per DLPack device, and gives its library, arch and stream override.

    `parameter_names` are a stub's. If there are none, those that the C++ source gives are used.
    `again` is a picklable function and its arguments, which give the export again when it is unpickled.
    """

def configure_guard(
    tensor_type: type,
    parameter_type: type,
    probes: tuple[Callable[[], object], ...],
    is_grad_enabled: Callable[[], bool],
    forward_ad: dict[str, Any],
    dual_level_name: str,
    /,
) -> None: ...
def is_plain(required: int, /, *tensors: object) -> bool | None:
    """Whether a call may skip the dispatcher, or None if it could but for a gradient to record.

    Tensors after the first `required` may be None.
    """
