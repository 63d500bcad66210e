"""AITER's newer path for its normalising kernels."""

from jitops.base.lazy import submodules_of

__getattr__ = submodules_of(__name__)
