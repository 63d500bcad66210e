"""Attention under the import path that SGLang uses."""

from jitops.base.lazy import submodules_of

__getattr__ = submodules_of(__name__)
