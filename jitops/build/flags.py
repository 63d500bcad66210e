"""The flags that jitops gives each compiler. They hold no path, and are part of the inputs digest."""

from jitops.base import archs

# Without hidden visibility, two libraries would share the statics of an inline function.
_HOST = ["-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"]
# gcc would open a header under -isystem by its real path, and so hide a link that may move. And it would
# go on for ever through a header that includes itself twice.
FOR_GCC = ("-fno-canonical-system-headers", "-fmax-errors=50")
# Stand-ins for <cuda_fp16.h> and its kin, found after the user's folders and before an installed toolkit's.
CUDA_HEADERS = "-isystemjitops/jitops/cuda/headers"
CODE_OBJECT = "-DJITOPS_CODE_OBJECT=1"


def sm_name(arch: str) -> str:
    # A library serves one exact arch, so it may as well use that arch's own instructions, such as wgmma.
    number = archs.sm_number(arch)
    return f"{number}a" if number >= 90 else str(number)


def nvcc_target(arch: str) -> str:
    name = sm_name(arch)
    # Spelt out, since ccache takes -gencode for a debug option, and then never hits in another directory.
    return f"--generate-code=arch=compute_{name},code=sm_{name}"


def target_macros(arch: str) -> list[str]:
    return [
        f"-DJITOPS_{archs.backend_of(arch).upper()}=1",
        f"-DJITOPS_SM={archs.sm_number(arch)}",
        f"-DJITOPS_WAVE_SIZE={archs.wave_size(arch)}",
        *([f"-DJITOPS_GFX=0x{arch[3:]}"] if archs.backend_of(arch) == "hip" else []),
    ]


def for_source(arch: str, *, device_language: bool) -> list[str]:
    backend, common = archs.backend_of(arch), ["-std=c++17", *target_macros(arch)]
    # Host code only checks and launches, and -O3 would take longer to compile it for nothing.
    if backend == "cuda":
        language = ["-x", "cu", nvcc_target(arch), "--expt-relaxed-constexpr"] if device_language else []
        return [*language, *common, "-O2", "-Xcompiler=" + ",".join(_HOST)]
    if backend == "hip":
        language = ["-x", "hip", f"--offload-arch={arch}", "-O3"] if device_language else ["-O2"]
        return [*language, *common, "-D__HIP_PLATFORM_AMD__", CUDA_HEADERS, *_HOST]
    # A fortified longjmp refuses to switch between the stacks of the simulated threads.
    return ["-x", "c++", *common, "-O2", "-ffp-contract=off", "-U_FORTIFY_SOURCE", CUDA_HEADERS, *_HOST]


def for_host_without_nvcc(arch: str) -> list[str]:
    return ["-std=c++17", *target_macros(arch), "-O2", *_HOST]


def for_device_only(arch: str) -> list[str]:
    output = {
        "cuda": ["-cubin"],
        "hip": ["-c", "--offload-device-only", "--no-gpu-bundle-output"],
        "cpu": ["-c"],
    }
    return [*output[archs.backend_of(arch)], CODE_OBJECT]


def for_assembly(arch: str) -> list[str]:
    if archs.backend_of(arch) == "cuda":
        return ["-cubin", nvcc_target(arch)]
    return ["--driver-mode=gcc", "--target=amdgcn-amd-amdhsa", f"-mcpu={arch}"]


def for_link() -> list[str]:
    return ["-shared", "-Wl,--no-undefined,-Bsymbolic,--exclude-libs,ALL"]


def all_for(arch: str) -> list[list[str]]:
    sources = [for_source(arch, device_language=device_language) for device_language in (False, True)]
    return [*sources, for_device_only(arch), for_assembly(arch), for_link(), list(FOR_GCC)]
