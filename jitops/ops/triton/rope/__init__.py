"""RoPE under the import path that vLLM uses."""

from jitops.base.lazy import submodules_of

__getattr__ = submodules_of(__name__)
