"""A recipe: all that a declaration says about one library, which is one variant for one arch."""

import os
from typing import NamedTuple

from jitops.base import archs, paths

DEVICE_SUFFIXES = (".cu", ".hip")
SOURCE_SUFFIXES = (*DEVICE_SUFFIXES, ".cpp", ".cc", ".cxx")
ASSEMBLY_SUFFIXES = (".s", ".ptx")
BINARY_SUFFIXES = (".co", ".hsaco", ".cubin")
CODE_OBJECT_SUFFIXES = (*DEVICE_SUFFIXES, *ASSEMBLY_SUFFIXES, *BINARY_SUFFIXES)

Variant = tuple[tuple[str, str], ...]


def describe_variant(variant: Variant) -> str:
    return ",".join(f"{macro}={value}" for macro, value in variant)


def describe_module(module: str, variant: Variant) -> str:
    return f"{module}[{describe_variant(variant)}]" if variant else module


class Source(NamedTuple):
    directory: str | None  # None for inline text
    name: str
    text: bytes | None = None

    @property
    def suffix(self) -> str:
        return os.path.splitext(self.name)[1].lower()

    @property
    def is_includable(self) -> bool:
        """Whether an #include, and then a depfile, can name it. Otherwise a copy is compiled."""
        return bool(self.directory) and self.suffix in SOURCE_SUFFIXES and not {'"', "\\"} & set(self.name)

    @property
    def path(self) -> str:
        return os.path.join(self.directory or "", self.name)


def _is_shipped(path: str) -> bool:
    return path.startswith(f"{paths.CSRC}/ops/")


def suits_nvrtc(arch: str, source_folder: str) -> bool:
    """Whether NVRTC's kernels are known to be as fast as nvcc's. A user's may also need what it lacks."""
    return arch == "sm_90" and _is_shipped(source_folder)


class Recipe(NamedTuple):
    module: str
    variant: Variant
    arch: str
    sources: tuple[Source, ...]
    code_objects: tuple[tuple[str, Source], ...]
    include_dirs: tuple[str, ...]
    depends: tuple[Source, ...]
    defines: tuple[tuple[str, str], ...]  # the variant's included
    flags: tuple[str, ...]
    link_flags: tuple[str, ...]
    declared_in: str | None
    prebuilt: str | None = None  # the folder of a bundle

    @property
    def backend(self) -> str:
        return archs.backend_of(self.arch)

    @property
    def has_shipped_sources(self) -> bool:
        return _is_shipped(self.sources[0].path)

    @property
    def suits_nvrtc(self) -> bool:
        return suits_nvrtc(self.arch, self.sources[0].directory or "")

    @property
    def bundle(self) -> str | None:
        """The folder of the bundle that is searched before the caches."""
        if self.prebuilt or not self.has_shipped_sources:
            return self.prebuilt
        return paths.shipped_bundle()

    def __str__(self) -> str:
        return f"{describe_module(self.module, self.variant)} for {self.arch}"
