"""A stand-in for AITER's hsa folder: kernels that do nothing, assembled with the real toolchain."""

import subprocess

from jitops.build import flags, toolchains
from jitops.families.attention.aiter import catalogue, folder, layouts

KERNEL = """\
.text
.globl {symbol}
.p2align 8
.type {symbol},@function
{symbol}:
  s_nop {revision}
  s_endpgm
.rodata
.p2align 6
.amdhsa_kernel {symbol}
  .amdhsa_next_free_vgpr 1
  .amdhsa_next_free_sgpr 1
  .amdhsa_accum_offset 4
.end_amdhsa_kernel
.amdgpu_metadata
amdhsa.version: [1, 2]
amdhsa.kernels:
  - .name: {symbol}
    .symbol: {symbol}.kd
    .kernarg_segment_size: {size}
    .kernarg_segment_align: 4
    .group_segment_fixed_size: 0
    .private_segment_fixed_size: 0
    .wavefront_size: 64
    .sgpr_count: 7
    .vgpr_count: 1
    .max_flat_workgroup_size: {threads}
    .args:
{arguments}
.end_amdgpu_metadata
"""


def objects_of(arch):
    return [found for bundle in catalogue.bundles(arch) for found in bundle.objects]


def arguments_of(wanted):
    """Each argument's name, offset and size."""
    found = []
    for index, text in enumerate(layouts.ARGUMENTS[wanted.family].split()):
        size = 8 if text.startswith("*") else 4
        found += [(text.strip("*").split("|")[0], 16 * index, size), ("pad", 16 * index + size, 16 - size)]
    return found


def assemble(path, arch, wanted, arguments=None, **changes):
    arguments = arguments_of(wanted) if arguments is None else arguments
    lines = [
        f"      - {{.name: {name}, .offset: {offset}, .size: {size}, .value_kind: by_value}}"
        for name, offset, size in arguments
    ]
    size = 8 * len(arguments_of(wanted))
    facts = {"symbol": wanted.symbol, "threads": wanted.threads, "size": size, "revision": 0, **changes}
    path.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(
        [*toolchains.find("hip").compiler, *flags.for_assembly(arch), "-x", "assembler", "-", "-o", path],
        input=KERNEL.format(arguments="\n".join(lines), **facts).encode(),
        check=True,
    )


def make(hsa, arch):
    for wanted in objects_of(arch):
        assemble(hsa / arch / wanted.path, arch, wanted)
    for family, (name, tile) in folder.TABLES.items():
        rows = [
            f"{found.mask},{found.packed:d},{found.tile},{found.symbol}"
            for found in objects_of(arch)
            if found.family == family
        ]
        (hsa / arch / f"fmha_v3_{family}" / name).write_text("\n".join([f"mask,mode,{tile},knl_name", *rows]))
    return hsa
