"""The exceptions of jitops. Bad arguments raise the built-in ValueError and TypeError instead."""


class Error(RuntimeError):
    """The base of jitops' errors."""


class BuildError(Error):
    """A module's sources could not be compiled, or the result could not be stored."""


class ToolchainError(Error):
    """A compiler or ninja is missing, broken or too old."""


class NotBuiltError(Error):
    """No cache holds the library, and it may not be built here."""


class LaunchError(Error):
    """The device refused a kernel or a code object."""


class NoCompilerError(NotBuiltError, ToolchainError):
    """No cache holds the library, and there is no compiler to build it: either is the cure."""


class Declined(ValueError):
    """An export does not serve these arguments. A table then tries its next row."""


class UnusableTensorError(ValueError):
    """An array's memory is absent, or does not hold its values."""


# The path that users know, for tracebacks and pickles.
for _error in (Error, *Error.__subclasses__(), NoCompilerError, Declined, UnusableTensorError):
    _error.__module__ = "jitops.errors"
