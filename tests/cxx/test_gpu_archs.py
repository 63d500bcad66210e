"""Libraries for GPUs, linked with the real toolchains, and run on stand-ins of the drivers."""

import shutil

import pytest

from jitops.build import toolchains
from jitops.cli import registry
from jitops.cxx.export import export
from jitops.families.attention.aiter import catalogue, folder, store

from support import DATA, aiter_folder, compile_shared, cxx

pytestmark = [pytest.mark.slow, pytest.mark.toolchain("cuda"), pytest.mark.toolchain("hip")]

EXPECTED = """\
800 launches from threads
load sm_90
launch sm_90 on 1
0
load sm_80
launch sm_80 on 0
0
launch sm_90 on 1
0
1 fill.fill: a device's index must be from 0 to 63, not 64
launch fill on stream 5
0
64 libseveral.so has no fill for gfx1100, only for gfx950, sm_80, sm_90: export it with --arch gfx1100
4 fill.fill: cannot use the GPU: the stand-in refuses
64 libseveral.so has no fill for cpu, only for gfx950, sm_80, sm_90: export it with --arch cpu
3 fill.fill on gfx950: no kernel 'absent' in code object 'fill': the stand-in refuses
give 16 on 1 for 5
copy 4 on 5
await 5 without the GIL
0
allocate 16
copy 4 on 5
await 5 without the GIL
wait for 1
free
0
1 fill.stream_beside: others[1] is on cuda:1, but the tensors before it are on cuda:0
1 fill.stream_beside: table is on cpu:0, but the call is on cuda:0, and it is not in pinned memory
1 fill.stream_beside: table must be in the host's memory, not on a GPU
give 1024 on 0 for 5
launch _ZN5aiter26fmha_fwd_hd128_bf16_causalE on stream 5
0
launch _ZN5aiter26fmha_fwd_hd128_bf16_causalE on stream 5
0
1 attention_aiter.forward: AITER's assembly needs a contiguous softmax_lse
1 attention_aiter.forward: AITER's assembly needs a contiguous softmax_lse
1 attention_aiter.forward: AITER's assembly needs a contiguous softmax_lse
"""


def declare(project, sources, code_objects):
    paths = [[str(DATA / name) for name in names] for names in (sources, code_objects)]
    return project.write("ops.py", "import jitops\njitops.Module('fill', {}, code_objects={})".format(*paths))


def test_each_device_gets_its_archs_code_and_aiters_assembly_is_inside(project, tmp_path):
    prefix, drivers = tmp_path / "prefix", tmp_path / "drivers"
    file = declare(project, ["fill_host.cpp", "memory_host.cpp"], ["fill.cu"])
    hsa = aiter_folder.make(tmp_path / "hsa", "gfx950")
    # As `--aiter-asm` does, but with only the forward's library.
    with store.storing("gfx950", folder.read(str(hsa), "gfx950")):
        [fill], (aiters, objects) = registry.in_file(str(file)), catalogue.bundles("gfx950")[0]
        recipes = [fill.recipe((), arch) for arch in ("gfx950", "sm_80", "sm_90")]
        recipes.append(aiters._declaration.recipe(aiters._variants[0], "gfx950"))
        export(recipes, prefix, name="several")
    shutil.rmtree(project.cache)
    cxx.assert_exports_only_its_own(prefix, "several")
    library = prefix / "lib/libseveral.so"
    assert not [name for name in cxx.needed(library) if "cuda" in name or "hip" in name]
    assert all((hsa / "gfx950" / found.path).read_bytes() in library.read_bytes() for found in objects)

    program = cxx.compile_program(cxx.HERE / "gpu_program.cpp", tmp_path / "program", prefix, ["several"])
    hip_major = toolchains.find("hip").identity["runtime_major"]
    drivers.mkdir()

    def run(cuda_version, hip_major):
        compile_shared(DATA / "two_gpus.c", drivers / "libcuda.so.1", f"-DDRIVER_VERSION={cuda_version}")
        # Loaded by the program, under a name such as a wheel gives it.
        hip = drivers / "libamdhip64-0f0f.so.9"
        compile_shared(cxx.HERE / "reporting_hip.c", hip, f"-DRUNTIME_VERSION={hip_major}0000000")
        printed = cxx.run(program, env={"LD_LIBRARY_PATH": str(drivers), "LD_PRELOAD": str(hip)})
        return [line.rstrip() for line in printed.splitlines()]

    assert run(99000, hip_major) == EXPECTED.splitlines()
    too_old = "\n".join(run(9000, hip_major + 1))
    assert (
        too_old.startswith("0 launches")
        and "launch " not in too_old
        and "64 fill.fill: it needs CUDA " in too_old
    )
    assert f"64 fill.fill: it needs HIP {hip_major}, and this machine runs {hip_major + 1}" in too_old


def test_kernels_in_host_sources_bring_their_runtimes(project, tmp_path, capsys):
    cxx.export(declare(project, ["slow_copy.cu"], []), "--arch=sm_90,gfx950", "-o", tmp_path / "prefix")
    cxx.assert_exports_only_its_own(tmp_path / "prefix", "fill_ops")
    library = tmp_path / "prefix/lib/libfill_ops.so"
    assert "libamdhip64" in cxx.needed(library) and "libcudart" not in cxx.needed(library)
    assert "only where HIP's runtime is installed" in capsys.readouterr().err
    assert all(text in library.read_bytes() for text in (b"sm_90", b"amdgcn-amd-amdhsa--gfx950"))
