"""What the shipped kernels' machine code must be like on AMD's GPUs. A new kernel is held to every rule."""

import re

from support.amd_code import kernels_of

NATIVE_FP8 = {"gfx942": "float8_e4m3fnuz", "gfx950": "float8_e4m3fn"}

_HOUSEKEEPING = re.compile(
    r"fill_padding|sum_parts|shorten_sequences|reset_scale|list|copy_rows|clear_sums|round_sums"
)
_OVER_A_CACHE = ("paged_attention", "mla")
# For layouts and options that the main kernels do not take.
_FALLBACKS = re.compile(r".*_(strided|unaligned|general)")
_ACCESS_BYTES = {
    r"[us]?byte.*": 1,
    r"[us]?short.*": 2,
    "dword": 4,
    "dwordx2": 8,
    "dwordx3": 12,
    "dwordx4": 16,
}


def _wide_share(kernel, access):
    """Of the bytes that its loads or stores move, the part that goes 16 at a time."""
    moved = [
        size * kernel.count(f"(global|buffer|flat)_{access}_{suffix}")
        for suffix, size in _ACCESS_BYTES.items()
    ]
    return moved[-1] / max(sum(moved), 1)


def _kernel_faults(kernel, module, arch):
    if kernel.target != arch:
        yield f"is for {kernel.target}"
    if _HOUSEKEEPING.fullmatch(kernel.name):
        return
    attends = module.startswith("attention") or (module in _OVER_A_CACHE and kernel.name != "merge")
    if attends and not kernel.count("v_mfma_.*"):
        yield "has no MFMA"
    if _FALLBACKS.fullmatch(kernel.name):
        return
    if kernel.scratch_bytes:
        yield f"uses {kernel.scratch_bytes} bytes of scratch"
    if module in _OVER_A_CACHE:
        # One kernel has the loads for any alignment, and an fp8 cache's eight elements are 8 bytes.
        if kernel.count("flat_load_dword.*") or not kernel.count("global_load_dwordx[24]"):
            yield "does not read the cache with wide global loads"
        return
    # A dequantiser reads fewer bytes than it writes. A rotation has narrow loads for each type of table.
    access = "store" if kernel.name.startswith("dequantize") else "load"
    if _wide_share(kernel, access) <= (0 if module in ("rope", "kv_cache") else 0.5):
        yield f"has too few 16-byte {access}s"


def _conversions(module, variant, arch):
    """Each instruction, and whether the library must have it or must not."""
    code = "float8_e4m3fn" if module == "proj_rope" else variant.get("CODE")
    if code:
        # e4m3fn is made with gfx942's instruction too. Any other type would get wrong codes.
        yield "v_cvt_pk_fp8_f32", code in (NATIVE_FP8[arch], "float8_e4m3fn")
    if module == "proj_rope" and "DTYPE" in variant:
        yield "v_cvt_f32_fp8", code == NATIVE_FP8[arch]
    rounds_to_bf16 = variant.get("DTYPE") == "bfloat16" or module == "gdr" or variant == {"ROUNDING": "fma"}
    if arch == "gfx950" and rounds_to_bf16 and module != "quant":
        yield "v_cvt_pk_bf16_f32", True


def faults_of(library, module, variant, arch):
    kernels = kernels_of(library)
    faults = [
        f"{kernel.name} {fault}" for kernel in kernels for fault in _kernel_faults(kernel, module, arch)
    ]
    for instruction, wanted in _conversions(module, variant, arch):
        if any(kernel.count(instruction) for kernel in kernels) != wanted:
            faults.append(f"it {'lacks' if wanted else 'uses'} {instruction}")
    return faults if kernels else ["it has no kernels"]
