"""tools/cxx_example, which uses the library as TransformerEngine would."""

import functools
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import torch

import jitops
from jitops import cli, devices
from jitops.base import archs, paths, settings
from jitops.build import toolchains
from jitops.families.attention.aiter import catalogue
from jitops.families.attention.table import watching

from support import REPOSITORY, compile_shared, cxx, with_mounts

pytestmark = pytest.mark.slow

HEAD, AITERS_HEAD = 64, 128
SYSTEM = {"libc", "libm", "libstdc++", "libgcc_s", "libdl", "libpthread"}
CANNOT_SEAL = 77


def gpu_options(arch):
    if (backend := archs.backend_of(arch)) == "cpu":
        return []
    toolchain = toolchains.find(backend)
    root = toolchain.root or Path(toolchain.compiler[0]).resolve().parents[1]
    return [f"-DGPU={backend}", f"-DGPU_ROOT={root}"]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """By arch: the program and its library, moved, with all that they were made from deleted."""

    @functools.cache
    def install(arch, hsa):
        work = tmp_path_factory.mktemp("example")
        prefix, source, build = work / "the prefix", work / "source", work / "build"
        variants = ("DTYPE=bfloat16", f"HEAD_QK={AITERS_HEAD if hsa else HEAD}", "ROUNDING=fp32")
        chosen = [*(f"--variant={variant}" for variant in variants), *(["--aiter-asm", hsa] if hsa else [])]
        modules = ("attention", "attention_bwd", "rope")
        cxx.export(*modules, "--arch", arch, "--name", "fused", "-o", work / "exported", *chosen)
        (work / "exported").rename(prefix)
        shutil.copytree(REPOSITORY / "tools/cxx_example", source)
        options = [f"-DCMAKE_PREFIX_PATH={prefix}", f"-DCMAKE_INSTALL_PREFIX={prefix}", *gpu_options(arch)]
        cxx.run("cmake", "-S", source, "-B", build, "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror", *options)
        cxx.run("cmake", "--build", build, "--target", "install")
        for folder in (source, build):
            shutil.rmtree(folder)
        return prefix.rename(work / "moved")

    return lambda arch, hsa=None: install(arch, hsa)


@pytest.fixture(autouse=True)
def _needs_cmake(missing):
    if not shutil.which("cmake"):
        missing("cmake is not on PATH")


def tensors_in(printed, device):
    found = {}
    for name, *shape, content in map(str.split, printed.splitlines()):
        dtype = {"lse": torch.float32, "freqs": torch.float32, "offsets": torch.int32}
        flat = torch.frombuffer(
            bytearray.fromhex(content), dtype=dtype.get(name.split(".")[1], torch.bfloat16)
        )
        found[name] = flat.view(*map(int, shape)).to(device)
    return found


def in_python(layout, given):
    q, k, v = (given[f"{layout}.{name}"].clone().requires_grad_() for name in "qkv")
    offsets = given.get(f"{layout}.offsets")
    form = "bshd" if offsets is None else "thd"
    rotated = [
        jitops.apply_rotary_pos_emb(x, given[f"{layout}.freqs"], form, cu_seqlens=offsets) for x in (q, k)
    ]
    options = {"causal": True, "deterministic": True, "return_lse": True}
    if offsets is None:
        out, lse = jitops.flash_attn_func(*rotated, v, **options)
    else:
        out, lse = jitops.flash_attn_varlen_func(*rotated, v, offsets, offsets, len(q), len(q), **options)
    out.backward(given[f"{layout}.dout"])
    return {"out": out.detach(), "lse": lse.detach(), "dq": q.grad, "dk": k.grad, "dv": v.grad}


def test_its_results_are_pythons_bit_for_bit(installed, device, pytestconfig):
    arch = devices.named(device).arch
    hsa = pytestconfig.getoption("--aiter-asm") if arch in catalogue.ARCHS else None
    program = installed(arch, hsa) / "bin/attention_example"
    printed = tensors_in(cxx.run(program, AITERS_HEAD if hsa else HEAD), device)
    assert not hsa or cli.main(["build", "--arch", arch, "--aiter-asm", hsa]) == 0
    for layout in ("batch", "varlen"):
        with watching() as taken:
            results = in_python(layout, printed)
        assert not hsa or ("forward", "aiter") in taken
        for name, expected in results.items():
            found = printed[f"{layout}.{name}"]
            assert expected.isfinite().all() and expected.unique().numel() > 100
            assert torch.equal(found.view(torch.uint8), expected.view(torch.uint8)), f"{layout}.{name}"


def test_it_runs_without_the_cache_the_sources_and_python(installed):
    program = installed("cpu") / "bin/attention_example"
    gone = (settings.cache_dir(), paths.CSRC, paths.PACKAGE, os.path.dirname(torch.__file__))
    hiding = with_mounts("; ".join(f'mount -t tmpfs none "$GONE_{index}"' for index in range(len(gone))))
    env = {"PATH": os.environ["PATH"], **{f"GONE_{index}": folder for index, folder in enumerate(gone)}}
    assert cxx.run(*hiding, "ls", "-A", paths.CSRC, env=env) == ""
    assert cxx.run(*hiding, program, HEAD, env=env, cwd="/") == cxx.run(program, HEAD)


def test_it_opens_no_file_and_reads_no_variable(installed, tmp_path):
    prefix = installed("cpu")
    library, program = prefix / "lib/libfused.so", prefix / "bin/attention_example"
    # The seal then starts after the C++ runtime, and before the library's own constructors.
    seal = compile_shared(cxx.HERE / "seal.c", tmp_path / "seal.so", "-Wl,--no-as-needed", "-lstdc++")
    sealed = {"LD_PRELOAD": f"{library} {seal}"}
    for fault, end in [('fopen("/dev/null", "r")', signal.SIGSYS), ('getenv("HOME")', signal.SIGSEGV)]:
        source = f"#include <stdio.h>\n#include <stdlib.h>\nint main(void) {{ return !{fault}; }}"
        cxx.run("cc", "-x", "c", "-", "-o", tmp_path / "faulty", input=source)
        if (status := subprocess.run([tmp_path / "faulty"], env=sealed).returncode) == CANNOT_SEAL:
            pytest.skip("this kernel has no seccomp filters")
        assert status == -end
    assert cxx.run(program, HEAD, env=sealed) == cxx.run(program, HEAD)


def test_it_links_only_the_systems_libraries_and_shows_only_its_functions(installed):
    library = installed("cpu") / "lib/libfused.so"
    cxx.assert_exports_only_its_own(installed("cpu"), "fused")
    assert {name for name in cxx.needed(library) if not name.startswith("ld-")} <= SYSTEM
    # Which holds for the paths that no test takes, too. dlopen is for the GPU's driver.
    reaching_out = re.compile(r"open|env|stat\b|access|memfd|syscall|exec|system|Py|torch")
    assert set(filter(reaching_out.search, cxx.symbols(library, "undefined"))) == {"dlopen"}


def test_a_variant_that_was_not_exported_is_refused(installed):
    program = installed("cpu") / "bin/attention_example"
    done = subprocess.run([program, "128"], capture_output=True, text=True)
    refusal = (
        "q.shape[-1] must be at most 64, not 128: attention does not support DTYPE=bfloat16,HEAD_QK=128,"
    )
    assert done.returncode == 1 and refusal in done.stderr
