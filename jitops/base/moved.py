"""The module paths of version 0.1. Each still imports, and is the very module that is now at the new path."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

# Both tables leave out "jitops.".
MODULES = {
    "aiter_asm.catalogue": "families.attention.aiter.catalogue",
    "aiter_asm.folder": "families.attention.aiter.folder",
    "aiter_asm.layouts": "families.attention.aiter.layouts",
    "amd_gpus": "devices.amd_gpus",
    "archs": "base.archs",
    "arrays": "loader.arrays",
    "build.amd_metadata": "families.attention.aiter.amd_metadata",
    "declaration": "loader.declaration",
    "dtypes": "pytorch.dtypes",
    "errors": "base.errors",
    "hip_runtime": "devices.hip_runtime",
    "lazy": "base.lazy",
    "library": "loader.library",
    "loading": "loader.loading",
    "module": "loader.module",
    "native": "loader.native",
    "ops.arguments": "families.arguments",
    "ops.attention": "families.attention.api",
    "ops.attention_aiter": "families.attention.table",
    "ops.attention_bwd": "families.attention.released",
    "ops.attention_call": "families.attention.call",
    "ops.attention_fwd": "families.attention.released",
    "ops.attention_table": "families.attention.table",
    "ops.declarations.attention": "families.attention.modules",
    "ops.declarations.gdr": "families.gdr.modules",
    "ops.declarations.proj_rope": "families.proj_rope.modules",
    "ops.declarations.quant": "families.quant.modules",
    "ops.declarations.rmsnorm": "families.rmsnorm.modules",
    "ops.declarations.rope": "families.rope.modules",
    "ops.gdr": "families.gdr.api",
    "ops.mxfp8": "families.proj_rope.mxfp8",
    "ops.proj_rope": "families.proj_rope.api",
    "ops.quant": "families.quant.api",
    "ops.rmsnorm": "families.rmsnorm.api",
    "ops.rmsnorm_quant": "families.rmsnorm.quantised",
    "ops.rope": "families.rope.api",
    "ops.rope_ops": "families.rope.rotations",
    "paths": "base.paths",
    "reference.attention": "families.attention.reference",
    "reference.attention_bwd": "families.attention.reference_backward",
    "reference.attention_dropout": "families.attention.reference_dropout",
    "reference.gdr": "families.gdr.reference",
    "reference.mxfp8": "families.proj_rope.reference_mxfp8",
    "reference.proj_rope": "families.proj_rope.reference",
    "reference.quant": "families.quant.reference",
    "reference.rmsnorm": "families.rmsnorm.reference",
    "reference.rope": "families.rope.reference",
    "samples.attention": "families.attention.samples",
    "samples.attention_bwd": "families.attention.samples_backward",
    "samples.gdr": "families.gdr.samples",
    "samples.proj_rope": "families.proj_rope.samples",
    "samples.quant": "families.quant.samples",
    "samples.rmsnorm": "families.rmsnorm.samples",
    "samples.rope": "families.rope.samples",
    "settings": "base.settings",
    "stubs": "pytorch.stubs",
    "torch_autograd": "pytorch.autograd",
    "torch_entry": "pytorch.entry",
    "torch_op": "pytorch.op",
}
# The packages that are gone, each with the module that has what it defined itself.
PACKAGES = {
    "aiter_asm": "families.attention.aiter",
    "ops.declarations": "families.variants",
    "reference": "families",
    "samples": "families.sampling",
}


def has(name: str) -> bool:
    short = name.removeprefix("jitops.")
    return short != name and (short in MODULES or short in PACKAGES)


class Finder:
    """An entry of sys.meta_path, and the loader of what it finds."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not has(name):
            return None
        return ModuleSpec(name, self, is_package=name.removeprefix("jitops.") in PACKAGES)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name, short = module.__name__, module.__name__.removeprefix("jitops.")
        if short in MODULES:
            # An import gives what sys.modules holds once this returns.
            sys.modules[name] = import_module(f"jitops.{MODULES[short]}")
            return

        def find(attribute: str) -> object:
            if has(f"{name}.{attribute}"):
                return import_module(f"{name}.{attribute}")
            if attribute.startswith("_"):
                raise AttributeError(f"module {name!r} has no attribute {attribute!r}")
            return getattr(import_module(f"jitops.{PACKAGES[short]}"), attribute)

        vars(module)["__getattr__"] = find
