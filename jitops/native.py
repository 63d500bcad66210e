"""The launcher extension, ready for use. Building does not need it, so only calls import this."""

from jitops import arrays, errors

try:
    from jitops import _launcher as launcher
except ImportError as error:
    raise ImportError(
        f"jitops' launcher is not built beside {__file__}. In a checkout, run `pip install -e .`, "
        "or leave the checkout to use an installed jitops."
    ) from error

launcher.configure(errors.Error, errors.LaunchError, errors.UnusableTensorError, arrays.export)

__all__ = ["launcher"]
