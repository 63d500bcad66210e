import shutil
import subprocess

import pytest
import torch

import jitops
from jitops import devices
from jitops.base import archs
from jitops.build import toolchains
from jitops.build.embedding import image_problem

from support import DATA, on

ADDED = {"fill.cu": 1, "fill.ptx": 2, "fill.s": 3}


def declare(code_object):
    return jitops.Module("embedded", [DATA / "fill_host.cpp"], code_objects=[code_object])


def ready_made(directory, arch):
    """An object that the vendor's tools made from the assembly, without jitops."""
    compiler = toolchains.find(archs.backend_of(arch)).compiler
    if archs.backend_of(arch) == "cuda":
        path, options = directory / "fill.cubin", ["-cubin", f"-arch={arch}", DATA / "fill.ptx"]
    else:
        path = directory / "fill.co"
        options = ["--driver-mode=gcc", "-target", "amdgcn-amd-amdhsa", f"-mcpu={arch}", DATA / "fill.s"]
    subprocess.run([*compiler, *options, "-o", path], check=True)
    return path


@pytest.mark.parametrize("kind", ["source", "assembly", "ready"])
def test_a_kernel_launches_after_its_files_are_gone(project, device, kind):
    arch = devices.named(device).arch
    if kind != "source" and archs.backend_of(arch) == "cpu":
        pytest.skip("the cpu archs have no assembly")
    name = "fill.cu" if kind == "source" else "fill.ptx" if archs.backend_of(arch) == "cuda" else "fill.s"
    path = ready_made(project.root, arch) if kind == "ready" else shutil.copy(DATA / name, project.root)
    module = declare(path)
    out = torch.zeros(64, dtype=torch.int32, device=device)
    module.fill(out[:0], 0, 0)  # loads the library, but launches nothing
    shutil.rmtree(project.root)
    shutil.rmtree(project.cache)
    module.fill(out, 10, 0)
    assert out.tolist() == [10 + ADDED[name]] * 64
    with pytest.raises(jitops.LaunchError, match=f"on {arch}: no kernel 'absent' in code object 'fill'"):
        module.fill(out, 0, 1)
    with pytest.raises(jitops.LaunchError, match=f"on {arch}: no code object 'absent', for kernel 'fill'"):
        module.fill(out, 0, 2)


@pytest.mark.parametrize(
    ("arch", "name"),
    [
        on("cuda", "sm_90", "fill.cu"),
        on("cuda", "sm_80", "fill.ptx"),
        on("hip", "gfx950", "fill.cu"),
        on("hip", "gfx942", "fill.s"),
    ],
)
def test_sources_become_machine_code_in_the_library(project, arch, name):
    library = declare(DATA / name).build(arch).read_bytes()
    assert image_problem(library[library.index(b"\x7fELF", 1) :], arch) is None


@pytest.mark.parametrize(("arch", "other"), [on("cuda", "sm_90", "sm_80"), on("hip", "gfx950", "gfx942")])
def test_a_ready_object_is_embedded_whole_and_checked(project, arch, other):
    path = ready_made(project.root, arch)
    image = path.read_bytes()
    first = declare(path).build(arch)
    assert image in first.read_bytes()
    with pytest.raises(jitops.BuildError, match=f"it was built for {arch}"):
        declare(path).build(other)
    for content, message in [(image[:-70], "cut short"), (b"version https://git-lfs", "not an ELF")]:
        path.write_bytes(content)
        with pytest.raises(jitops.BuildError, match=message):
            declare(path).build(arch)
    path.write_bytes(image + b"\0")
    assert declare(path).build(arch) != first


def test_an_object_for_another_backend_is_refused(project):
    with pytest.raises(jitops.BuildError, match=r"a \.ptx file is for cuda archs"):
        declare(DATA / "fill.ptx").build("cpu")
