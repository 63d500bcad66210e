"""The import paths under which AITER keeps its Triton kernels. Nothing here uses Triton."""

from jitops.base.lazy import submodules_of

__getattr__ = submodules_of(__name__)
